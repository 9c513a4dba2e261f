"""The simulator's own test: break each rule of shared memory, and see that the simulator notices.

Each variant keeps the core's counts consistent, so that it is caught by the damage that it does and
not by an assertion in the core.
"""

from msgspec.structs import replace

from shoal.scheduler.core.clients.frontend import FrontendClient
from shoal.scheduler.core.instances.instance import Instance
from shoal.scheduler.core.requests.job import Job
from tests.simulator.broken import assert_caught_in
from tests.simulator.faults import Faults
from tests.simulator.frontend import Session
from tests.simulator.world import World

CORRUPTION = "a block was reused while readable"


def assert_caught(message, **faults):
    assert_caught_in(World, message, lambda random: Faults(**faults), seeds=30)


def release_early(job, ledger):
    ledger.release(job.infer.inputs)
    job.infer = replace(job.infer, inputs=[])


def test_a_frontend_that_frees_on_its_own_timeout_is_caught(monkeypatch):
    class FreesOnTimeout(Session):
        def __init__(self, owner):
            super().__init__(owner)
            self._freed_early = []

        def time_out(self, infer):
            if self.callers.pop(infer.id, None) and infer.inputs[0].block in self.memory.written:
                self.memory.free(infer.inputs[0].block)
                self._freed_early.append(infer.inputs[0].block)

        def receive(self, frame):
            for block in set(frame.released) & set(self._freed_early):
                frame.released.remove(block)
                self._freed_early.remove(block)
            super().receive(frame)

    monkeypatch.setattr(World, "session_kind", FreesOnTimeout)
    assert_caught(CORRUPTION, frontend_timeout=0.3)


def test_holds_that_end_on_cancel_are_caught(monkeypatch):
    cancel = Job.cancel

    def cancel_and_release(job):
        if job.queue is None and not job.answered:
            release_early(job, job.client._ledger)
        cancel(job)

    monkeypatch.setattr(Job, "cancel", cancel_and_release)
    assert_caught(CORRUPTION, hang_up=0.3)


def test_holds_that_end_when_sigkill_is_sent_are_caught(monkeypatch):
    kill = Instance._kill

    def kill_and_release(instance, dump_stack=False):
        for job in instance.runner.batch.jobs if instance.has_batch else ():
            release_early(job, instance.runner._ledger)
        kill(instance, dump_stack)

    monkeypatch.setattr(Instance, "_kill", kill_and_release)
    assert_caught(CORRUPTION, overrun=0.1)


def test_an_arena_that_is_reused_after_the_scheduler_dies_is_caught(monkeypatch):
    class ReusesArena(Session):
        def scheduler_lost(self):
            super().scheduler_lost()
            for block in list(self.memory.written):  # Ready for the next scheduler's requests.
                self.memory.free(block)

    monkeypatch.setattr(World, "session_kind", ReusesArena)
    assert_caught(CORRUPTION, scheduler_kills=2)


def test_a_late_output_that_is_ignored_is_caught(monkeypatch):
    deliver = FrontendClient.deliver

    def deliver_unless_late(client, job, reply):
        deliver(client, job, replace(reply, outputs=[]) if job.cancelled else reply)

    monkeypatch.setattr(FrontendClient, "deliver", deliver_unless_late)
    assert_caught("a leak: blocks are in use", hang_up=0.3)


def test_a_late_reply_that_is_not_acknowledged_is_caught(monkeypatch):
    class IgnoresLateReplies(Session):
        def deliver(self, reply):
            super().deliver(reply if reply.id in self.callers else replace(reply, outputs=[]))

    monkeypatch.setattr(World, "session_kind", IgnoresLateReplies)
    assert_caught("a leak: the ledger is not empty", frontend_timeout=0.3)
