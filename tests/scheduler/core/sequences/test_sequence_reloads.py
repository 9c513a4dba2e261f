"""Sequences across versions, reloads, unloads and the server's stop."""

import pytest
from msgspec.structs import replace

from shoal.ipc.messages.commands import LoadModel, UnloadModel
from shoal.scheduler.core.events import Exit, FrontendsStopped, StopSignalled
from shoal.scheduler.core.limits import ControlPolicy
from tests.support.core.pipeline_rig import decoupled
from tests.support.core.rig import FRONTEND
from tests.support.core.sequence_rig import IDLE_NS, STATE, SequenceRig, details, model
from tests.support.core.sources import MS, SECOND, ensemble, source, step, tensor

BAD = "INVALID_ARG"
EXPLICIT = ControlPolicy(mode="explicit", startup_models=("m",))
BOTH = {1: "a", 2: "b"}
SUCCESSORS = {
    "same version": model(versions={1: "b"}),
    "new version": model(versions={2: "b"}),
    "other batch size": model(versions={1: "b"}, max_batch_size=16),
    "no sequences": source(versions={1: "b"}),
    "iterative": model(versions={1: "b"}, iterative=True),
}
successors = pytest.mark.parametrize("successor", SUCCESSORS.values(), ids=SUCCESSORS)


@successors
def test_live_sequences_finish_on_the_old_worker_and_others_start_on_the_new(successor):
    rig = SequenceRig(model(states=STATE))
    rig.play("<a <b")
    rig.reload(successor)
    assert rig.play("a <c c <b b a") == [1, 2, 2, 2, 2, 1]
    assert rig.play("a>") == [1]
    assert rig.states == {2: "serving"}
    assert not rig.models["m"].replaced_versions
    rig.assert_nothing_is_left()


@successors
def test_a_sequence_through_an_ensemble_or_a_call_finishes_on_the_old_worker(successor):
    rig = SequenceRig(model(), ensemble("e", step("m")), source("caller"))
    [old] = rig.play("<a")
    rig.reload(successor)
    for act in (lambda: rig.say("a", model="e"), lambda: rig.call_with("a>")):
        act()
        assert rig.workers[old].batch
        rig.finish()
    assert old not in rig.workers


def test_a_sequence_goes_on_when_an_ensemble_takes_its_models_name():
    rig = SequenceRig(model(), source("inner"))
    [old] = rig.play("<a")
    rig.reload(ensemble("m", step("inner"), fingerprint="b"))
    assert rig.play("a a>") == [old, old]


def test_a_request_is_refused_and_not_run_without_its_state_once_that_ensemble_is_decoupled():
    rig = SequenceRig(model(), source("inner"))
    rig.play("<a")
    rig.reload(ensemble("m", step("inner"), fingerprint="b"))
    rig.reload(decoupled("inner", versions={1: "new"}))
    assert rig.play("a") == [BAD]


@successors
@pytest.mark.parametrize("limit_ns", [SECOND, 0])
def test_a_replaced_worker_is_kept_for_at_most_the_drain_time(successor, limit_ns):
    rig = SequenceRig(model(options={"sequence_drain_ns": limit_ns}))
    rig.play("<a")
    rig.reload(successor)
    rig.wait(SECOND - 1)
    rig.say("a a")
    rig.wait(1)
    later = rig.say("a")
    rig.finish_all()
    assert [rig.results[number] for number in (2, 3)] == ["ok", "ok"]
    if limit_ns:
        assert rig.states == {2: "serving"}
        assert "shoal.sequence_drain_ms" in rig.error(later)
        assert "shoal.sequence_drain_ms" in rig.error(rig.say("a"))
    else:
        assert rig.ran[later] == 1
    rig.assert_nothing_is_left()


def test_a_version_that_was_removed_still_serves_the_sequences_that_name_it():
    rig = SequenceRig(model())
    rig.play("<a", version=1)
    rig.reload(model(versions={2: "b"}))
    [old] = rig.models["m"].replaced_versions
    assert rig.play("<a") == [2]
    request = replace(
        rig.request(details=details("a>")), generation=old.generation, names_version=True
    )
    rig.tell(FRONTEND, request)
    assert rig.ran[request.id] == 1
    rig.assert_nothing_is_left()


def test_a_request_must_suit_the_generation_that_has_its_sequence():
    rig = SequenceRig(model())
    rig.play("<a")
    rig.reload(model(versions={1: "b"}, inputs=(tensor("z"),)))
    assert rig.play("a <b", z=1) == [BAD, 2]
    rig.assert_nothing_is_left()


@pytest.mark.parametrize(("successor", "peer"), [("same version", 2), ("other batch size", 1)])
def test_sequences_that_wait_for_a_slot_move_if_the_tensors_are_the_same(successor, peer):
    rig = SequenceRig(model(slots=1))
    rig.play("<a <b b")
    rig.reload(SUCCESSORS[successor])
    assert rig.play("a> b>") == [1, peer]
    assert (rig.ran[2], rig.ran[3]) == (peer, peer)
    rig.assert_nothing_is_left()


def test_a_sequence_that_was_aborted_while_it_waited_stays_aborted_when_it_moves():
    rig = SequenceRig(model(slots=1))
    rig.play("<a <b")
    rig.cancel(rig.say("b"))
    rig.reload(model(versions={1: "b"}))
    assert rig.play("b a>") == ["INVALID_ARG", 1]
    assert rig.ran[2] == 2
    rig.assert_nothing_is_left()


def test_a_start_that_waited_does_not_restart_a_later_sequence_of_its_id():
    rig = SequenceRig(model(slots=1))
    rig.play("<a <b>")
    rig.holding = {"catalogs"}
    rig.reload(model(versions={1: "b"}))
    assert rig.play("<b") == [2]
    rig.see_catalog()
    assert rig.play("b a>") == [2, 1]
    rig.assert_nothing_is_left()


def test_the_death_of_a_replaced_worker_is_told_to_its_sequences():
    rig = SequenceRig(model())
    rig.play("<a")
    rig.reload(model(versions={1: "b"}))
    rig.exit(1, "was killed by SIGKILL")
    assert "SIGKILL" in rig.error(rig.say("a"))
    rig.assert_nothing_is_left()
    assert len(rig.workers) == 1


@pytest.mark.parametrize(("words", "outcomes"), [("<c b b>", [1, 2, 2]), ("<b b", [1, 1])])
def test_an_instance_that_is_no_longer_wanted_takes_no_start(words, outcomes):
    rig = SequenceRig(model(instances=2))
    rig.play("<a <b")
    rig.reload(model(instances=1))
    assert rig.play(words) == outcomes
    assert rig.states == {1: "serving"}
    rig.assert_nothing_is_left()


@pytest.mark.parametrize("end", [lambda rig: rig.play("a>"), lambda rig: rig.wait(SECOND)])
def test_under_stop_first_new_sequences_wait_for_the_live_ones(end):
    options = {"stop_first": True, "sequence_drain_ns": SECOND}
    rig = SequenceRig(model(options=options))
    rig.play("<a")
    rig.reload(model(versions={1: "b"}, options=options))
    assert (rig.play("<b a"), rig.states) == (["waits", 1], {1: "serving"})
    end(rig)
    assert (rig.ran[2], rig.play("b"), rig.states) == (2, [2], {2: "serving"})
    rig.assert_nothing_is_left()


def test_traffic_is_split_by_sequences_however_long_they_are():
    rig = SequenceRig(model(versions=BOTH, options={"traffic": ((1, 1), (2, 1))}))
    assert rig.play("<a a a> <b b> <c <d c d") == [1, 1, 1, 2, 2, 1, 2, 1, 2]
    rig.assert_nothing_is_left()


def test_each_version_has_its_own_ids():
    rig = SequenceRig(model(versions=BOTH))
    assert rig.play("<a", version=1) + rig.play("a <a") == [1, BAD, 2]
    assert rig.play("a> a <a", version=1) + rig.play("a") == [1, BAD, 1, 2]
    assert rig.play("a>", version=2) == [2]


def test_an_unload_finishes_what_was_accepted_and_waits_for_no_idle_sequence():
    rig = SequenceRig(model(states=STATE), policy=EXPLICIT)
    rig.play("<a")
    rig.say("<b b <c")
    rig.ask(UnloadModel("m"))
    rig.finish_all()
    assert (rig.states, set(rig.results.values())) == ({}, {"ok"})
    rig.assert_nothing_is_left()


def test_a_client_is_told_of_an_unload_that_a_load_has_followed():
    rig = SequenceRig(model(), policy=EXPLICIT, holding={"exits"})
    rig.play("<a")
    rig.ask(UnloadModel("m"))
    rig.ask(LoadModel("m"))
    assert "the model was unloaded" in rig.error(rig.say("a"))


def test_a_stop_takes_slots_from_idle_sequences_only_for_those_that_wait():
    rig = SequenceRig(model())
    rig.play("<a <b <c")
    rig.handle(StopSignalled())
    assert rig.play("a b") == ["UNAVAILABLE", 1]
    assert rig.results[3] == "ok"
    rig.handle(FrontendsStopped())
    rig.wait(50 * MS)
    assert rig.done(Exit)


def test_a_model_with_a_live_sequence_does_not_sleep():
    rig = SequenceRig(model(options={"idle_unload_ns": SECOND}))
    rig.play("<a")
    rig.wait(IDLE_NS - 1)
    assert rig.play("a>") == [1]
    rig.wait(2 * SECOND)
    assert (rig.states, rig.play("<a")) == ({}, [2])
