"""What may take a client's request before its model does. Mostly there is nothing."""

from typing import Protocol

from shoal.ipc.messages.inference import SequenceRequestLost
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.routing.generation_table import GenerationTable


class Interceptor(Protocol):
    def intercept(self, job: Job, generation: Generation) -> bool:
        """Return True after taking the job, and with it the duty to hold its inputs."""


class HoldingInterceptor(Interceptor, Protocol):
    def cut_later(self, lost: SequenceRequestLost) -> bool:
        """Return True if it holds earlier requests of that sequence, and will cut it after them."""


class Interceptors:
    def __init__(self, generations: GenerationTable) -> None:
        self.active: list[Interceptor] = []  # In the order that they are asked.
        self._holders: list[HoldingInterceptor] = []  # Those of them that keep requests waiting.
        self._generations = generations

    def add(self, interceptor: Interceptor) -> None:
        self.active.append(interceptor)

    def remove(self, interceptor: Interceptor) -> None:
        self.active.remove(interceptor)

    def add_holder(self, holder: HoldingInterceptor) -> None:
        """It is asked before all others."""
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

    def defer_cut(self, lost: SequenceRequestLost) -> bool:
        """Return whether one of them will end that sequence, after the requests that it holds."""
        return any(holder.cut_later(lost) for holder in self._holders)
