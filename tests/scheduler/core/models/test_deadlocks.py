"""Calls between models get an error if they wait for each other, and only then."""

from shoal.ipc.messages.inference import Cancel
from shoal.scheduler.core.models.deadlocks import ASSUME_BLOCKED_NS, CHECK_INTERVAL_NS
from tests.support.core.pipeline_rig import PipelineRig
from tests.support.core.rig import FRONTEND
from tests.support.core.sources import ensemble, source, step


def deadlocked(rig, after_ns=CHECK_INTERVAL_NS):
    """Wait, and return the calls that have been failed as deadlocks."""
    rig.wait(after_ns)
    failures = {call: reply.failure for call, reply in rig.returned.items() if reply.failure}
    return [call for call, failure in failures.items() if "deadlock" in failure.message]


def busy(*sources):
    rig = PipelineRig(*sources)
    rig.send()
    return rig


def test_only_the_call_that_closes_a_cycle_fails():
    rig = busy(source(), source("n"), source("bystander"))
    rig.call("m", "n")
    closing = rig.call("n", "m")
    rig.send(model="bystander")
    rig.wait(1)
    rig.call("bystander", "m")
    assert deadlocked(rig, 2 * ASSUME_BLOCKED_NS) == [closing]


def test_a_call_may_wait_for_any_instance_that_can_still_finish():
    rig = busy(source(instances=2))
    rig.send()
    rig.call("m", "m", peer=1)
    assert deadlocked(rig, 2 * ASSUME_BLOCKED_NS) == []
    rig.wait(1)
    closing = rig.call("m", "m", peer=2)
    assert deadlocked(rig) == [closing]


def test_a_call_that_may_not_hold_up_its_batch_fails_only_after_a_wait():
    rig = busy(source())
    call = rig.call("m", "m", blocking=False)
    assert deadlocked(rig, ASSUME_BLOCKED_NS - 1) == []
    assert deadlocked(rig) == [call]


def test_a_call_that_was_given_up_closes_no_cycle():
    rig = busy(source(), source("n"))
    rig.tell(1, Cancel(rig.call("m", "n")))
    rig.call("n", "m")
    assert deadlocked(rig, 2 * ASSUME_BLOCKED_NS) == []


def test_a_cycle_through_an_ensemble_is_found():
    rig = busy(source(), ensemble("e", step("m")))
    call = rig.call("m", "e")
    assert deadlocked(rig) == [call]


def test_a_cycle_through_max_inflight_requests_is_found():
    rig = busy(ensemble("m", step("a"), max_inflight_requests=1), source("a", instances=2))
    call = rig.call("a", "m")
    assert deadlocked(rig) == [call]
    assert "raise its max_inflight_requests" in rig.returned[call].failure.message


def test_a_cycle_through_a_stop_first_reload_is_found():
    rig = busy(source(instances=2))
    rig.reload(source(versions={1: "new"}, stop_first=True))
    call = rig.call("m", "m")
    assert deadlocked(rig) == [call]


def test_a_replacement_that_calls_its_own_model_while_loading_is_found():
    rig = PipelineRig(source())
    rig.holding = {"loads"}
    rig.exit()
    call = rig.call("m", "m")
    assert deadlocked(rig) == [call]


def test_a_request_that_only_holds_a_slot_on_a_cycle_is_not_the_one_to_fail():
    rig = busy(ensemble("e", step("m"), max_inflight_requests=1), source())
    rig.send(2, model="e")
    call = rig.call("m", "e")
    rig.wait(1)
    rig.tell(FRONTEND, Cancel(2))  # The slot passes to a step that is later than the call.
    assert (deadlocked(rig), rig.results) == ([call], {2: "CANCELLED"})
