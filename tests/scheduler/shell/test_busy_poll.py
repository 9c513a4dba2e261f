"""When the scheduler polls for its next message, and when it sleeps."""

from shoal.ipc.messages.inference import SMALL_REQUEST_BYTES, TracedInfer
from shoal.ipc.reports.traces import TraceContext
from shoal.scheduler.shell.reactor import BusyPoll
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import source

WINDOW = 1000


def after_short_waits(count, poll=None, start=0):
    poll = poll or BusyPoll(WINDOW)
    for index in range(count):
        poll.waited(start + 100 * index, 0, start + 100 * index + 50)
    return poll


def test_polling_begins_after_two_short_waits_in_a_row():
    assert [after_short_waits(n).allowance_ns(500) for n in range(4)] == [0, 0, WINDOW, WINDOW]


def test_a_model_that_is_slower_than_the_window_is_never_polled_for():
    poll = BusyPoll(WINDOW)
    for start in range(0, 100_000, 10_000):
        poll.waited(start, 0, start + 10)
        assert poll.allowance_ns(start + 10) == 0
        poll.waited(start + 10, 0, start + 9000)
        assert poll.allowance_ns(start + 9000) == 0


def test_a_miss_pauses_polling_in_proportion_to_the_time_that_it_lost():
    poll = after_short_waits(2)
    poll.waited(1000, 3000, 4000)
    after_short_waits(2, poll, start=5000)
    assert poll.allowance_ns(4000 + 20 * 3000 - 1) == 0
    assert poll.allowance_ns(4000 + 20 * 3000) == WINDOW


def test_a_window_of_zero_turns_it_off():
    assert after_short_waits(5, BusyPoll(0)).allowance_ns(500) == 0


def test_the_load_is_light_only_after_a_small_request_that_was_its_frontends_only_one():
    rig = Rig(source())

    def light_after(*frames, **traits):
        for requests in frames:
            rig.send(requests, **traits)
        rig.finish_all()
        return rig.core.lightly_loaded

    assert not light_after()
    assert light_after(1)
    assert not light_after(2)
    assert light_after(1, size_bytes=SMALL_REQUEST_BYTES)
    assert not light_after(1, 1)
    assert light_after(1)
    assert not light_after(1, size_bytes=SMALL_REQUEST_BYTES + 1)


def test_several_traced_requests_at_once_end_a_light_load():
    rig = Rig(source())
    rig.send()
    rig.tell(FRONTEND, *(TracedInfer(rig.request(), TraceContext(b"t" * 16, 7)) for _ in range(2)))
    assert not rig.core.lightly_loaded
