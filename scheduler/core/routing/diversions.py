"""What may take a client's request before its model does. Mostly there is nothing."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from shoal.ipc.messages.inference import SequenceRequestLost
from shoal.scheduler.core.job import Entrance, Job
from shoal.scheduler.core.sequences.step_order import StepOrder

if TYPE_CHECKING:
    from shoal.scheduler.core.generation import Generation


class Diversion(Protocol):
    def divert(self, job: Job, generation: "Generation") -> bool:
        """Return True after taking the job, and with it the duty to hold its inputs."""


class Holder(Protocol):
    def cut_later(self, lost: SequenceRequestLost) -> bool:
        """Return True if it holds earlier requests of that sequence, and will cut it after them."""


class Diversions:
    def __init__(
        self, entrances: Mapping[int, Entrance], generations: "Mapping[int, Generation]"
    ) -> None:
        self.active: list[Diversion] = []  # In the order that they are asked.
        self.holders: list[Holder] = []  # Those of them that keep requests waiting.
        self._entrances = entrances
        self._generations = generations

    def submit(self, job: Job) -> None:
        """The job's generation must have an entrance."""
        generation = self._generations[job.infer.generation]
        if not any(diversion.divert(job, generation) for diversion in self.active):
            self._entrances[generation.id].submit(job)

    def cut(self, lost: SequenceRequestLost, order: StepOrder) -> None:
        if not any(holder.cut_later(lost) for holder in self.holders):
            order.cut(lost.model, lost.version, lost.sequence_id, lost.reason)
