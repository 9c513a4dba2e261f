"""A batch that runs far beyond its model's usual time."""

import pytest

from shoal.scheduler.core.events import Kill, LogStack
from shoal.scheduler.core.limits import ControlPolicy
from tests.support.core.pipeline_rig import PipelineRig, decoupled
from tests.support.core.sources import MS, SECOND, source


@pytest.mark.parametrize("timeout_ns", [0, 3600 * SECOND])
@pytest.mark.parametrize(("usual_ns", "slow_s"), [(None, 60), (MS, 5), (2 * SECOND, 40)])
def test_a_slow_batch_is_logged_once_and_runs_on(usual_ns, slow_s, timeout_ns):
    rig = PipelineRig(source(execution_timeout_ns=timeout_ns))
    if usual_ns:
        rig.send()
        rig.finish(infer_ns=usual_ns)
    rig.wait(SECOND)
    rig.send()
    rig.wait(slow_s * SECOND - MS)
    assert rig.done(LogStack) == []
    rig.wait(600 * SECOND)
    assert (rig.done(LogStack), rig.done(Kill)) == ([LogStack(1)], [])


def test_a_batch_that_overlaps_others_is_watched_too():
    rig = PipelineRig(source())
    rig.send()
    rig.finish()
    rig.send()
    rig.defer()
    rig.wait(6 * SECOND)
    assert rig.done(LogStack) == [LogStack(1)]


def test_a_stream_that_makes_progress_is_not_slow():
    rig = PipelineRig(decoupled())
    rig.send()
    for _ in range(5):
        rig.wait(50 * SECOND)
        rig.respond(rig.worker("m").batch[0])
    assert rig.done(LogStack) == []


def test_a_slow_batch_lowers_the_agents_weight_however_busy_other_models_are():
    rig = PipelineRig(source(), source("busy"), policy=ControlPolicy(agent=True))

    def keep_busy(seconds):
        for _ in range(seconds * 200):
            rig.send(model="busy")
            rig.finish(rig.worker("busy").peer)
            rig.wait(5 * MS)

    rig.send()
    rig.finish()
    rig.send()
    keep_busy(4)
    before = rig.core.agent.weight()
    keep_busy(2)
    assert rig.core.agent.weight() <= before / 2
    rig.finish()
    keep_busy(8)
    assert rig.core.agent.weight() > before
