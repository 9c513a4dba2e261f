"""Instances of different models taking turns at shared resources."""

from collections import Counter

import pytest
from msgspec.structs import replace

from shoal.config.scheduling import Batching, RateLimitResource, ResourceClaim
from shoal.ipc.messages.inference import Cancel
from shoal.ipc.reports.models import Change
from tests.support.core.pipeline_rig import PipelineRig
from tests.support.core.rig import FRONTEND
from tests.support.core.sources import MS, SECOND, source, spec


def claiming(name, priority=1, instances=1, declares=None, is_global=False, options=None, **needs):
    claim = ResourceClaim(
        tuple(RateLimitResource(key, count, is_global) for key, count in needs.items()), priority
    )
    model = source(name, instances=instances, declares=declares, **options or {})
    return replace(model, instances=tuple(replace(one, claim=claim) for one in model.instances))


def limited(*sources, **stated):
    return PipelineRig(*sources, resources={(key, None): count for key, count in stated.items()})


def running(rig):
    return "".join(name for name, _ in rig.running)


def turns(rig, count):
    taken = ""
    for _ in range(count):
        taken += running(rig)
        rig.finish()
    return taken


@pytest.mark.parametrize(
    ("needs", "stated", "at_once"),
    [
        ([{"R": 1}, {"R": 1}, {"R": 1}], {}, "a"),
        ([{"R": 1}, {"R": 1}, {"R": 1}], {"R": 2}, "ab"),
        ([{"R": 2}, {"R": 2}, {"R": 4}], {}, "ab"),
        ([{"R": 1}, {"S": 1}, {}], {}, "abc"),
        ([{"R": 4, "S": 4}, {"S": 5, "T": 10}, {"U": 1}], {}, "ac"),
    ],
)
def test_no_more_runs_at_once_than_the_resources_allow(needs, stated, at_once):
    rig = limited(
        *(claiming(name, **one) for name, one in zip("abc", needs, strict=True)), **stated
    )
    for name in "abc":
        rig.send(model=name)
    assert running(rig) == at_once
    rig.finish_all()
    assert list(rig.results.values()) == ["ok"] * 3


def test_claims_mean_nothing_without_the_flag():
    rig = PipelineRig(claiming("a", R=1), claiming("b", R=1))
    rig.send(model="a")
    rig.send(model="b")
    assert running(rig) == "ab"


@pytest.mark.parametrize("needs", [{}, {"R": 1}])
def test_priorities_share_a_models_requests_among_its_instances(needs):
    eager, lazy = (claiming("a", priority, 2, **needs) for priority in (1, 3))
    rig = limited(replace(eager, instances=(eager.instances[0], lazy.instances[1])))
    ran = Counter()
    for _ in range(16):
        rig.send(model="a")
        ran.update(one.load.instance.name for one in rig.workers.values() if one.batch)
        rig.finish()
    assert ran == {"a_0": 12, "a_1": 4}


def test_instances_of_one_model_share_too():
    rig = limited(claiming("a", instances=3, R=1), R=2)
    rig.send(5, model="a")
    assert running(rig) == "aa"


@pytest.mark.parametrize(("priority", "shares"), [(1, (30, 30)), (2, (40, 20)), (5, (50, 10))])
def test_turns_are_shared_by_priority(priority, shares):
    rig = limited(claiming("a", R=1), claiming("b", priority, R=1))
    rig.send(100, model="a")
    rig.send(100, model="b")
    taken = Counter(turns(rig, 60))
    assert (taken["a"], taken["b"]) == shares


def test_a_model_that_has_been_quiet_is_served_next_but_has_saved_up_no_turns():
    rig = limited(claiming("a", R=1), claiming("b", R=1))
    rig.send(200, model="a")
    turns(rig, 100)
    rig.send(100, model="b")
    assert turns(rig, 8) == "abababab"


def test_small_claims_do_not_starve_a_large_one():
    rig = limited(claiming("a", instances=2, R=1), claiming("b", R=2))
    rig.send(100, model="a")
    rig.send(model="b")
    assert "b" in turns(rig, 4)


def test_a_batch_forms_when_its_turn_comes():
    rig = limited(claiming("a", R=1), claiming("b", declares=spec(Batching((8,))), R=1))
    rig.send(model="a")
    for _ in range(3):
        rig.send(model="b")
    rig.finish_all()
    assert rig.batches == [[1], [2, 3, 4]]


def test_a_batch_that_is_not_due_or_was_cancelled_keeps_nothing_from_others():
    waiting = claiming("b", declares=spec(Batching((8,), 60 * SECOND)), R=1)
    rig = limited(claiming("a", R=1), waiting, claiming("c", R=1))
    rig.send(3, model="a")
    rig.send(model="b")
    rig.tell(FRONTEND, Cancel(rig.send(model="c")))
    assert turns(rig, 3) == "aaa"


def test_a_killed_worker_keeps_its_resources_until_it_has_exited():
    rig = limited(claiming("a", options={"execution_timeout_ns": SECOND}, R=1), claiming("b", R=1))
    rig.holding.add("exits")
    rig.send(model="a")
    rig.send(model="b")
    rig.wait(2 * SECOND)
    assert running(rig) == "a"
    rig.exit(rig.worker("a").peer)
    assert running(rig) == "b"


def test_a_request_that_is_rescheduled_takes_turns_with_other_models_and_with_new_requests():
    rig = limited(claiming("a", R=1), claiming("b", R=1))
    rig.send(2, model="a")
    rig.send(model="b")
    rig.defer("a", rescheduled=True)
    rig.finish_all()
    assert rig.batches == [[1], [3], [1], [2]]


def test_a_target_counts_the_wait_for_a_turn():
    rig = limited(claiming("a", R=1), claiming("b", options={"latency_target_ns": 50 * MS}, R=1))
    rig.send(model="a")
    rig.send(model="b")
    rig.wait(50 * MS)
    assert rig.results == {2: "UNAVAILABLE"}


def test_a_call_that_needs_its_callers_resources_fails_and_says_why():
    rig = limited(claiming("a", R=1), claiming("b", R=1))
    rig.send(model="a")
    call = rig.call("a", "b")
    rig.wait(SECOND)
    assert "rate limiter" in rig.returned[call].failure.message


def test_a_call_passes_one_that_waits_for_the_callers_resources():
    rig = limited(claiming("a", R=1), claiming("b", R=1, S=1), claiming("c", S=1))
    rig.send(model="a")
    rig.send(model="b")
    rig.call("a", "c")
    assert running(rig) == "ac"


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (claiming("b", R=3), "needs 3 of the resource 'R', and --rate-limit-resource provides 2"),
        (claiming("b", is_global=True, R=1), "must be global both here and in model 'a'"),
    ],
)
def test_a_claim_that_cannot_be_met_fails_the_load(model, reason):
    rig = limited(claiming("a", R=1), R=2)
    outcome = rig.reload(model).outcomes[1]
    assert outcome.change is Change.FAILED and reason in outcome.reason
    assert len(rig.workers) == 1


def test_a_reload_can_change_a_claim_and_the_default_amount_follows():
    rig = limited(claiming("a", R=2), claiming("b", instances=2, R=1))
    rig.send(10, model="b")
    assert running(rig) == "bb"
    rig.reload(claiming("a", R=1))
    rig.finish()
    assert running(rig) == "b"
