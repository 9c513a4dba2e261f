"""Loads and unloads that overlap, that name only some tied models, or that fail."""

import pytest

from shoal.config.model import BrokenModel
from shoal.ipc.messages.commands import LoadModel, Reload, UnloadModel
from shoal.scheduler.core.control.scans import MAX_WAITING_SCANS
from shoal.scheduler.core.events import StopSignalled
from shoal.scheduler.core.limits import ControlPolicy
from tests.support.core.pipeline_rig import PipelineRig
from tests.support.core.rig import failure_of
from tests.support.core.sources import ensemble, source, step
from tests.support.core.tied_models import CHAIN, NEW, chain, outcomes, served, updates

EXPLICIT = ControlPolicy(mode="explicit")
ALL_LOADED = ControlPolicy(mode="explicit", startup_models=("*",))
by_name = pytest.mark.parametrize(
    "command", [Reload(("a",)), LoadModel("a")], ids=["reload", "load"]
)


def slow_to_load():
    return PipelineRig(CHAIN, source("a"), source("b"), policy=EXPLICIT, holding={"loads"})


def results(rig):
    """Return each command's number and result, in the order that they were answered."""
    return [
        (number, failure_of(answer).message if failure_of(answer) else answer.outcomes[-1].change)
        for number, answer in rig.answers.items()
    ]


def deploy(rig, *sources):
    rig.repository |= {one.name: one for one in sources}


def test_overlapping_loads_and_unloads_all_succeed_in_order():
    rig = slow_to_load()
    for command in (LoadModel, UnloadModel, LoadModel, LoadModel):
        rig.ask(command("a"))
    assert not rig.answers
    rig.load()
    assert results(rig) == [(1, "loaded"), (2, "unloaded")]
    rig.load()
    assert (results(rig)[2:], rig.serving("a")) == ([(3, "loaded"), (4, "unchanged")], [1])


def test_each_of_two_loads_gets_its_own_result():
    rig = slow_to_load()
    rig.ask(LoadModel("a"))
    deploy(rig, *updates("a"))
    rig.ask(LoadModel("a"))
    rig.load(failure="line 3")
    rig.load()
    assert (results(rig), rig.serving("a")) == ([(1, "failed"), (2, "loaded")], [2])


@pytest.mark.parametrize("unload", [UnloadModel("b"), UnloadModel("m", dependents=True)])
def test_an_unload_waits_for_the_load_of_an_ensemble(unload):
    rig = slow_to_load()
    rig.holding.add("snapshots")
    rig.ask(LoadModel("m"))
    rig.ask(unload)
    rig.load()
    rig.load()
    assert {one.change for one in rig.answers[1].outcomes} == {"loaded"}
    assert ({one.change for one in rig.answers[2].outcomes}, rig.serving("b")) == ({"unloaded"}, [])


def test_requests_for_another_model_do_not_wait():
    rig = slow_to_load()
    for command in (LoadModel("a"), UnloadModel("a"), LoadModel("b")):
        rig.ask(command)
    rig.load(max(rig.workers))
    assert results(rig) == [(3, "loaded")]


def test_an_operators_unload_cancels_the_loads_that_wait_too():
    rig = slow_to_load()
    for command in (LoadModel("a"), LoadModel("a"), UnloadModel("a", by_operator=True)):
        rig.ask(command)
    assert "cancelled" in rig.answers[1].outcomes[0].reason
    assert ("cancelled" in failure_of(rig.answers[2]).message, rig.workers) == (True, {})


def test_waiting_requests_are_limited_and_a_stop_answers_them():
    rig = slow_to_load()
    for _ in range(MAX_WAITING_SCANS + 1):
        assert rig.ask(LoadModel("a")) is None
    assert "too many" in failure_of(rig.ask(UnloadModel("a"))).message
    rig.handle(StopSignalled())
    assert len(rig.answers) == MAX_WAITING_SCANS + 2


def test_the_index_keeps_every_version_that_was_unloaded():
    rig = PipelineRig(source(versions={1: "a", 2: "b"}), policy=ALL_LOADED)
    rig.reload(source(versions={1: "a"}))
    rig.ask(UnloadModel("m"))
    assert rig.index() == [("m", version, "UNAVAILABLE", "unloaded") for version in (1, 2)]
    rig.ask(LoadModel("m"))
    assert rig.index() == [("m", 1, "READY", ""), ("m", 2, "UNAVAILABLE", "unloaded")]


def test_errors_begin_with_tritons_words():
    rig = slow_to_load()
    deploy(rig, BrokenModel("b", "line 3"))
    unread = "failed to load '{}', failed to poll from model repository: {}".format
    assert failure_of(rig.ask(LoadModel("x"))).message == unread("x", "it is not in the repository")
    assert rig.ask(LoadModel("b")).outcomes[0].reason == unread("b", "line 3")
    rig.ask(LoadModel("a"))
    rig.load(failure="no weights")
    reason = rig.answers[3].outcomes[0].reason
    assert reason == "load failed for model 'a': version 1 failed to load: no weights"
    for command in (LoadModel, UnloadModel):
        message = failure_of(chain().ask(command("a"))).message
        assert message.startswith("explicit model load / unload is not allowed if polling is")


@by_name
def test_a_named_model_takes_changed_tied_models_along(command):
    rig = chain(policy=ALL_LOADED)
    deploy(rig, *updates(*"abc"))
    rig.holding = {"loads"}
    rig.ask(command)
    rig.load()
    assert served(rig) == [1, 1, 1]
    rig.load()
    assert (served(rig), outcomes(rig)) == ([2, 2, 1], {"a": "updated", "b": "updated"})


@by_name
def test_a_named_model_that_has_not_changed_takes_nothing_along(command):
    rig = chain(policy=ALL_LOADED)
    deploy(rig, *updates("b"))
    rig.ask(command)
    assert (served(rig), outcomes(rig)) == ([1, 1, 1], {"a": "unchanged"})


@by_name
def test_a_broken_tied_model_holds_back_the_named_one(command):
    rig = chain(policy=ALL_LOADED)
    deploy(rig, *updates("a"), BrokenModel("b", "line 3"))
    rig.ask(command)
    assert (served(rig), outcomes(rig)) == ([1, 1, 1], {"a": "failed", "b": "failed"})


@by_name
def test_a_tie_that_only_the_new_files_have_counts_too(command):
    rig = chain(policy=ALL_LOADED)
    deploy(rig, source("a", NEW, calls=("c",)), *updates("c"))
    rig.ask(command)
    assert served(rig) == [2, 1, 2]


@by_name
def test_a_tied_ensemble_brings_its_new_step(command):
    rig = chain(policy=ALL_LOADED)
    longer = ensemble("m", step("a", y="p"), step("new", "p"), fingerprint="second")
    deploy(rig, *updates("a"), longer, source("new"))
    rig.ask(command)
    assert outcomes(rig) == {"a": "updated", "m": "updated", "new": "loaded"}


@by_name
def test_a_tied_model_that_was_unloaded_stays_unloaded(command):
    rig = chain(policy=ALL_LOADED)
    rig.ask(UnloadModel("b"))
    deploy(rig, *updates(*"ab"))
    rig.ask(command)
    assert (outcomes(rig), rig.serving("b")) == ({"a": "updated"}, [])
