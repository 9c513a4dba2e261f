"""Keeps a sequence with the releases that it began with.

A sequence's state stays on its worker, even after a reload has replaced that worker's generation.
If a request continues the sequence through an ensemble, or through a model that makes calls, every
other model on its way must be of that earlier release too.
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
    """Sends the requests of a sequence on a replaced generation by the routes of that time.

    It is an `Interceptor`, and is installed only while some replaced generation may have sequences.
    """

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
        self._with_old_sequences: set[str] = set()  # The models that have such a generation.

    def model_changed(self, model: ModelLifecycle) -> None:
        was_active = bool(self._with_old_sequences)
        replaced = (one for one in model.generations() if one.last_table and not one.closed)
        if any(one.has_spec and one.spec.sequences for one in replaced):
            self._with_old_sequences.add(model.name)
        else:
            self._with_old_sequences.discard(model.name)
        if self._with_old_sequences and not was_active:
            self._interceptors.add(self)
        elif was_active and not self._with_old_sequences:
            self._interceptors.remove(self)

    def intercept(self, job: Job, generation: Generation) -> bool:
        """Take the job if its sequence is open on a replaced generation of a model that it uses."""
        name = generation.source.name
        # If the named model itself has the sequence, its own sequence router finds the generation.
        with_sequence = [
            one
            for one in generations_with_sequence(job, name, self._models, self._ties)
            if one.source.name != name
        ]
        tables = [one.last_table for one in with_sequence if one.last_table]
        if not tables:
            return False
        table = min(tables, key=lambda one: one.number)
        if (route := self._tables.route(name, table)) is None:
            return False
        try:
            target = route.versions.get(generation.version) or route.choose(
                generation.version if job.infer.names_version else None, 0
            )
            check_redirected(
                target.generation.checker, target.decoupled, job.infer, generation.spec
            )
        except ShoalError as error:
            self._ledger.discard(job.infer.inputs)
            sender = ReplySender(generation.statistics, self._timers, self._ledger)
            failure = Failure.of(error)
            sender.fail(job, failure, FailureCause.OTHER)
            self._step_order.abort_sequence_of(job, name, generation.version, failure)
        else:
            job.infer.generation, job.table = target.generation.id, table
            target.submit(job)
        return True


def generations_with_sequence(
    job: Job, name: str, models: Mapping[str, ModelLifecycle], ties: ModelTies
) -> Iterator[Generation]:
    """Yield the generations that have the job's sequence open, of this model or any it uses."""
    sequence_id = id_of(job.infer)
    if not sequence_id or starts(job.infer):
        return
    for one in (name, *sorted(ties.reach(name))):
        pools = pools_among(models[one].generations()) if one in models else ()
        yield from (pool for pool in pools if pool.has_open_sequence(sequence_id))
