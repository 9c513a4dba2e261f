"""What may take a client's request before its model does. Mostly there is nothing."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from shoal.scheduler.core.job import Entrance, Job

if TYPE_CHECKING:
    from shoal.scheduler.core.generation import Generation


class Diversion(Protocol):
    def divert(self, job: Job, generation: "Generation") -> bool:
        """Return True after taking the job, and with it the duty to hold its inputs."""


class Diversions:
    def __init__(
        self, entrances: Mapping[int, Entrance], generations: "Mapping[int, Generation]"
    ) -> None:
        self.active: list[Diversion] = []  # In the order that they are asked.
        self._entrances = entrances
        self._generations = generations

    def submit(self, job: Job) -> None:
        """The job's generation must have an entrance."""
        generation = self._generations[job.infer.generation]
        if not any(diversion.divert(job, generation) for diversion in self.active):
            self._entrances[generation.id].submit(job)
