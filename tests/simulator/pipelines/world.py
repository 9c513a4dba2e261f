"""A simulated server whose models work together: in ensembles, by calls and in streams."""

from msgspec.structs import replace

from shoal.ipc.messages.inference import Infer
from shoal.scheduler.core.events import Received
from tests.simulator import scheduler, world
from tests.simulator.pipelines.frontend import Session
from tests.simulator.pipelines.repository import Repository
from tests.simulator.pipelines.requests import Requests
from tests.simulator.pipelines.worker import Worker
from tests.support.core.sources import SECOND


class Scheduler(scheduler.Scheduler):
    """Notes which versions each request finds when it arrives."""

    def __init__(self, world):
        super().__init__(world)
        # By the id of a generation: the fingerprints of all that served when it last did.
        self._served_with = {}

    def emit(self, event):
        for message in event.frame.messages if isinstance(event, Received) else ():
            if isinstance(message, Infer):
                request = self._world.requests.request_for(message)
                request.fingerprints = self._served_with.get(message.generation, set())
        super().emit(event)

    def turn(self):
        super().turn()
        models = self.core.parts.models.values()
        serving = [generation for model in models for generation in model.serving.values()]
        fingerprints = {one.source.fingerprints[one.version] for one in serving}
        self._served_with |= dict.fromkeys((one.id for one in serving), fingerprints)


class PipelineWorld(world.World):
    repository_kind = Repository
    requests_kind = Requests
    scheduler_kind = Scheduler
    session_kind = Session
    worker_kind = Worker

    def __init__(self, seed, choose_faults):
        super().__init__(seed, choose_faults)
        self.cycles = self.faults.cycles

    def served(self):
        models = self.scheduler.core.parts.models
        return {name for name, model in models.items() if model.serving}

    def _choose_limits(self):
        limits = super()._choose_limits()
        # Room for twice the workers, and for all the steps of one request.
        return replace(
            limits,
            shm_budget_bytes=3 * limits.shm_budget_bytes,
            queue_requests=2 * limits.queue_requests,
            unread_limit_ns=5 * SECOND,
        )
