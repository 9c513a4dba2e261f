"""`shoal.idle_unload_secs`: an idle model stops its workers, and a request starts them again."""

import pytest

from shoal.ipc.messages.commands import CheckReady
from shoal.ipc.messages.inference import Cancel
from shoal.ipc.reports.models import Change
from shoal.scheduler.core import events
from tests.support.core.pipeline_rig import PipelineRig, decoupled
from tests.support.core.rig import FRONTEND, failure_of
from tests.support.core.sources import MS, SECOND, ensemble, source, step

IDLE_NS = 10 * SECOND


def idle_unloading(**traits):
    return source(idle_unload_ns=IDLE_NS, **traits)


def asleep(*others, **traits):
    rig = PipelineRig(idle_unloading(**traits), *others)
    rig.wait(IDLE_NS)
    assert rig.workers == {}
    return rig


def test_workers_stop_when_the_model_has_been_idle_since_its_last_answer():
    rig = PipelineRig(idle_unloading(instances=2))
    rig.send()
    rig.wait(25 * SECOND)
    rig.finish()
    rig.wait(IDLE_NS - 1)
    assert len(rig.workers) == 2
    rig.wait(1)
    assert rig.workers == {}


def test_a_sleeping_model_is_ready_and_keeps_its_statistics():
    rig = asleep()
    rig.send()
    rig.finish()
    rig.wait(IDLE_NS)
    assert rig.catalog.ready and failure_of(rig.ask(CheckReady("m", None))) is None
    assert (rig.index(), rig.workers) == ([("m", 1, "READY", "")], {})
    assert rig.statistics()[0].rows == 1


def test_requests_start_the_workers_and_wait_whatever_the_target():
    rig = asleep(instances=2, latency_target_ns=10 * MS)
    rig.holding.add("loads")
    rig.send(3)
    rig.wait(3 * IDLE_NS)
    assert (list(rig.states.values()), rig.results) == (["loading"] * 2, {})
    rig.load()
    rig.finish_all()
    assert list(rig.results.values()) == ["ok"] * 3


def test_a_request_that_comes_while_the_workers_are_stopping_gets_new_ones():
    rig = PipelineRig(idle_unloading(), holding=["exits"])
    rig.wait(IDLE_NS)
    rig.send()
    rig.finish()
    assert (rig.states, rig.results) == ({1: "stopping", 2: "serving"}, {1: "ok"})


def test_a_model_sleeps_again_if_the_request_that_woke_it_is_cancelled():
    rig = asleep()
    rig.holding.add("loads")
    rig.tell(FRONTEND, Cancel(rig.send()))
    rig.load()
    rig.wait(IDLE_NS)
    assert rig.workers == {}


def test_a_step_of_an_ensemble_wakes_a_model():
    rig = asleep(ensemble("e", step("m")))
    rig.send(model="e")
    rig.answer("m")
    assert rig.results == {1: "ok"}


def test_an_open_stream_keeps_a_model_awake():
    rig = PipelineRig(decoupled(idle_unload_ns=IDLE_NS))
    rig.send()
    (infer,) = rig.defer()
    rig.wait(25 * SECOND)
    rig.respond(infer, final=True)
    rig.wait(IDLE_NS - 1)
    assert rig.states == {1: "serving"}
    rig.wait(1)
    assert rig.workers == {}


def test_if_a_model_cannot_load_again_its_requests_are_told_why_and_it_recovers():
    rig = asleep()
    rig.holding.add("loads")
    rig.send()
    while not rig.results:
        rig.load(failure="the file is gone")
        rig.wait(SECOND)
    assert "the file is gone" in rig.replies[1].failure.message
    rig.holding.clear()
    rig.wait(6 * SECOND)
    rig.send()
    rig.finish()
    assert rig.results[2] == "ok"


@pytest.mark.parametrize(
    ("model", "change", "at_once", "on_demand"),
    [
        (idle_unloading(), Change.UNCHANGED, 0, 1),
        (idle_unloading(instances=3), Change.UPDATED, 0, 3),
        (idle_unloading(versions={1: "second"}), Change.UPDATED, 1, 1),
        (idle_unloading(versions={1: "second"}, stop_first=True), Change.UPDATED, 1, 1),
        (source(), Change.UPDATED, 1, 1),
    ],
    ids=["no change", "more instances", "new files", "new files, stopping first", "turned off"],
)
def test_a_reload_starts_workers_only_if_it_must(model, change, at_once, on_demand):
    rig = asleep()
    assert (rig.reload(model).outcomes[0].change, len(rig.workers)) == (change, at_once)
    rig.send()
    rig.finish()
    assert (rig.results, len(rig.workers)) == ({1: "ok"}, on_demand)


def test_a_version_that_wakes_while_another_loads_goes_on_serving():
    rig = asleep()
    rig.holding.add("loads")
    rig.reload(idle_unloading(versions={1: "first", 2: "first"}))
    rig.send(version=1)
    rig.load()
    rig.holding.clear()
    for peer in [peer for peer, state in rig.states.items() if state == "loading"]:
        rig.load(peer)
    rig.send(version=1)
    rig.finish_all()
    assert rig.results == {1: "ok", 2: "ok"}


def test_the_server_stops_without_waking_a_model():
    rig = asleep()
    rig.handle(events.StopSignalled(), events.FrontendsStopped())
    assert (len(rig.done(events.Exit)), len(rig.done(events.Spawn))) == (1, 1)
