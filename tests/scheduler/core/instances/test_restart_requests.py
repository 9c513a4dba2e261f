"""A worker that asks to be replaced, as one does whose engine is lost."""

from shoal.ipc.messages.workers import RestartRequested
from shoal.scheduler.core.events import Kill
from shoal.scheduler.core.queues.dispatcher import MAX_BLAMELESS_RETRIES
from tests.support.core.pipeline_rig import PipelineRig, decoupled
from tests.support.core.sources import SECOND

RESTART = RestartRequested("its engine exited")


def test_the_workers_streams_fail_at_once_and_its_batch_runs_again_once_it_has_exited():
    rig = PipelineRig(decoupled(retry=True), holding=["exits"])
    rig.send(2)
    rig.defer()
    rig.tell(1, RESTART)
    assert (rig.results, rig.done(Kill)) == ({1: "INTERNAL"}, [Kill(1, dump_stack=False)])
    assert "its engine exited" in rig.replies[1].failure.message
    assert 2 not in rig.wait_for_frees()

    rig.exit(1)
    rig.wait(SECOND)
    rig.finish()
    assert (rig.batches, rig.results) == ([[1], [2], [2]], {1: "INTERNAL", 2: "ok"})
    assert rig.wait_for_frees() == [1, 2]


def test_a_request_that_comes_afterwards_waits_for_the_next_worker():
    rig = PipelineRig(decoupled(retry=True), holding=["exits"])
    rig.tell(1, RESTART, RESTART)
    rig.send()
    assert (rig.batches, len(rig.done(Kill))) == ([], 1)
    rig.exit(1)
    rig.wait(10 * SECOND)
    rig.finish()
    assert rig.results == {1: "ok"}


def test_a_request_that_meets_one_restart_after_another_fails_in_the_end():
    rig = PipelineRig(decoupled(retry=True))
    rig.send()
    while not rig.results:
        assert len(rig.batches) <= MAX_BLAMELESS_RETRIES + 2
        rig.tell(rig.worker("m").peer, RESTART)
        rig.wait(10 * SECOND)
    assert len(rig.batches) > 1 and rig.results[1] != "ok"


def test_a_worker_that_is_being_replaced_by_a_reload_gets_no_successor():
    rig = PipelineRig(decoupled(retry=True))
    rig.send()
    rig.defer()
    rig.reload(decoupled(versions={1: "new"}))
    rig.tell(1, RESTART)
    rig.wait(10 * SECOND)
    assert (rig.results, list(rig.workers)) == ({1: "INTERNAL"}, [2])


def test_a_worker_that_asks_for_a_restart_while_it_loads_fails_the_load_with_its_reason():
    rig = PipelineRig(decoupled(), holding=["loads"])
    rig.tell(1, RESTART)
    rig.wait(10 * SECOND)
    assert not rig.workers
    assert "its engine exited" in rig.index()[0][-1]
