"""How ensembles load, follow their steps, and run."""

import pytest
from msgspec.structs import replace

from shoal.config.model import BrokenModel, StepSpec
from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages.commands import LoadModel, UnloadModel
from shoal.ipc.messages.inference import Cancel, StreamCredit
from shoal.ipc.reports.models import FailureCause, ModelState
from shoal.scheduler.core.ensembles.nodes import MAX_STEP_RUNS
from shoal.scheduler.core.limits import ControlPolicy
from tests.support.core.pipeline_rig import PipelineRig, decoupled
from tests.support.core.rig import FRONTEND
from tests.support.core.sources import SECOND, ensemble, source, spec, step, tensor

EXPLICIT = ControlPolicy(mode="explicit", startup_models=("*",))
CHAIN = ensemble("m", step("a", y="p"), step("b", "p", "q"), step("c", "q"))
JOIN = source("join", declares=spec(inputs=(tensor("x"), tensor("w"))))


def chain(**settings):
    return PipelineRig(CHAIN, source("a"), source("b"), source("c"), **settings)


def reason(rig, model="m"):
    return next(reason for name, _, _, reason in rig.index() if name == model)


def test_an_ensemble_loads_after_its_steps_even_when_nested():
    outer, inner = ensemble("m", step("n")), ensemble("n", step("a"))
    rig = PipelineRig(outer, inner, source("a"), holding={"loads"})
    assert [state for _, _, state, _ in rig.index()] == [ModelState.LOADING] * 3
    rig.load()
    assert ([state for _, _, state, _ in rig.index()], rig.catalog.ready) == (
        [ModelState.READY] * 3,
        True,
    )


@pytest.mark.parametrize(
    ("first", "other", "cause"),
    [
        (step("encodr"), source("encoder"), "did you mean 'encoder'"),
        (step("a", version=2), source("a"), "needs version 2 of 'a', which serves 1"),
        (step("a"), BrokenModel("a", "line 3"), "it needs model 'a', which is not loaded"),
        (step("a"), source("a", declares=spec(inputs=(tensor("t"),))), "has no input 'x'"),
        (step("n"), ensemble("n", step("m")), "ensembles contain each other: m -> n -> m"),
    ],
)
def test_an_ensemble_that_does_not_fit_its_steps_says_why(first, other, cause):
    rig = PipelineRig(ensemble("m", first), other)
    assert cause in reason(rig)
    assert not rig.catalog.ready


def test_polling_loads_failed_ensembles_once_their_step_is_fixed():
    policy = ControlPolicy(mode="poll", poll_interval_ns=SECOND)
    outer, inner = ensemble("m", step("n")), ensemble("n", step("a"))
    rig = PipelineRig(outer, inner, BrokenModel("a", "line 3"), policy=policy)
    rig.repository["a"] = source("a")
    rig.wait(3 * SECOND)
    assert (rig.serving("m"), rig.serving("n"), rig.catalog.ready) == ([1], [1], True)


def test_a_request_keeps_its_versions_through_a_reload_and_the_next_gets_the_new():
    rig = chain()
    rig.send()
    rig.reload(source("c", versions={2: "new"}))
    for version in (1, 2):
        rig.answer("a")
        rig.answer("b")
        assert rig.running == [("c", version)]
        rig.answer("c")
        rig.send()
    assert (rig.results, list(rig.workers)) == ({1: "ok", 2: "ok"}, [1, 2, 4])


def test_an_ensemble_is_unavailable_while_a_step_is_unloaded_but_finishes_what_it_has():
    rig = chain(policy=EXPLICIT)
    rig.send()
    rig.ask(UnloadModel("c"))
    rig.send()
    for model in "abc":
        rig.answer(model)
    assert (rig.results, list(rig.workers)) == ({1: "ok", 2: "UNAVAILABLE"}, [1, 2])
    assert reason(rig) == "it needs model 'c', which is not loaded"
    assert rig.statistics()[-1].refusals == {"unavailable": 1}
    rig.ask(LoadModel("c"))
    assert rig.index()[-1] == ("m", 1, ModelState.READY, "")


def test_a_request_for_one_response_is_refused_once_a_step_has_become_decoupled():
    rig = PipelineRig(ensemble("m", step("a")), source("a"))
    stale = rig.request()
    rig.reload(decoupled("a", versions={1: "new"}))
    rig.tell(FRONTEND, stale)
    rig.send()
    assert (rig.results, rig.running) == ({1: "UNAVAILABLE"}, [("a", 1)])
    assert rig.models["m"].versions[0].spec.decoupled


def test_unloading_with_dependents_spares_steps_that_were_named_or_that_others_need():
    rig = chain(policy=ControlPolicy(mode="explicit", startup_models=("m", "a", "n")))
    rig.repository["n"] = ensemble("n", step("b"))
    rig.ask(LoadModel("n"))
    outcomes = rig.ask(UnloadModel("m", dependents=True)).outcomes
    assert [outcome.model for outcome in outcomes] == ["c", "m"]


def test_an_error_names_ensemble_step_version_and_cause_and_later_steps_do_not_run():
    rig = chain()
    rig.send()
    rig.answer("a")
    rig.finish(raised=True)
    expected = "ensemble 'm' version 1, step 2 (model 'b' version 1): the model objects"
    assert (rig.replies[1].failure.message, rig.running) == (expected, [])
    counts = {one.model: (one.rows, one.failures[FailureCause.BACKEND]) for one in rig.statistics()}
    assert counts == {"a": (1, 0), "b": (0, 1), "c": (0, 0), "m": (0, 1)}


def test_an_ensemble_counts_the_whole_of_its_requests_time():
    rig = chain()
    rig.send()
    for model in "abc":
        rig.wait(SECOND)
        rig.answer(model)
    counts = {one.model: (one.executions, one.request_ns // SECOND) for one in rig.statistics()}
    assert counts == {"a": (1, 1), "b": (1, 1), "c": (1, 1), "m": (1, 3)}


def fork():
    steps = step("a", y="p"), step("b", "p"), step("c", "p", "z")
    forked = ensemble("m", *steps, outputs=[tensor("y"), tensor("z")])
    return PipelineRig(forked, source("a"), source("b"), source("c"))


def test_an_intermediate_is_freed_after_its_last_reader():
    rig = fork()
    rig.send()
    block = rig.answer("a")
    assert rig.wait_for_frees() == [1]
    rig.answer("c")
    assert not rig.is_free(block)
    rig.answer("b")
    assert rig.is_free(block)
    assert [output.name for output in rig.replies[1].outputs] == ["y", "z"]


def test_only_the_steps_that_the_outputs_need_are_run():
    rig = fork()
    rig.tell(FRONTEND, replace(rig.request(), outputs=["z"]))
    rig.answer("a")
    assert rig.running == [("c", 1)]


def test_a_cancel_reaches_the_running_step_which_holds_its_inputs_until_it_ends():
    rig = chain()
    rig.send()
    rig.tell(FRONTEND, Cancel(1))
    assert (rig.results, rig.wait_for_frees()) == ({1: "CANCELLED"}, [])
    assert rig.told(Cancel) == [Cancel(rig.worker("a").batch[0].ticket)]
    assert rig.is_free(rig.answer("a"))
    assert (rig.running, rig.wait_for_frees()) == ([], [1])


def test_a_slow_reader_withholds_credit_from_the_first_step():
    rig = PipelineRig(ensemble("m", step("a")), decoupled("a"))
    rig.send()
    (infer,) = rig.defer("a")
    for _ in range(2):
        rig.respond(infer, "a", WINDOW_BYTES)
    assert (len(rig.responses), len(rig.told(StreamCredit))) == (1, 1)
    rig.tell(FRONTEND, StreamCredit(1, cost_bytes(rig.responses[0])))
    assert (len(rig.responses), len(rig.told(StreamCredit))) == (2, 2)


def test_max_inflight_holds_requests_back_but_not_for_a_stream_that_nobody_reads():
    rig = PipelineRig(ensemble("m", step("a"), max_inflight_requests=1), decoupled("a"))
    rig.send(2)
    (infer,) = rig.defer("a")
    rig.respond(infer, "a")
    assert rig.running == []
    rig.respond(infer, "a", WINDOW_BYTES)
    assert rig.running == [("a", 1)]


def test_streams_that_can_never_be_paired_up_fail_and_do_not_hang():
    join = StepSpec("join", None, {"x": "q", "w": "r"}, {"y": "y"})
    steps = step("a", y="p"), step("b", "p", "q"), step("filter", "q", "r"), join
    rig = PipelineRig(ensemble("m", *steps), decoupled("a"), source("b"), decoupled("filter"), JOIN)
    rig.send()
    (infer,) = rig.defer("a")
    for _ in range(MAX_STEP_RUNS):
        rig.respond(infer, "a")
        rig.answer("b")
        rig.finish(rig.worker("filter").peer)
    assert rig.results == {}
    rig.respond(infer, "a", final=True)
    assert "have drifted too far apart" in rig.replies[1].failure.message
