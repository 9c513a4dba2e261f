"""Which frontend takes a new connection."""

import pytest

from shoal.frontend.http.worker.tally import PATIENCE_NS, Tally


def seated(*counts):
    tally, seats = Tally(len(counts)), []
    for count in counts:
        seats.append(tally.seat(seats))
        seats[-1].count(count)
    return seats


@pytest.mark.parametrize(
    ("counts", "giving_way"),
    [
        ((0, 0), [False, False]),
        ((1, 0), [True, False]),
        ((2, 3, 2), [False, True, False]),
        ((80, 90, 91), [False, False, True]),
    ],
)
def test_those_with_about_the_fewest_take_it(counts, giving_way):
    assert [seat.gives_way(0) for seat in seated(*counts)] == giving_way


def test_a_frontend_that_takes_nothing_is_waited_for_once_until_it_takes_one_again():
    busy, stuck = seated(5, 0)
    assert [busy.gives_way(now_ns) for now_ns in (0, PATIENCE_NS - 1)] == [True, True]
    for count in range(6, 9):
        assert not busy.gives_way(PATIENCE_NS)
        busy.note_accepted()
        busy.count(count)
    stuck.note_accepted()  # Its connection has already closed, so its count is the same.
    assert busy.gives_way(2 * PATIENCE_NS)


def test_nobody_waits_for_a_frontend_that_has_not_started_or_has_stopped():
    first, second = seated(5, 0)
    first.tally.seat([first, second])
    second.vacate()
    assert not first.gives_way(0)


def test_a_frontend_beyond_the_last_seat_takes_whatever_comes():
    seats = seated(0, 0)
    for _ in range(3):
        seats.append(seats[0].tally.seat(seats))
    assert [seat.alone for seat in seats] == [False] * 4 + [True]
    assert seats[0].tally.seat(seats[1:]).index == 0
