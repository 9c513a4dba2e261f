"""Keeps a sequence with the releases that it began with.

A sequence's state stays on its worker, even one that has been replaced. A request that continues it
through an ensemble or a caller must then meet the other models of that time too.
"""

from collections.abc import Iterator, Mapping

from shoal.errors import ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.reports.models import FailureCause
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.pools.pool import pools_among
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.reply_sender import ReplySender
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.routing.interceptors import Interceptors
from shoal.scheduler.core.routing.tables import RouteTables
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.sequences.flags import id_of, starts
from shoal.scheduler.core.sequences.router import check_redirected
from shoal.scheduler.core.sequences.step_order import StepOrder
from shoal.scheduler.core.timers import Timers


class SequenceRoutes:
    """A diversion, for as long as a replaced generation may have sequences."""

    def __init__(
        self,
        timers: Timers,
        ledger: Ledger,
        models: Mapping[str, ModelLifecycle],
        ties: ModelTies,
        tables: RouteTables,
        interceptors: Interceptors,
        step_order: StepOrder,
    ) -> None:
        self._timers = timers
        self._ledger = ledger
        self._models = models
        self._ties = ties
        self._tables = tables
        self._interceptors = interceptors
        self._step_order = step_order
        self._with_old_sequences: set[str] = set()

    def model_changed(self, model: ModelLifecycle) -> None:
        was_active = bool(self._with_old_sequences)
        replaced = (one for one in model.generations() if one.last_table and not one.closed)
        if any(one.has_spec and one.spec.sequences for one in replaced):
            self._with_old_sequences.add(model.name)
        else:
            self._with_old_sequences.discard(model.name)
        if was_active != bool(self._with_old_sequences):
            (self._interceptors.remove if was_active else self._interceptors.add)(self)

    def intercept(self, job: Job, generation: Generation) -> bool:
        name = generation.source.name
        holders = [
            one
            for one in holders_of(job, name, self._models, self._ties)
            if one.source.name != name
        ]
        tables = [one.last_table for one in holders if one.last_table]
        if not tables:
            return False
        table = min(tables, key=lambda one: one.number)
        if (route := self._tables.route(name, table)) is None:
            return False
        try:
            target = route.versions.get(generation.version) or route.choose(
                generation.version if job.infer.pinned else None, 0
            )
            check_redirected(
                target.generation.checker, target.decoupled, job.infer, generation.spec
            )
        except ShoalError as error:
            self._ledger.discard(job.infer.inputs)
            sender = ReplySender(generation.statistics, self._timers, self._ledger)
            sender.fail(job, failure := Failure.of(error), FailureCause.OTHER)
            self._step_order.abort_sequence_of(job, name, generation.version, failure)
        else:
            job.infer.generation, job.table = target.generation.id, table
            target.submit(job)
        return True


def holders_of(
    job: Job, name: str, models: Mapping[str, ModelLifecycle], ties: ModelTies
) -> Iterator[Generation]:
    """The generations that have the job's sequence open: of this model, or of any it uses."""
    if not (sequence_id := id_of(job.infer)) or starts(job.infer):
        return
    for one in (name, *sorted(ties.reach(name))):
        pools = pools_among(models[one].generations()) if one in models else ()
        yield from (pool for pool in pools if pool.has_open_sequence(sequence_id))
