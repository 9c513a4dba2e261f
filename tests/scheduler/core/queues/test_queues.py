"""Limits on what may wait, timeouts, cancellation, and an hour of steady load."""

import pytest

from shoal.config.scheduling import Batching, QueuePolicy
from shoal.ipc.messages.inference import Cancel
from shoal.ipc.reports.models import FailureCause
from shoal.scheduler.core.events import Exited
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, SECOND, source, spec


def queue(instances=1, limits=None, **policy):
    declares = spec(Batching((1,), policy=QueuePolicy(**policy)), max_rows=1)
    return Rig(source(declares=declares, instances=instances), **limits or {})


@pytest.mark.parametrize(
    ("max_queue_size", "server_limit", "waiting"), [(0, 2, 2), (3, 2, 3), (1, 2, 1)]
)
def test_a_full_queue_refuses_at_once_and_running_requests_do_not_count(
    max_queue_size, server_limit, waiting
):
    rig = queue(2, {"queue_requests": server_limit}, max_size=max_queue_size)
    last = rig.send(2 + waiting + 1)
    assert rig.results == {last: "UNAVAILABLE"}
    assert f"its queue is full ({waiting} requests)" in rig.replies[last].failure.message
    assert rig.freed == [last]


def test_a_queue_is_bounded_in_bytes_but_an_empty_one_takes_any_size():
    rig = queue(limits={"queue_bytes": 100})
    rig.send()
    rig.send(size_bytes=500)
    rig.send(size_bytes=1)
    assert rig.results == {3: "UNAVAILABLE"}
    rig.finish()
    rig.send(3, size_bytes=50)
    assert rig.results == {1: "ok", 3: "UNAVAILABLE", 6: "UNAVAILABLE"}


@pytest.mark.parametrize(
    ("default_ns", "override", "timeout_us", "expires_ns"),
    [
        (300 * MS, False, 0, 300 * MS),
        (300 * MS, False, 1000, 300 * MS),
        (300 * MS, True, 1000, MS),
        (300 * MS, True, 900_000, 300 * MS),
        (0, True, 900_000, 900 * MS),
    ],
)
def test_a_request_is_refused_when_its_time_is_up_and_never_runs(
    default_ns, override, timeout_us, expires_ns
):
    rig = queue(timeout_ns=default_ns, allow_timeout_override=override)
    rig.send(2, timeout_us=timeout_us)
    rig.wait(expires_ns - 1)
    assert rig.results == {}
    rig.wait(1)
    assert rig.results == {2: "UNAVAILABLE"}
    rig.wait(3 * SECOND)
    rig.finish()
    assert (rig.results, rig.batches) == ({1: "ok", 2: "UNAVAILABLE"}, [[1]])


def test_the_largest_timeout_means_never():
    rig = queue(allow_timeout_override=True)
    rig.send(2, timeout_us=2**64 - 1)
    rig.wait(600 * SECOND)
    rig.finish_all()
    assert rig.results == {1: "ok", 2: "ok"}


def test_the_last_minute_of_an_hour_matches_the_first():
    rig = queue(2, timeout_ns=600 * SECOND)
    for _ in range(3600):
        last = rig.send(3)
        assert rig.batches[-2:] == [[last - 2], [last - 1]]
        rig.wait(SECOND)
        rig.finish_all()
    assert set(rig.results.values()) == {"ok"}


def test_queued_work_of_clients_that_hung_up_never_runs():
    rig = queue()
    rig.send(6)
    rig.tell(FRONTEND, *map(Cancel, range(2, 7)))
    rig.finish()
    assert rig.batches == [[1]]
    assert rig.results == {1: "ok"} | dict.fromkeys(range(2, 7), "CANCELLED")
    assert rig.statistics()[0].failures[FailureCause.CANCELED] == 5


def test_a_running_request_keeps_its_inputs_though_it_is_cancelled():
    rig = queue()
    rig.tell(FRONTEND, Cancel(rig.send()))
    assert rig.wait_for_frees() == []
    rig.finish()
    assert rig.wait_for_frees() == [1]


def test_a_cancel_that_crosses_the_reply_changes_nothing():
    rig = queue()
    rig.send()
    rig.finish()
    rig.tell(FRONTEND, Cancel(1))
    assert (rig.results, rig.wait_for_frees()) == ({1: "ok"}, [1])


def test_a_dead_frontends_queued_work_never_runs():
    rig = queue()
    rig.send(3)
    rig.handle(Exited(FRONTEND))
    rig.finish()
    assert rig.batches == [[1]]
    assert rig.core.parts.segments.used_bytes == 0
