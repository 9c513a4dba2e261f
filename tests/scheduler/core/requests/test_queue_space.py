"""Models that are stuck leave room for one that is not."""

import pytest

from shoal.config.model import StepSpec
from shoal.config.scheduling import Batching, QueuePolicy
from shoal.scheduler.core.requests.queue_space import MIN_WAIT_NS
from tests.support.core.sequence_rig import SequenceRig, model
from tests.support.core.sources import ensemble, source, spec, step, tensor

LIMITS = {"shm_budget_bytes": 400_000, "queue_bytes": 100_000, "queue_requests": 20}
STUCK = "abcdef"


def stuck_models(**traits):
    return SequenceRig(*(source(name, **traits) for name in (*STUCK, "healthy")), **LIMITS)


def waiting(rig):
    space = rig.core.parts.queue_space
    return space.requests, space.size_bytes


@pytest.mark.parametrize(("size_bytes", "left"), [(10_000, 10), (1, 40)])
def test_stuck_queues_together_stay_within_the_limits_and_refuse_their_newest(size_bytes, left):
    rig = stuck_models()
    for name in STUCK:
        rig.send(model=name)  # It runs.
        rig.send(9, model=name, size_bytes=size_bytes)
    assert rig.results == {}, "a queue was judged before it had had time to move"
    rig.wait(MIN_WAIT_NS)
    assert waiting(rig) == (left, left * size_bytes)
    assert 10 in rig.results and not {1, 2} & rig.results.keys()
    assert "all queues together are full" in rig.error(10)


def test_a_healthy_model_queues_at_the_cost_of_the_stuck_ones():
    rig = stuck_models()
    for name in STUCK:
        rig.send(model=name)
        rig.send(2, model=name, size_bytes=10_000)
    rig.wait(60 * MIN_WAIT_NS)
    last = rig.send(5, model="healthy", size_bytes=20_000)
    rig.wait(2 * MIN_WAIT_NS)
    for _ in range(5):
        rig.finish(rig.worker("healthy").peer)
    assert [rig.results[last - back] for back in range(5)] == ["ok"] * 5


def test_one_large_request_may_wait():
    rig = stuck_models()
    rig.send(2, model="a", size_bytes=150_000)
    rig.wait(2 * MIN_WAIT_NS)
    assert rig.results == {}


def test_a_queue_that_asks_to_be_long_may_be():
    rig = stuck_models(declares=spec(Batching((1,), policy=QueuePolicy(500)), 1))
    rig.send(400, model="a")
    rig.wait(2 * MIN_WAIT_NS)
    assert rig.results == {}


def test_the_requests_of_sequences_count_too():
    rig = SequenceRig(model(), source("a"), **LIMITS)
    rig.say("<s s s s", size_bytes=30_000)
    rig.wait(MIN_WAIT_NS)
    rig.send(2, model="a", size_bytes=30_000)
    assert rig.results == {4: "UNAVAILABLE"}
    rig.assert_nothing_is_left()


def test_what_an_ensemble_keeps_for_a_later_step_counts_too():
    both = spec(inputs=(tensor("x"), tensor("z")))
    steps = step("a", y="t"), StepSpec("b", None, {"x": "x", "z": "t"}, {"y": "y"})
    rig = SequenceRig(source("a"), source("b", declares=both), ensemble("e", *steps), **LIMITS)
    rig.send(6, model="e", size_bytes=30_000)  # As an id or a parameter might make it.
    rig.wait(MIN_WAIT_NS)
    assert rig.results == dict.fromkeys([4, 5, 6], "UNAVAILABLE")
    rig.assert_nothing_is_left()


def test_what_long_batches_hold_leaves_the_queues_less():
    rig = stuck_models()
    for name in "ab":
        rig.send(model=name, size_bytes=60_000)
        rig.send(4, model=name, size_bytes=10_000)
    rig.wait(2 * MIN_WAIT_NS)
    assert waiting(rig) == (3, 30_000)
    rig.finish_all()
    rig.wait(MIN_WAIT_NS)
    assert rig.core.parts.queue_space.max_bytes == 100_000


def test_a_tensor_that_waits_for_two_branches_counts_once():
    branches = ensemble("e", step("a"), step("b", y="z"), outputs=[tensor("y"), tensor("z")])
    rig = SequenceRig(source("a"), source("b"), branches, **LIMITS)
    rig.send(9, model="e", size_bytes=10_000, x=10_000)
    rig.wait(2 * MIN_WAIT_NS)
    assert rig.results == {}
