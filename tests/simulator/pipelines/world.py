"""A simulated server whose models work together."""

from msgspec.structs import replace

from shoal.ipc.messages import Infer
from shoal.scheduler.core.events import Received
from tests.scheduler.models import SECOND
from tests.simulator import scheduler, world
from tests.simulator.pipelines.frontend import Session
from tests.simulator.pipelines.repository import Repository
from tests.simulator.pipelines.requests import Requests
from tests.simulator.pipelines.worker import Worker


class Scheduler(scheduler.Scheduler):
    """Notes which versions each request finds when it arrives."""

    def emit(self, event):
        for message in event.frame.messages if isinstance(event, Received) else ():
            if isinstance(message, Infer):
                self._world.requests.behind(message).fingerprints = {
                    generation.source.fingerprints[version]
                    for model in self.core.services.directory.models.values()
                    for version, generation in model.serving.items()
                }
        super().emit(event)


class PipelineWorld(world.World):
    repository_kind = Repository
    requests_kind = Requests
    scheduler_kind = Scheduler
    session_kind = Session
    worker_kind = Worker

    def __init__(self, seed, climate):
        super().__init__(seed, climate)
        self.cycles = self.weather.cycles

    def served(self):
        models = self.scheduler.core.services.directory.models
        return {name for name, model in models.items() if model.serving}

    def _choose_limits(self):
        limits = super()._choose_limits()
        # Room for twice the workers, and for all the steps of one request.
        return replace(
            limits,
            shm_budget_bytes=3 * limits.shm_budget_bytes,
            queue_requests=2 * limits.queue_requests,
            stall_ns=5 * SECOND,
        )
