"""The stages of a stop, and their time limits."""

import pytest

from shoal.config.scheduling import Batching
from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.shm.blocks import OFFSET_BITS
from shoal.scheduler.core.events import Exit, FrontendsStopped, StopFrontends, StopSignalled
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, SECOND, source, spec


def stop(rig):
    rig.handle(StopSignalled())
    rig.handle(FrontendsStopped())


def test_a_stop_turns_unready_serves_on_closes_empties_finalizes_and_exits():
    rig = Rig(source(), holding={"exits"}, drain_ns=5 * SECOND)
    rig.handle(StopSignalled())
    assert (rig.catalog.ready, rig.catalog.accepting) == (False, True)
    rig.wait(5 * SECOND - 1)
    rig.send(2)
    assert not rig.done(StopFrontends)
    rig.wait(1)
    assert rig.done(StopFrontends)
    rig.handle(FrontendsStopped())
    assert (rig.catalog.accepting, rig.states) == (False, {1: "serving"})
    rig.finish_all()
    rig.wait(5 * MS)
    assert (rig.results, rig.states, rig.done(Exit)) == ({1: "ok", 2: "ok"}, {1: "stopping"}, [])
    rig.exit()
    assert rig.done(Exit) == [Exit()]


def test_an_interrupt_cuts_the_drain_short_but_a_second_sigterm_does_not():
    rig = Rig(source(), drain_ns=5 * SECOND)
    rig.handle(StopSignalled(), StopSignalled())
    assert not rig.done(StopFrontends)
    rig.handle(StopSignalled(drain=False))
    assert rig.done(StopFrontends) == [StopFrontends()]


def test_a_stop_waits_for_no_batch_to_fill():
    rig = Rig(source(declares=spec(Batching((8,), 60 * SECOND))))
    rig.send(2)
    rig.handle(StopSignalled())
    assert rig.batches == [[1, 2]]


def test_a_stop_cancels_loads_and_refuses_new_ones():
    rig = Rig(source())
    rig.holding = {"loads"}
    rig.reload(source(versions={2: "b"}))
    rig.handle(StopSignalled())
    assert rig.states == {1: "serving"}
    assert rig.reload().message == "the server is stopping"


@pytest.mark.parametrize(("failure", "version"), [("", 2), ("out of memory", 1)])
def test_requests_that_wait_for_a_stop_first_reload_are_served_before_the_stop(failure, version):
    rig = Rig(source())
    rig.holding = {"loads"}
    rig.reload(source(versions={2: "b"}, stop_first=True))
    rig.send()
    stop(rig)
    rig.load(failure=failure)
    if failure:
        rig.load()
    rig.finish()
    rig.wait(5 * MS)
    assert (rig.results, rig.replies[1].version, rig.done(Exit)) == ({1: "ok"}, version, [Exit()])


def test_the_scheduler_stays_until_the_last_reply_has_been_read():
    rig = Rig(source())
    rig.send()
    stop(rig)
    block = rig.reserve(1, 4096).segment << OFFSET_BITS
    rig.finish(outputs=[TensorRef("y", "UINT8", (1, 1), block, 0, 1)])
    rig.wait(SECOND)
    assert (rig.workers, rig.done(Exit)) == ({}, [])
    rig.tell(FRONTEND, released=[block])
    rig.wait(20 * MS)
    assert rig.done(Exit) == [Exit()]


def test_requests_that_are_left_fail_in_time_for_the_exit_timeout():
    rig = Rig(source(), holding={"exits"}, exit_timeout_ns=30 * SECOND)
    rig.send(2)
    rig.handle(StopSignalled())
    rig.wait(27 * SECOND - 1)
    assert rig.results == {}
    rig.wait(1)
    assert (rig.results, rig.states) == ({1: "UNAVAILABLE", 2: "UNAVAILABLE"}, {1: "killed"})
    assert not rig.done(Exit)
    rig.wait(2 * SECOND)
    assert rig.done(Exit) == [Exit()]


def test_a_finalize_that_hangs_does_not_hold_up_the_exit():
    rig = Rig(source(), holding={"exits"}, exit_timeout_ns=30 * SECOND)
    stop(rig)
    rig.wait(30 * SECOND)
    assert rig.done(Exit) == [Exit()]


def test_a_second_interrupt_gives_up_at_once():
    rig = Rig(source(), holding={"exits"})
    rig.send()
    rig.handle(StopSignalled(drain=False))
    rig.handle(StopSignalled(drain=False))
    assert rig.results == {1: "UNAVAILABLE"}
    rig.wait(SECOND)
    assert rig.done(Exit) == [Exit()]
