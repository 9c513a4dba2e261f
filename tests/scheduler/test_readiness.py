"""Asking a model's own `is_ready`."""

from msgspec.structs import replace

from shoal.ipc.messages import CheckReady, Probe, Probed
from shoal.scheduler.core.readiness import PROBE_LIMIT_NS
from tests.scheduler.models import source, spec
from tests.scheduler.pipeline_rig import PipelineRig

CHECK = CheckReady("m", None)


def asked(instances=1, times=1):
    rig = PipelineRig(source(instances=instances, declares=replace(spec(), has_ready_hook=True)))
    for _ in range(times):
        assert rig.ask(CHECK) is None
    return rig


def objections(rig):
    return [answer.failure and answer.failure.message for answer in rig.answers.values()]


def test_a_model_without_the_hook_is_not_asked():
    rig = PipelineRig(source())
    assert (rig.ask(CHECK).failure, rig.told(Probe)) == (None, [])
    assert "has no version 2" in rig.ask(CheckReady("m", 2)).failure.message


def test_every_instance_must_agree_and_is_asked_once_for_all_who_wait():
    rig = asked(instances=2, times=3)
    rig.tell(1, Probed(""))
    assert (objections(rig), len(rig.told(Probe))) == ([], 2)
    rig.tell(2, Probed(""))
    assert objections(rig) == [None] * 3


def test_one_objection_is_enough():
    rig = asked(instances=2)
    rig.tell(2, Probed("no database"))
    assert objections(rig) == ["model 'm' is not ready: no database"]


def test_a_hook_that_hangs_means_not_ready():
    rig = asked()
    rig.wait(PROBE_LIMIT_NS)
    rig.tell(1, Probed(""))
    assert objections(rig) == ["model 'm' is not ready: its is_ready took longer than 5 s"]


def test_a_worker_that_dies_leaves_no_question_open_and_its_model_ready():
    rig = asked()
    rig.exit(how="was killed")
    assert objections(rig) == [None]
