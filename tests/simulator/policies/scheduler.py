"""A shell that watches the queues, and notes what each reload has reported."""

from shoal.ipc.messages.batches import RunBatch
from shoal.ipc.messages.commands import ChangeReply
from shoal.ipc.messages.inference import Infer, Reply
from shoal.ipc.reports.models import Change
from shoal.scheduler.core.events import Exited, Received, Send
from tests.simulator import scheduler
from tests.simulator.policies.queue_checker import QueueChecker
from tests.simulator.timeline import require


class Scheduler(scheduler.Scheduler):
    def __init__(self, world):
        super().__init__(world)
        self._queues = QueueChecker(world)

    def ask(self, command, on_answer=lambda answer: None):
        world = self._world
        superseded = {name: one.superseded for name, one in world.repository.folders.items()}

        def answered(answer):
            for outcome in answer.outcomes if isinstance(answer, ChangeReply) else ():
                if outcome.change is not Change.FAILED and not world.stalled:
                    world.outdated |= superseded[outcome.model]
            on_answer(answer)

        super().ask(command, answered)

    def emit(self, event):
        if isinstance(event, Exited):
            self._queues.peer_exited(event.peer)
        for message in event.frame.messages if isinstance(event, Received) else ():
            if isinstance(message, Infer):
                self._queues.arrived(event.peer, message)
        super().emit(event)

    def turn(self):
        super().turn()
        self._queues.turn_ended()
        parts, limits = self.core.parts, self._world.limits
        require(parts.cache.used_bytes <= limits.cache_bytes, "the cache is over its budget")
        require(parts.states.used_bytes <= limits.state_budget_bytes, "state is over its budget")

    def _perform(self, effect):
        for message in effect.frame.messages if isinstance(effect, Send) else ():
            if isinstance(message, RunBatch):
                for infer in message.requests:
                    self._queues.started(infer)
            elif isinstance(message, Reply):
                self._queues.answered(effect.peer, message)
        super()._perform(effect)
