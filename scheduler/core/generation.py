"""One version of a model as it was loaded once: its instances, and the queue that they share."""

from collections.abc import Callable, Sequence

from shoal.config.model import ModelSource, ModelSpec
from shoal.config.spec import refresh_spec
from shoal.ipc.messages import VersionEntry, Warn
from shoal.ipc.reports import Statistics
from shoal.scheduler.core.dispatcher import Dispatcher
from shoal.scheduler.core.instance import Instance, Phase
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.services import Services

Successor = Callable[["Generation", Job], "Generation | None"]


class Generation:
    def __init__(
        self,
        source: ModelSource,
        version: int,
        statistics: Statistics,
        services: Services,
        on_change: Callable[[], None],
    ) -> None:
        self.id = next(services.generation_ids)
        self.label = f"model {source.name!r} version {version}"
        self.source = source
        self.version = version
        self.statistics = statistics
        self.instances: list[Instance] = []
        self.paused = False
        self.closed = False
        self._services = services
        self._on_change = on_change
        self._warned: set[str] = set()
        self._spec: ModelSpec | None = None
        self._dispatcher: Dispatcher | None = None
        self._successor: Successor | None = None  # Set once no frontend sends it requests.

    @property
    def dispatcher(self) -> Dispatcher:
        assert self._dispatcher is not None, "no instance has loaded"
        return self._dispatcher

    @property
    def trouble(self) -> str:
        return self._dispatcher.trouble if self._dispatcher else ""

    @property
    def pending(self) -> int:
        return self._dispatcher.backlog.count if self._dispatcher else 0

    @property
    def gone(self) -> bool:
        return self.closed and not self.instances

    def entry(self) -> VersionEntry:
        assert self._spec is not None
        return VersionEntry(self.version, self.id, self._spec, self.trouble)

    def staff(self, source: ModelSource) -> list[Instance]:
        """Return the instances that `source` asks for, starting only those that are missing."""
        wanted = source.instances
        spare = {one.spec: one for one in self.instances if not one.retiring and one.viable}
        crew = [spare.pop(spec) for spec in wanted if spec in spare]
        matched = {instance.spec for instance in crew}
        for spec in wanted:
            if spec in matched:
                continue
            # Writing an `instance_group` for the first time changes the names, and nothing else.
            if alike := next((other for other in spare if other.kind == spec.kind), None):
                crew.append(spare.pop(alike))
            else:
                crew.append(Instance(spec, source, self, self._services))
                self.instances.append(crew[-1])
        return crew

    def keep_only(self, crew: Sequence[Instance]) -> None:
        for instance in list(self.instances):
            if instance not in crew:
                instance.retire()

    def update(self, source: ModelSource) -> None:
        """Take on the settings that need no new workers."""
        assert self._spec is not None
        self.source = source
        self._spec = refresh_spec(self._spec, source)
        self.dispatcher.retry = source.options.retry

    def pause(self) -> None:
        """Stop the workers to make room for others. Requests wait."""
        self.paused = True
        self.keep_only(())

    def resume(self) -> None:
        self.paused = False
        for instance in self.staff(self.source):
            instance.has_loaded = True  # So that it is tried again if it fails.

    def drain(self, successor: Successor) -> None:
        """Serve what is queued, or pass it on if no worker is left to, and then stop."""
        self._successor = successor
        if self._dispatcher is not None:
            self._dispatcher.on_empty = self._review
            self._dispatcher.hurry()
        self._review()

    def abort(self, reason: str) -> None:
        self.closed = True
        if self._dispatcher is not None:
            self._dispatcher.trouble = reason
            self._dispatcher.refuse_all(reason)
        for instance in list(self.instances):
            instance.abort(reason)
        self._on_change()

    def dispose(self) -> None:
        if self._dispatcher is not None:
            del self._services.queues[self.id]
            self._services.agenda.cancel(self._dispatcher)

    def adopt_spec(self, spec: ModelSpec) -> str:
        if self._spec is None:
            self._spec = spec
            self._dispatcher = Dispatcher(self.label, spec, self.statistics, self._services)
            self._services.queues[self.id] = self._dispatcher
        elif not _same_tensors(spec, self._spec):
            return "the model's files now declare other tensors; reload the model"
        return ""

    def instance_changed(self) -> None:
        self.instances = [one for one in self.instances if one.phase is not Phase.GONE]
        self._review()
        self._on_change()

    def warn_once(self, warning: Warn) -> None:
        if warning.topic not in self._warned:
            self._warned.add(warning.topic)
            self._services.outbox.warning(f"{self.label}: {warning.text}")

    def _review(self) -> None:
        dispatcher = self._dispatcher
        if dispatcher is not None:
            if self._successor and not any(instance.working for instance in self.instances):
                self._hand_over(self._successor)
            if not self.closed:
                self._judge_health(dispatcher)
            if dispatcher.trouble or (self._successor and self.paused) or self.closed:
                self._refuse_backlog(dispatcher)
        if self._successor and not self.closed and not self.pending and not self._busy():
            self.closed = True
            if dispatcher is not None:
                dispatcher.trouble = "it has been unloaded"
            self.keep_only(())
            self._on_change()

    def _busy(self) -> bool:
        """Whether a batch is out. If it fails, its requests will need a worker again."""
        return any(instance.phase is Phase.BUSY for instance in self.instances)

    def _judge_health(self, dispatcher: Dispatcher) -> None:
        crew = [one for one in self.instances if one.has_loaded and not one.retiring]
        trouble = ""
        if crew and all(instance.crashes.benched for instance in crew):
            trouble = f"its workers keep failing, and will be tried again: {crew[0].last_loss}"
        if trouble and not dispatcher.trouble:
            self._services.outbox.error(f"{self.label} is unavailable: {trouble}")
        dispatcher.trouble = trouble

    def _refuse_backlog(self, dispatcher: Dispatcher) -> None:
        if dispatcher.backlog.count:
            dispatcher.refuse_all(dispatcher.trouble or "it has been replaced")

    def _hand_over(self, successor: Successor) -> None:
        assert self._spec is not None
        backlog = self.dispatcher.backlog
        for job in backlog.jobs():
            heir = successor(self, job)
            if heir is not None and heir._spec and _same_tensors(heir._spec, self._spec):
                backlog.remove(job)
                heir.dispatcher.admit(job)


def _same_tensors(one: ModelSpec, other: ModelSpec) -> bool:
    """Whether a request that was checked against one is valid for the other."""
    return (one.max_batch_size, one.inputs, one.outputs, one.decoupled) == (
        other.max_batch_size,
        other.inputs,
        other.outputs,
        other.decoupled,
    )
