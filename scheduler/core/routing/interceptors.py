"""Lets other parts take a client's request before its generation gets it.

There are interceptors only during a rollout, a `stop_first` reload, or while a replaced generation
has open sequences. At other times `FrontendClient` skips this step.
"""

from typing import Protocol

from shoal.ipc.messages.inference import SequenceRequestLost
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.routing.generation_table import GenerationTable


class Interceptor(Protocol):
    """`releases.rollout.Rollout` and `models.sequence_routes.SequenceRoutes` implement this."""

    def intercept(self, job: Job, generation: Generation) -> bool:
        """Return True after taking the job, and with it the duty to hold its inputs."""


class HoldingInterceptor(Interceptor, Protocol):
    """An interceptor that keeps requests waiting. `releases.reload_queue.ReloadQueue` is one."""

    def abort_later(self, lost: SequenceRequestLost) -> bool:
        """Return True if it holds earlier requests of the sequence that has lost one.

        It must then abort the sequence itself, after it has passed those requests on.
        """


class Interceptors:
    """The interceptors that are in force."""

    def __init__(self, generations: GenerationTable) -> None:
        self.active: list[Interceptor] = []  # In the order that they are asked.
        self._holders: list[HoldingInterceptor] = []  # Those that keep requests waiting.
        self._generations = generations

    def add(self, interceptor: Interceptor) -> None:
        self.active.append(interceptor)

    def remove(self, interceptor: Interceptor) -> None:
        self.active.remove(interceptor)

    def add_holder(self, holder: HoldingInterceptor) -> None:
        """Add an interceptor that keeps requests waiting. It is asked before all others."""
        self.active.insert(0, holder)
        self._holders.append(holder)

    def remove_holder(self, holder: HoldingInterceptor) -> None:
        self.active.remove(holder)
        self._holders.remove(holder)

    def submit(self, job: Job) -> None:
        """Offer a client's job to each interceptor, and then to its generation."""
        generation = self._generations.by_id[job.infer.generation]
        if not any(interceptor.intercept(job, generation) for interceptor in self.active):
            self._generations.sinks[generation.id].submit(job)

    def defer_abort(self, lost: SequenceRequestLost) -> bool:
        """Return whether a holder will abort this sequence, after the requests that it holds."""
        return any(holder.abort_later(lost) for holder in self._holders)
