"""The core's timings for traced jobs, and the trace settings that it holds."""

import pytest

from shoal.config.model import Batching
from shoal.config.server.tracing import TraceRule, Tracing
from shoal.ipc.messages.commands import SetTracing
from shoal.ipc.messages.inference import Cancel, JobTimed, TracedInfer, TraceGranted
from shoal.ipc.reports.traces import TraceContext
from shoal.scheduler.core import events
from tests.support.core.rig import FRONTEND, MS, Rig, failure_of
from tests.support.core.sources import source, spec

CONTEXT = TraceContext(b"t" * 16, 7)
ON = Tracing("opentelemetry", TraceRule(1, 10))


def sent(rig, kind):
    found = (one for effect in rig.done(events.Send) for one in effect.frame.messages)
    return [one for one in found if isinstance(one, kind)]


def timings(rig):
    return [message.timing for message in sent(rig, JobTimed)]


def attempts(timing):
    return [(one.started_ns // MS, one.ended_ns // MS, one.requests) for one in timing.attempts]


def change(rig, model="", **changes):
    return rig.ask(SetTracing(model, changes))


def test_only_a_traced_job_is_timed_from_its_arrival_to_its_answer():
    rig = Rig(source(), tracing=ON)
    rig.send()
    rig.wait(MS)
    rig.tell(FRONTEND, TracedInfer(rig.request(), CONTEXT))
    for _ in range(2):
        rig.wait(2 * MS)
        rig.finish()
    (timing,) = timings(rig)
    assert (timing.arrived_ns, attempts(timing), timing.ended_ns) == (MS, [(3, 5, 1)], 5 * MS)
    assert (timing.model, timing.parent, timing.error, timing.left_waiting) == ("m", 0, "", False)


def test_a_job_that_is_run_again_has_both_attempts():
    rig = Rig(source(declares=spec(Batching((2,))), retry=True), tracing=ON)
    rig.tell(FRONTEND, TracedInfer(rig.request(), CONTEXT), rig.request())
    rig.wait(MS)
    rig.finish(raised=True)
    rig.wait(MS)
    rig.finish_all()
    (timing,) = timings(rig)
    assert (attempts(timing), timing.error) == ([(0, 1, 2), (1, 2, 1)], "")
    assert [one.error for one in timing.attempts] == ["the model objects", ""]


def test_a_crash_ends_the_attempt_and_a_cancel_ends_the_wait():
    rig = Rig(source(), tracing=ON)
    rig.tell(FRONTEND, TracedInfer(rig.request(), CONTEXT), TracedInfer(rig.request(), CONTEXT))
    rig.wait(MS)
    rig.tell(FRONTEND, Cancel(2))
    rig.crash()
    cancelled, crashed = timings(rig)
    assert (attempts(cancelled), cancelled.left_waiting) == ([], True)
    assert (attempts(crashed), crashed.left_waiting) == ([(0, 1, 1)], False)
    assert ("cancelled" in cancelled.error, "SIGSEGV" in crashed.error) == (True, True)


def test_a_request_beyond_the_count_runs_untraced_and_frontends_are_told():
    rig = Rig(source(), tracing=ON)
    change(rig, count=2)
    rig.tell(FRONTEND, *(TracedInfer(rig.request(), CONTEXT, "m") for _ in range(3)))
    rig.finish_all()
    assert [one.granted for one in sent(rig, TraceGranted)] == [True, True, False]
    assert (len(timings(rig)), list(rig.results.values())) == (2, ["ok"] * 3)
    assert rig.catalog.tracing == {"": TraceRule(1, 10, 0)}


def test_a_change_is_answered_once_every_frontend_has_it():
    rig = Rig(source(), tracing=ON)
    rig.holding.add("catalogs")
    assert change(rig, rate=3) is None
    rig.see_catalog()
    assert rig.answers[1].tracing.rule == rig.catalog.tracing[""] == TraceRule(1, 3)


def test_a_model_follows_the_server_except_in_what_is_set_for_it():
    rig = Rig(source(), tracing=ON)
    change(rig, "m", rate=2)
    change(rig, rate=3, count=4)
    assert rig.catalog.tracing == {"": TraceRule(1, 3, 4), "m": TraceRule(1, 2, 4)}
    assert change(rig, "m", rate=None).tracing.rule == TraceRule(1, 3, 4)
    change(rig, rate=None)
    assert rig.catalog.tracing == {"": TraceRule(1, 10, 4)}


@pytest.mark.parametrize(
    ("tracing", "model", "changes", "message"),
    [
        (ON, "", {"rate": 0, "count": 1}, "cannot be set to 0"),
        (ON, "absent", {"rate": 1}, "absent"),
        (Tracing(), "m", {"level": 1}, "mode=opentelemetry"),
    ],
)
def test_a_refused_change_changes_nothing(tracing, model, changes, message):
    rig = Rig(source(), tracing=tracing)
    assert message in failure_of(change(rig, model, **changes)).message
    assert change(rig, "m").tracing == tracing


def test_tritons_file_mode_reads_back_but_traces_nothing():
    rig = Rig(source(), tracing=Tracing(file="a.json"))
    assert change(rig, level=1).tracing == Tracing(rule=TraceRule(1), file="a.json")
    assert rig.catalog.tracing == {}
    assert any("only by OpenTelemetry" in log.text for log in rig.done(events.WriteLog))
