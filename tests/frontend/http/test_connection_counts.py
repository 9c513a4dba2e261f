"""Which frontend takes a new connection."""

import pytest

from shoal.frontend.http.worker.connection_counts import MAX_WAIT_NS, ConnectionCounts


def slots_with(*open_connections):
    counts, slots = ConnectionCounts(len(open_connections)), []
    for count in open_connections:
        slots.append(counts.free_slot(slots))
        slots[-1].set_open(count)
    return slots


@pytest.mark.parametrize(
    ("counts", "waiting"),
    [
        ((0, 0), [False, False]),
        ((1, 0), [True, False]),
        ((2, 3, 2), [False, True, False]),
        ((80, 90, 91), [False, False, True]),
    ],
)
def test_the_frontends_with_about_the_fewest_connections_accept_at_once(counts, waiting):
    assert [slot.should_wait(0) for slot in slots_with(*counts)] == waiting


def test_a_frontend_that_takes_nothing_is_waited_for_once_until_it_takes_one_again():
    busy, stuck = slots_with(5, 0)
    assert [busy.should_wait(now_ns) for now_ns in (0, MAX_WAIT_NS - 1)] == [True, True]
    for count in range(6, 9):
        assert not busy.should_wait(MAX_WAIT_NS)
        busy.note_accepted()
        busy.set_open(count)
    stuck.note_accepted()  # Its connection has already closed, so its count is the same.
    assert busy.should_wait(2 * MAX_WAIT_NS)


def test_nobody_waits_for_a_frontend_that_has_not_started_or_has_stopped():
    first, second = slots_with(5, 0)
    first.counts.free_slot([first, second])
    second.vacate()
    assert not first.should_wait(0)


def test_a_frontend_beyond_the_last_slot_takes_whatever_comes():
    slots = slots_with(0, 0)
    for _ in range(3):
        slots.append(slots[0].counts.free_slot(slots))
    assert [slot.alone for slot in slots] == [False] * 4 + [True]
    assert slots[0].counts.free_slot(slots[1:]).index == 0
