"""A generation that runs in workers: its instances, and the queue that they share."""

from collections.abc import Callable

from msgspec.structs import replace

from shoal.config.model import InstanceSpec, ModelSource, ModelSpec
from shoal.ipc.reports.models import Statistics
from shoal.scheduler.core.dispatcher import Dispatcher
from shoal.scheduler.core.gates.entrance import Gates
from shoal.scheduler.core.gates.gate import Site
from shoal.scheduler.core.generation import Generation, Successor
from shoal.scheduler.core.instance import Instance, Phase
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.queues.dispatcher import QueueDispatcher
from shoal.scheduler.core.routing.route import Target
from shoal.scheduler.core.sequences.detour import with_detour
from shoal.scheduler.core.sequences.sequencer import Sequencer
from shoal.scheduler.core.services import Services
from shoal.scheduler.core.sleep import Sleep


class Pool(Generation):
    def __init__(
        self,
        source: ModelSource,
        version: int,
        statistics: Statistics,
        services: Services,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(source, version, statistics, services, on_change)
        self._dispatcher: Dispatcher | None = None  # Made when the first instance has loaded.
        self._gates: Gates | None = None
        self._sleep = Sleep(self, services)
        self._cut_off = False

    @property
    def dispatcher(self) -> Dispatcher:
        assert self._dispatcher is not None, "no instance has loaded"
        return self._dispatcher

    @property
    def unavailable_reason(self) -> str:
        """During an outage it is not ready, though its requests wait for the new workers."""
        if self._dispatcher is None:
            return ""
        crew = [one for one in self.instances if not one.retiring]
        outages = [] if any(one.working for one in crew) else [one.outage for one in crew]
        return self._dispatcher.unavailable_reason or next(filter(None, outages), "")

    @property
    def healthy(self) -> bool:
        """A request that costs a worker its CUDA context must not make the server unready."""
        if self._dispatcher is None or not self.unavailable_reason:
            return True
        recovering = (one for one in self.instances if one.outage and not one.retiring)
        return not self._dispatcher.unavailable_reason and any(
            one.request_caused_outage for one in recovering
        )

    @property
    def pending(self) -> int:
        return self._dispatcher.pending if self._dispatcher else 0

    @property
    def asleep(self) -> bool:
        return self._sleep.asleep

    @property
    def expects_requests(self) -> bool:
        if self.last_table is not None and not self.closed and self.dispatcher.has_sequences:
            return True
        return super().expects_requests

    def target(self) -> Target:
        return Target(self, self._services.entrances[self.id].submit, None)

    def bind(self, job: Job) -> None:
        self._services.tables.bind_caller(job, self)

    def expect_calls(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.bind = self.bind

    def staff(self, source: ModelSource) -> list[Instance]:
        source = source.with_files_of(self.source)
        crew: list[Instance] = []
        if self._sleep.asleep and source.options.idle_unload_ns:
            return crew
        specs = source.instances[: self._services.limits.max_instances]
        for kind in dict.fromkeys(map(_kind, specs)):
            wanted = [spec for spec in specs if _kind(spec) == kind]
            kept = self._worth_keeping(wanted)
            taken = {instance.spec for instance in kept}
            unused = [spec for spec in wanted if spec not in taken]
            missing = unused[len(unused) + len(kept) - len(wanted) :]
            started = [Instance(spec, source, self, self._services) for spec in missing]
            self.instances += started
            crew += kept + started
        return crew

    def update(self, source: ModelSource) -> None:
        super().update(source)
        self.dispatcher.update(source.options)
        self._sleep.restart()

    def resume(self) -> None:
        super().resume()
        self._sleep.restart()

    def drain(self, successor: Successor) -> None:
        self.dispatcher.replaced = True
        super().drain(successor)

    def wind_down(self) -> None:
        if isinstance(self._dispatcher, Sequencer):
            self._dispatcher.wind_down()

    def expect_no_more(self) -> None:
        if isinstance(self._dispatcher, Sequencer):
            self._dispatcher.expect_no_more()

    def hurry(self) -> None:
        self.dispatcher.hurry()

    def abort(self, reason: str) -> None:
        self.closed = True
        if self._dispatcher is not None:
            self._dispatcher.unavailable_reason = reason
            self._dispatcher.refuse_all(reason)
        for instance in list(self.instances):
            instance.abort(reason)
        self._on_change()

    def cut_off(self, reason: str) -> None:
        self._cut_off = self._successor is not None
        for instance in list(self.instances):
            if instance.streams.open and instance.serving:
                self._services.outbox.warning(f"{reason}: ending its streams", self.subject)
                instance.abort(reason)
        self.review()

    def dispose(self) -> None:
        super().dispose()
        self._services.agenda.cancel(self._sleep)
        if self._dispatcher is not None:
            self._dispatcher.dispose()
        if self._gates is not None:
            self._gates.close()

    def adopt_spec(self, spec: ModelSpec) -> str:
        if self._spec is None:
            self._spec = spec
            self._open(spec)
        elif not spec.takes_requests_for(self._spec):
            return "its workers declare different tensors; reload the model"
        return ""

    def instance_changed(self) -> None:
        self.instances = [one for one in self.instances if one.phase is not Phase.GONE]
        if not self.prepared and self.instances and all(one.bar for one in self.instances):
            self.objection = self.instances[0].bar
        self.review()
        self._on_change()

    def review(self) -> None:
        dispatcher = self._dispatcher
        if dispatcher is None:
            return
        # Only now and then does it need to hear of every change to the queue.
        dispatcher.on_advance = self.review if self._successor or self._sleep.asleep else None
        working = any(instance.working for instance in self.instances)
        # A slot here may stay taken for as long as its sequence lasts.
        if self._successor and (self.spec.sequences or self.abandoned or not working):
            dispatcher.hand_over(self._heir_of)
        if not self.closed:
            self._judge_health(dispatcher)
        stopped = self.paused or (self._cut_off and all(one.retiring for one in self.instances))
        stranded = self._successor and stopped and not dispatcher.has_sequences
        if (dispatcher.unavailable_reason or stranded or self.closed) and dispatcher.pending:
            dispatcher.refuse_all(dispatcher.unavailable_reason or "it has been replaced")
        if self._sleep.asleep and dispatcher.pending and not self.paused:
            self._services.agenda.wake(self._sleep)
        pinned = self.pins and not self._cut_off
        if self._successor and pinned and self.spec.sequences and not dispatcher.has_sequences:
            self._services.agenda.wake_last(self._services.tables)  # They kept its routes.
        if self._successor and not self.closed and not (pinned or self._busy()):
            self.closed = True
            dispatcher.unavailable_reason = "it has been unloaded"
            self.keep_only(())
            self._on_change()

    def _open(self, spec: ModelSpec) -> None:
        services = self._services
        kind = Sequencer if spec.sequences else QueueDispatcher
        self._dispatcher = dispatcher = kind(self.label, spec, self.statistics, services)
        name, answers = self.source.name, dispatcher.answers
        site = Site(name, self.label, spec, answers, services, self.pin, self.unpin, self.bind)
        self._gates = Gates(dispatcher, site, len(self.source.instances) + 1)
        dispatcher.ordering = self._gates.ordering
        if services.ties.may_call(name):
            self.expect_calls()
        services.entrances[self.id] = with_detour(self._gates.entrance, self, services)

    def _worth_keeping(self, wanted: list[InstanceSpec]) -> list[Instance]:
        """Health counts before names, which change when an `instance_group` is first written."""
        alike = [
            one
            for one in self.instances
            if _kind(one.spec) == _kind(wanted[0]) and one.viable and not one.retiring
        ]
        alike.sort(key=lambda one: (one.crashes.benched, one.spec not in wanted))
        return alike[: len(wanted)]

    def _busy(self) -> bool:
        """If a batch that is out fails, its requests will need a worker again."""
        if self.pending or self.dispatcher.has_sequences:
            return True
        return any(instance.phase is Phase.BUSY for instance in self.instances)

    def _judge_health(self, dispatcher: Dispatcher) -> None:
        crew = [one for one in self.instances if one.has_loaded and not one.retiring]
        unavailable_reason = ""
        if crew and all(instance.bar or instance.crashes.benched for instance in crew):
            failing = f"its workers keep failing, and will be tried again: {crew[0].last_loss}"
            unavailable_reason = crew[0].bar or failing
        if unavailable_reason and not dispatcher.unavailable_reason:
            self._services.outbox.error(
                f"{self.label} is unavailable: {unavailable_reason}", self.subject
            )
        dispatcher.unavailable_reason = unavailable_reason

    def _heir_of(self, job: Job) -> Dispatcher | None:
        has_begun = job.nested or job.suspect  # So it keeps the releases that it began with.
        if has_begun and not self.hands_over_nested:
            return None
        heir = self._successor(self, job) if self._successor else None
        if isinstance(heir, Pool) and heir.spec.takes_requests_for(self.spec):
            job.table = self._services.tables.current
            return heir.dispatcher
        return None


def _kind(spec: InstanceSpec) -> object:
    """A running instance can stand in for any other of its kind."""
    return replace(spec, name="")
