"""Keeps a sequence with the releases that it began with.

A sequence's state stays on its worker, even one that has been replaced. A request that continues it
through an ensemble or a caller must then meet the other models of that time too.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from shoal.errors import ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.reports.models import FailureCause
from shoal.scheduler.core.answers import Answers
from shoal.scheduler.core.generation import Generation
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.pool import Pool
from shoal.scheduler.core.sequences.register import check_for
from shoal.scheduler.core.sequences.sequence import id_of, starts
from shoal.scheduler.core.sequences.sequencer import Sequencer
from shoal.scheduler.core.services import Services

if TYPE_CHECKING:
    from shoal.scheduler.core.lifecycle import Model


class SequenceRoutes:
    """A diversion, for as long as a replaced generation may have sequences."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._models: set[str] = set()

    def model_changed(self, model: "Model") -> None:
        was_active = bool(self._models)
        replaced = (one for one in model.generations() if one.last_table and not one.closed)
        if any(one.prepared and one.spec.sequences for one in replaced):
            self._models.add(model.name)
        else:
            self._models.discard(model.name)
        if was_active != bool(self._models):
            active = self._services.diversions.active
            (active.remove if was_active else active.append)(self)

    def divert(self, job: Job, generation: Generation) -> bool:
        name, services = generation.source.name, self._services
        holders = [one for one in holders_of(job, name, services) if one.source.name != name]
        tables = [one.last_table for one in holders if one.last_table]
        if not tables:
            return False
        table = min(tables, key=lambda one: one.number)
        if (route := services.tables.route(name, table)) is None:
            return False
        try:
            target = route.versions.get(generation.version) or route.choose(
                generation.version if job.infer.pinned else None, 0
            )
            check_for(target.generation.signature, target.decoupled, job.infer, generation.spec)
        except ShoalError as error:
            services.ledger.discard(job.infer.inputs)
            answers = Answers(generation.statistics, services)
            answers.fail(job, failure := Failure.of(error), FailureCause.OTHER)
            services.step_order.cut_for(job, name, generation.version, failure)
        else:
            job.infer.generation, job.table = target.generation.id, table
            target.submit(job)
        return True


def holders_of(job: Job, name: str, services: Services) -> Iterator[Generation]:
    """Where the sequence that `job` continues is open: in this model, or those it leads to."""
    if not (sequence_id := id_of(job.infer)) or starts(job.infer):
        return
    for one in (name, *sorted(services.ties.reach(name))):
        if one not in services.registers:
            continue
        for generation in services.directory.models[one].generations():
            if not (isinstance(generation, Pool) and generation.prepared):
                continue
            if not isinstance(generation.dispatcher, Sequencer):
                continue
            sequence = generation.dispatcher.sequences.get(sequence_id)
            if sequence and sequence.open:
                yield generation
