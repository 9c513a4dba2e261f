"""The entrance of a generation without sequences that replaces one with them."""

from typing import TYPE_CHECKING

from shoal.errors import ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.reports.models import FailureCause
from shoal.scheduler.core.answers import Answers
from shoal.scheduler.core.job import Entrance, Job
from shoal.scheduler.core.sequences.sequence import id_of, starts
from shoal.scheduler.core.services import Services

if TYPE_CHECKING:
    from shoal.scheduler.core.generation import Generation


class Detour:
    """A request that continues a sequence goes back to it. Any other passes."""

    def __init__(self, inner: Entrance, generation: "Generation", services: Services) -> None:
        self._inner = inner
        self._generation = generation
        self._register = services.registers[generation.source.name]
        self._answers = Answers(generation.statistics, services)
        self._ledger = services.ledger
        self._step_order = services.step_order

    def submit(self, job: Job, alone: bool = False) -> None:
        infer, generation, owner = job.infer, self._generation, None
        try:
            if starts(infer):
                self._register.start(infer, generation.version)
            elif id_of(infer):
                owner = self._register.find(infer, generation.version, generation.spec)
        except ShoalError as error:
            self._ledger.discard(infer.inputs)
            self._answers.fail(job, failure := Failure.of(error), FailureCause.OTHER)
            self._step_order.cut_for(job, generation.source.name, generation.version, failure)
        else:
            (owner or self._inner).submit(job, alone)

    def count_refusal(self) -> None:
        self._inner.count_refusal()


def with_detour(inner: Entrance, generation: "Generation", services: Services) -> Entrance:
    register, spec = services.registers.get(generation.source.name), generation.spec
    if register is None or not register.keeps_state or (spec.sequences and not spec.iterative):
        return inner
    return Detour(inner, generation, services)
