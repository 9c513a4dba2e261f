"""Asking a model's own `is_ready`."""

from msgspec.structs import replace

from shoal.ipc.messages.commands import CheckReady
from shoal.ipc.messages.workers import CallIsReady, IsReadyResult
from shoal.scheduler.core.models.readiness import PROBE_LIMIT_NS
from tests.support.core.pipeline_rig import PipelineRig
from tests.support.core.rig import failure_of
from tests.support.core.sources import source, spec

CHECK = CheckReady("m", None)


def asked(instances=1, times=1):
    rig = PipelineRig(source(instances=instances, declares=replace(spec(), has_ready_hook=True)))
    for _ in range(times):
        assert rig.ask(CHECK) is None
    return rig


def errors(rig):
    return [failure_of(answer) and failure_of(answer).message for answer in rig.answers.values()]


def test_a_model_without_the_hook_is_not_asked():
    rig = PipelineRig(source())
    assert (failure_of(rig.ask(CHECK)), rig.told(CallIsReady)) == (None, [])
    assert "has no version 2" in failure_of(rig.ask(CheckReady("m", 2))).message


def test_every_instance_must_agree_and_is_asked_once_for_all_who_wait():
    rig = asked(instances=2, times=3)
    rig.tell(1, IsReadyResult(""))
    assert (errors(rig), len(rig.told(CallIsReady))) == ([], 2)
    rig.tell(2, IsReadyResult(""))
    assert errors(rig) == [None] * 3


def test_one_instance_that_is_not_ready_makes_the_model_not_ready():
    rig = asked(instances=2)
    rig.tell(2, IsReadyResult("no database"))
    assert errors(rig) == ["model 'm' is not ready: no database"]


def test_a_hook_that_hangs_means_not_ready():
    rig = asked()
    rig.wait(PROBE_LIMIT_NS)
    rig.tell(1, IsReadyResult(""))
    assert errors(rig) == ["model 'm' is not ready: its is_ready took longer than 5 s"]


def test_a_worker_that_dies_leaves_no_question_open_and_its_model_ready():
    rig = asked()
    rig.exit(how="was killed")
    assert errors(rig) == [None]
