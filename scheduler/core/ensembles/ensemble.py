"""An ensemble as a generation: it follows its steps' models as they are loaded and replaced."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from msgspec import Struct

from shoal.config.model import ModelSource, ModelSpec
from shoal.config.pbtxt.diagnostics import explain
from shoal.config.sections import ensemble as checks
from shoal.config.sections.spec import build_spec, refresh_spec
from shoal.errors import Code, ConfigError, ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.reports.models import FailureCause, Refusal, Statistics
from shoal.scheduler.core.answers import Answers, cannot_take
from shoal.scheduler.core.dispatcher import QUEUE_FULL
from shoal.scheduler.core.ensembles.binding import Binding, Choices, same_choices
from shoal.scheduler.core.ensembles.direct_flow import DirectFlow
from shoal.scheduler.core.ensembles.flow import Shared
from shoal.scheduler.core.ensembles.graph_flow import GraphFlow
from shoal.scheduler.core.ensembles.kept_tensors import KeptTensors
from shoal.scheduler.core.ensembles.slots import Slots
from shoal.scheduler.core.gates.entrance import Gates
from shoal.scheduler.core.gates.gate import Site
from shoal.scheduler.core.generation import Generation
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.routing.route import Route, Target
from shoal.scheduler.core.sequences.detour import with_detour
from shoal.scheduler.core.sequences.register import check_for
from shoal.scheduler.core.sequences.sequence import id_of, starts
from shoal.scheduler.core.services import Services

if TYPE_CHECKING:
    from shoal.scheduler.core.releases.switch import Switch

_SPLIT_WIDTH: Final = 4  # Enough pieces at a time to keep a few steps busy.

RouteFinder = Callable[[str], Route | None]


class _Bound(Struct):
    """The way in to an ensemble by one of its bindings."""

    ensemble: "Ensemble"
    binding: Binding

    def submit(self, job: Job, alone: bool = False) -> None:
        self.ensemble.start(job, self.binding)

    def count_refusal(self) -> None:
        self.ensemble.count_refusal()


class Ensemble(Generation):
    def __init__(
        self,
        source: ModelSource,
        version: int,
        statistics: Statistics,
        services: Services,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(source, version, statistics, services, on_change)
        self.label = f"ensemble {source.name!r} version {version}"
        self.binding: Binding | None = None
        self._trouble = ""
        self._bindings = 0  # The present one, and earlier ones that requests still use.
        self._directory = services.directory
        self._tables = services.tables
        for name in (source.name, *source.uses):
            self._directory.watch(name, self)
            services.cache.note_use(source.name, name)
        services.agenda.wake(self)
        try:
            spec = build_spec(source.config, source.labels)
        except ConfigError as error:
            self.objection = explain(error, source.origin)
            return
        limit = spec.max_inflight_requests
        slots = [Slots(limit, services.agenda) for _ in spec.steps] if limit else None
        answers = Answers(statistics, services)
        kept = KeptTensors(self.label, services.queue_space)
        self._shared = Shared(self.label, spec, version, answers, slots, services, {}, kept)

    @property
    def unavailable_reason(self) -> str:
        return self._trouble

    @property
    def pending(self) -> int:
        return 0  # Its requests wait in its steps' queues, and are counted there.

    @property
    def healthy(self) -> bool:
        return True  # A step that has failed counts against the server itself.

    @property
    def hashed(self) -> bool:
        return super().hashed or (self.binding is not None and self.binding.hashes_request)

    def submit(self, job: Job, alone: bool = False) -> None:
        if self.binding is None:
            self._refuse(job)
        else:
            self.binding.gates.entrance.submit(job)

    def start(self, job: Job, binding: Binding) -> None:
        """For a job that has passed the gates."""
        details, order = job.infer.details, self._services.step_order
        ordered = details and details.correlation_id and order.keeps_state(self.source.name)
        if ordered and self._follow_start(job, binding):
            return
        self._tables.bind(job, self)
        self.statistics.last_request_ns = job.arrived_ns
        full = len(self._shared.flows) >= self._services.limits.queue_requests
        if self.closed or (full and not job.admitted):
            self._refuse(job)
            return
        if target_ns := self.source.options.latency_target_ns:
            job.aim_within(target_ns)
        plan = binding.plan(job.infer.outputs)
        if ordered or plan[-1].streamed or self._shared.slots:
            GraphFlow(job, binding, self._shared, self.target_by(binding) if ordered else None)
        else:
            DirectFlow(job, binding, self._shared, plan)

    def target(self) -> Target:
        return self.target_by(self.binding) if self.binding else Target(self, self.submit, None)

    def target_by(self, binding: Binding) -> Target:
        return Target(self, binding.gates.entrance.submit, binding)

    def bind_steps(self, find: RouteFinder) -> Binding:
        """A further binding, which the caller must release. Raises `ConfigError`."""
        return self._new_binding(self._resolve(find))

    def count_refusal(self) -> None:
        self.statistics.count_refusal(Refusal.MEMORY)

    def hurry(self) -> None:
        pass

    def review(self) -> None:
        self._services.agenda.wake(self)

    def abort(self, reason: str) -> None:
        self.closed = True
        self._trouble = reason
        for flow in [] if self.objection else list(self._shared.flows):
            flow.abort(Failure(reason, Code.UNAVAILABLE))
        self._bind(None)
        self._on_change()

    def cut_off(self, reason: str) -> None:
        if self._successor is not None and not self.closed:
            self.abort(reason)

    def dispose(self) -> None:
        super().dispose()
        for name in dict.fromkeys((self.source.name, *self.source.uses)):
            self._directory.unwatch(name, self)

    def advance(self, now_ns: int) -> None:
        if self.closed:
            return
        before = self.binding, self._trouble, self.objection
        if self._successor is not None:
            self._trouble = "it has been unloaded"
            self._bind(None)
            self.closed = not self._bindings
        elif self.last_table is not None:
            pass  # It has been replaced, and must not meet the steps of a later release.
        elif self.prepared:
            self._follow_steps()
        elif not self.objection:
            self._load()
        if self.closed or before != (self.binding, self._trouble, self.objection):
            self._on_change()

    def _load(self) -> None:
        if cycle := self._directory.cycle_through(self.source.name, self.source.uses):
            self.objection = f"ensembles contain each other: {' -> '.join(cycle)}"
        elif not self._awaits(self.source.uses):
            try:
                self._rebind()
                self._services.entrances[self.id] = with_detour(self, self, self._services)
            except ConfigError as error:
                self.objection = explain(error, self.source.origin)

    def _follow_steps(self) -> None:
        try:
            self._rebind()
        except ConfigError as error:
            if self._switch() is not None:
                if not self._awaits(self.source.uses):
                    self.objection = explain(error, self.source.origin)
                return
            # Separate loads may be changing a step and the ensemble to match, one after the other.
            if self.binding is None or not self._awaits((self.source.name, *self.source.uses)):
                if self.binding is not None:
                    text = f"{self.label} is unavailable: {error.message}"
                    self._services.outbox.error(text, self.subject)
                self._bind(None)
                self._trouble = error.message

    def _rebind(self) -> None:
        switch = self._switch()
        choices = self._resolve(switch.route if switch else self._tables.route)
        if self.binding is None or not same_choices(choices, self.binding.choices):
            binding = self._new_binding(choices)
            spec = self._spec_by(binding)
            self._bind(binding)
            if self.prepared and spec.decoupled != self.spec.decoupled:
                self._renumber()
            self._spec = refresh_spec(spec, self.source)
        assert self.binding is not None
        steps = (target.generation for target in self.binding.targets())
        self._trouble = next(
            (f"{one.label}: {one.unavailable_reason}" for one in steps if one.unavailable_reason),
            "",
        )

    def _new_binding(self, choices: Choices) -> Binding:
        spec = self._shared.spec
        for turn in range(max(map(len, choices))):  # Every version, in as few sets as hold all.
            chosen = [list(step)[turn % len(step)].generation.spec for step in choices]
            for index, model in enumerate(chosen):
                checks.check_step(spec, index, model)
            checks.check_links(spec, chosen)
        binding = Binding(spec, choices, self._binding_unused)
        self._bindings += 1
        site = Site(
            self.source.name,
            self.label,
            self._spec_by(binding),
            self._shared.answers,
            self._services,
            binding.acquire,
            binding.release,
            lambda job: self._tables.bind(job, self),
        )
        binding.gates = Gates(_Bound(self, binding), site, _SPLIT_WIDTH)
        return binding

    def _spec_by(self, binding: Binding) -> ModelSpec:
        steps = [max(step, key=step.__getitem__).generation.spec for step in binding.choices]
        spec = checks.with_step_labels(self._shared.spec, steps)
        return checks.as_decoupled(spec) if any(binding.decoupled) else spec

    def _follow_start(self, job: Job, binding: Binding) -> bool:
        """Send a request the way that its sequence's start is going, if a reload came between.

        Once the start has reached a stateful model, `SequenceRoutes` does this.
        """
        infer = job.infer
        start = self._services.step_order.starting(self.source.name, id_of(infer))
        if start is None or start.origin.inner is binding or starts(infer) or job.nested:
            return False
        origin = start.origin.generation
        if origin.version != self.version and (infer.pinned or start.job.infer.pinned):
            return False
        try:
            check_for(origin.signature, start.origin.decoupled, infer, self.spec)
        except ShoalError as error:
            self._turn_away(job, Failure.of(error), FailureCause.OTHER)
        else:
            infer.generation, job.table = origin.id, start.job.table
            start.origin.submit(job)
        return True

    def _refuse(self, job: Job) -> None:
        in_flight = f"{QUEUE_FULL} ({len(self._shared.flows)} requests in flight)"
        refusal = Refusal.UNAVAILABLE if self._trouble or self.closed else Refusal.QUEUE_FULL
        self._turn_away(job, cannot_take(self.label, self._trouble or in_flight), refusal)

    def _turn_away(self, job: Job, failure: Failure, cause: FailureCause | Refusal) -> None:
        self.statistics.last_request_ns = job.arrived_ns
        self._services.ledger.discard(job.infer.inputs)
        self._shared.answers.fail(job, failure, cause)
        self._services.step_order.cut_for(job, self.source.name, self.version, failure)

    def _renumber(self) -> None:
        """Turn away the requests that were checked against its spec until now."""
        entrances = self._services.entrances
        entrance = entrances.pop(self.id)
        self.id = next(self._services.generation_ids)
        self.ids.append(self.id)
        entrances[self.id] = entrance
        self._tables.generations[self.id] = self  # Its old id stays, for the requests in flight.

    def _resolve(self, find: RouteFinder) -> Choices:
        spec = self._shared.spec
        choices = []
        for index, step in enumerate(spec.steps):
            if (route := find(step.model)) is None:
                raise self._absent(index, step.model)
            if step.version is not None and step.version not in route.versions:
                raise checks.missing_version(spec, index, list(route.versions))
            weights = route.weights if step.version is None else {step.version: 1}
            choices.append({route.versions[one]: weight for one, weight in weights.items()})
            for target in choices[-1]:
                if isinstance(inner := target.generation, Ensemble) and target.inner is None:
                    raise ConfigError(
                        f"{inner.label}: {inner.unavailable_reason}", _model_field(index)
                    )
        return choices

    def _absent(self, index: int, name: str) -> ConfigError:
        if name in self._directory.listing or name in self._directory.models:
            return ConfigError(f"it needs model {name!r}, which is not loaded", _model_field(index))
        return checks.unknown_model(self._shared.spec, index, self._directory.listing)

    def _switch(self) -> "Switch | None":
        """The switch that it is waiting for, if it does not serve yet."""
        return self._directory.models[self.source.name].switch_awaited_by(self)

    def _awaits(self, names: tuple[str, ...]) -> bool:
        """Whether one of these models is about to be other than it is."""
        models, switch = self._directory.models, self._switch()
        return any(name in models and models[name].unsettled_for(switch) for name in names)

    def _bind(self, binding: Binding | None) -> None:
        old, self.binding = self.binding, binding
        if old is not None:
            old.release()

    def _binding_unused(self) -> None:
        self._bindings -= 1
        self.review()


def _model_field(index: int) -> tuple[str | int, ...]:
    return "ensemble_scheduling", "step", index, "model_name"
