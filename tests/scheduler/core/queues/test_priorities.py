"""Priority levels, their queue policies, and what the steps of an ensemble inherit."""

import pytest

from shoal.config.scheduling import Batching, QueuePolicy
from shoal.ipc.messages.inference import Cancel, RequestDetails
from tests.support.core.pipeline_rig import PipelineRig
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, SECOND, ensemble, source, spec, step


def busy(rows=1, levels=3, default_level=2, limits=None, **batching):
    """A model that is running request 1."""
    declares = spec(
        Batching((rows,), 0, levels=levels, default_level=default_level, **batching), rows
    )
    rig = Rig(source(declares=declares), **limits or {})
    rig.send()
    return rig


def send(rig, *priorities, **traits):
    for priority in priorities:
        last = rig.send(details=RequestDetails(priority=priority), **traits)
    return last


def later_batches(rig):
    rig.finish_all()
    return rig.batches[1:]


@pytest.mark.parametrize(
    ("priorities", "order"),
    [
        ([3, 2, 1], [4, 3, 2]),
        ([1, 3, 1, 3], [2, 4, 3, 5]),
        ([3, 0, 1], [4, 3, 2]),
        ([4, 2, 2**64 - 1, 3, 1], [6, 2, 3, 4, 5]),
    ],
    ids=["strict", "in order within a level", "0 is the default", "so is any beyond the last"],
)
def test_the_highest_priority_runs_first(priorities, order):
    rig = busy()
    send(rig, *priorities)
    assert later_batches(rig) == [[number] for number in order]


def test_a_model_without_levels_ignores_priorities():
    rig = busy(levels=0, default_level=0)
    send(rig, 3, 2, 1)
    assert later_batches(rig) == [[2], [3], [4]]


def test_there_may_be_as_many_levels_as_fit_in_64_bits():
    rig = busy(levels=2**64 - 1, default_level=2**64 - 1)
    send(rig, 0, 2**63, 5)
    assert later_batches(rig) == [[4], [3], [2]]


def test_a_batch_is_filled_from_lower_levels():
    rig = busy(rows=3)
    send(rig, 3, 3, 2, 1, 3)
    assert later_batches(rig) == [[5, 4, 2], [3, 6]]


def test_the_lane_of_the_most_urgent_request_goes_first():
    rig = busy(rows=2)
    send(rig, 3, 3, x=5)
    send(rig, 1, x=7)
    assert later_batches(rig) == [[4], [2, 3]]


def test_the_delay_runs_from_the_oldest_request_of_any_level():
    rig = Rig(source(declares=spec(Batching((8,), 100 * MS, levels=2, default_level=2))))
    send(rig, 2)
    rig.wait(99 * MS)
    send(rig, 1)
    assert rig.batches == []
    rig.wait(MS)
    assert rig.batches == [[2, 1]]


def test_each_level_has_exactly_its_own_room():
    rig = busy(policy=QueuePolicy(max_size=2), level_policies={1: QueuePolicy(max_size=1)})
    send(rig, 1, 1, 2, 2, 2, 3, 3, 3)
    assert rig.results == dict.fromkeys([3, 6, 9], "UNAVAILABLE")
    rig.finish()
    assert send(rig, 1) not in rig.results


@pytest.mark.parametrize("limits", [{"queue_requests": 3}, {"queue_bytes": 3}])
def test_at_the_servers_limit_the_last_of_a_lower_level_makes_room(limits):
    rig = busy(limits=limits)
    send(rig, 3, 3, 2, 1, 2, 2)
    assert rig.results == dict.fromkeys([3, 2, 7], "UNAVAILABLE")
    assert "one of higher priority took its place" in rig.replies[3].failure.message
    assert later_batches(rig) == [[5], [4], [6]]


def test_each_level_has_its_own_timeout():
    policies = {1: QueuePolicy(timeout_ns=10 * MS), 3: QueuePolicy()}
    rig = busy(policy=QueuePolicy(timeout_ns=20 * MS), level_policies=policies)
    send(rig, 1, 2, 3)
    rig.wait(10 * MS)
    assert list(rig.results) == [2]
    rig.wait(10 * MS)
    assert list(rig.results) == [2, 3]
    rig.wait(600 * SECOND)
    assert later_batches(rig) == [[4]]


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_a_delayed_request_runs_after_its_level_and_before_the_next(rows):
    policy = QueuePolicy(allow_timeout_override=True, delays=True)
    batching = Batching((rows or 1,), policy=policy, levels=2, default_level=1)
    rig = Rig(source(declares=spec(batching, rows)))
    rig.send()
    send(rig, 2)
    rig.send(timeout_us=10_000)
    rig.send()
    rig.wait(10 * MS)
    rig.send()
    assert [number for batch in later_batches(rig) for number in batch] == [4, 5, 3, 2]
    assert set(rig.results.values()) == {"ok"}


def test_a_delayed_request_still_takes_room_and_can_be_cancelled():
    rig = busy(levels=0, default_level=0, policy=QueuePolicy(1, 10 * MS, delays=True))
    delayed = rig.send()
    rig.wait(SECOND)
    refused = rig.send()
    rig.tell(FRONTEND, Cancel(delayed))
    rig.send()
    assert rig.results == {refused: "UNAVAILABLE", delayed: "CANCELLED"}
    assert later_batches(rig) == [[4]]


def pipeline(**options):
    """Two steps, of which the second is busy with request 1."""
    policy = QueuePolicy(allow_timeout_override=True)
    declares = spec(Batching((1,), policy=policy, levels=2, default_level=2), 8)
    rig = PipelineRig(
        source("a", declares=declares),
        source("b", declares=declares),
        ensemble("inner", step("a", y="link"), step("b", x="link")),
        ensemble("e", step("inner"), **options),
    )
    rig.send(model="b")
    return rig


def test_steps_inherit_the_priority():
    rig = pipeline()
    rig.send(model="b")
    urgent = rig.send(model="e", details=RequestDetails(priority=1))
    rig.answer("a")
    rig.answer("b")
    rig.answer("b")
    assert list(rig.results) == [1, urgent]


@pytest.mark.parametrize(
    ("timeout_us", "options"), [(100_000, {}), (0, {"latency_target_ns": 100 * MS})]
)
def test_a_step_has_only_the_time_that_is_left(timeout_us, options):
    rig = pipeline(**options)
    number = rig.send(model="e", timeout_us=timeout_us)
    rig.wait(70 * MS)
    rig.answer("a")
    rig.wait(30 * MS - 1)
    assert rig.results == {}
    rig.wait(1)
    assert rig.results == {number: "UNAVAILABLE"}


def test_a_waiting_step_is_cancelled_with_its_request():
    rig = pipeline()
    number = rig.send(model="e")
    rig.answer("a")
    rig.tell(FRONTEND, Cancel(number))
    rig.answer("b")
    assert (rig.results, rig.running) == ({number: "CANCELLED", 1: "ok"}, [])
