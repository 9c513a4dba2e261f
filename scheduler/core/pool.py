"""A generation that runs in workers: its instances, and the queue that they share."""

from shoal.config.model import InstanceSpec, ModelSource, ModelSpec
from shoal.scheduler.core.dispatcher import Dispatcher
from shoal.scheduler.core.generation import Generation, Successor
from shoal.scheduler.core.instance import Instance, Phase


class Pool(Generation):
    _dispatcher: Dispatcher | None = None  # Made when the first instance has loaded.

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

    def staff(self, source: ModelSource) -> list[Instance]:
        crew = []
        for kind in dict.fromkeys(spec.kind for spec in source.instances):
            wanted = [spec for spec in source.instances if spec.kind == kind]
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
        self.dispatcher.retry = source.options.retry

    def drain(self, successor: Successor) -> None:
        self.dispatcher.on_advance = self.review
        super().drain(successor)

    def hurry(self) -> None:
        self.dispatcher.hurry()

    def abort(self, reason: str) -> None:
        self.closed = True
        if self._dispatcher is not None:
            self._dispatcher.trouble = reason
            self._dispatcher.refuse_all(reason)
        for instance in list(self.instances):
            instance.abort(reason)
        self._on_change()

    def dispose(self) -> None:
        super().dispose()
        if self._dispatcher is not None:
            self._services.agenda.cancel(self._dispatcher)

    def adopt_spec(self, spec: ModelSpec) -> str:
        if self._spec is None:
            self._spec = spec
            self._dispatcher = Dispatcher(self.label, spec, self.statistics, self._services)
            self._services.entrances[self.id] = self._dispatcher
        elif not _same_tensors(spec, self._spec):
            return "the model's files now declare other tensors; reload the model"
        return ""

    def instance_changed(self) -> None:
        self.instances = [one for one in self.instances if one.phase is not Phase.GONE]
        self.review()
        self._on_change()

    def review(self) -> None:
        dispatcher = self._dispatcher
        if dispatcher is not None:
            if self._successor and not any(instance.working for instance in self.instances):
                self._hand_over(self._successor)
            if not self.closed:
                self._judge_health(dispatcher)
            if dispatcher.trouble or (self._successor and self.paused) or self.closed:
                self._refuse_backlog(dispatcher)
        if self._successor and not self.closed and not (self.pending or self.pins or self._busy()):
            self.closed = True
            if dispatcher is not None:
                dispatcher.trouble = "it has been unloaded"
            self.keep_only(())
            self._on_change()

    def _worth_keeping(self, wanted: list[InstanceSpec]) -> list[Instance]:
        """Health counts before names, which change when an `instance_group` is first written."""
        alike = [
            one
            for one in self.instances
            if one.spec.kind == wanted[0].kind and one.viable and not one.retiring
        ]
        alike.sort(key=lambda one: (one.crashes.benched, one.spec not in wanted))
        return alike[: len(wanted)]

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
        backlog = self.dispatcher.backlog
        for job in backlog.jobs():
            heir = successor(self, job)
            if isinstance(heir, Pool) and _same_tensors(heir.spec, self.spec):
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
