"""Moves a model's requests to a new release step by step, and goes back if that one is worse.

The new releases are loaded as for a reload, but their switch waits instead of committing. Frontends
know nothing of them, and address every request to the old releases. The rollout intercepts a share
of those requests, and sends each the whole way through the new releases. It measures the requests
of both *sides*, old and new, from their arrival to their answer.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Final

from msgspec import Struct

from shoal.config.traffic import pick
from shoal.errors import ShoalError
from shoal.ipc.messages.inference import Reply
from shoal.ipc.reports.history import HistoryAction, RollbackHold
from shoal.ipc.reports.rollouts import ReleaseChange, RolloutPlan, RolloutReport, RolloutState
from shoal.log.records import Subject
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.models.orders import release_of
from shoal.scheduler.core.models.sequence_routes import generations_with_sequence
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.releases import trial, verdict
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.releases.shadow import Shadow
from shoal.scheduler.core.releases.switch import Switch
from shoal.scheduler.core.releases.verdict import ReleaseSample
from shoal.scheduler.core.requests.job import Job, JobClient, RouteTable
from shoal.scheduler.core.routing.generation import Generation, RouteTarget
from shoal.scheduler.core.routing.generation_table import GenerationTable
from shoal.scheduler.core.routing.interceptors import Interceptors
from shoal.scheduler.core.routing.tables import RouteTables
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.routing.traffic_counter import TrafficCounter
from shoal.scheduler.core.timers import MILLISECOND_NS, SECOND_NS, Timers

CHECK_INTERVAL_NS: Final = 100 * MILLISECOND_NS
# A request to the new release that waits this long, and twenty times the old one's p95, has hung.
HANG_NS: Final = 30 * SECOND_NS
_OLD, _NEW = 0, 1  # The two sides.


class _RequestObserver(Struct):
    """The `JobClient` of a measured request. It counts each reply, and passes it on."""

    client: JobClient  # The request's real client.
    samples: list[ReleaseSample]  # The samples that the request counts in.
    unanswered: dict[Job, None]  # The job is in this until its first response.
    timers: Timers
    failed: bool = False  # Whether any of its responses was an error.

    def deliver(self, job: Job, reply: Reply) -> None:
        if job in self.unanswered:
            del self.unanswered[job]
            # Cache hits and failures are quick, and would flatter a release. A cancelled request
            # has waited at least this long.
            ran = not job.from_cache and (reply.failure is None or job.cancelled)
            for sample in self.samples if ran else ():
                sample.observe(self.timers.now_ns - job.arrived_ns)
        self.failed |= reply.failure is not None
        if reply.final and not job.cancelled:
            for sample in self.samples:
                sample.requests += 1
                sample.errors += self.failed
        self.client.deliver(job, reply)


class Rollout:
    """One rollout, from the start of its loads until it completes or goes back.

    It is an `Interceptor` for that time. `loaded` begins the first step, and `advance` judges the
    new release on a timer. The object is kept afterwards for its `report`.
    """

    def __init__(
        self,
        name: str,
        plan: RolloutPlan,
        switch: Switch,
        history: ReleaseHistory,
        limits: Limits,
        timers: Timers,
        outbox: Outbox,
        ledger: Ledger,
        models: Mapping[str, ModelLifecycle],
        ties: ModelTies,
        generations: GenerationTable,
        tables: RouteTables,
        interceptors: Interceptors,
    ) -> None:
        self.plan = plan
        self.state = RolloutState.LOADING
        # The routes through the new releases. It is set only while they get requests.
        self.table: RouteTable | None = None
        self.members = {model.name for model in switch.models()}  # These get a new release.
        # The members, and the models whose requests may go on to a member.
        self.entry_models = trial.entry_models(self.members, models, ties)
        self._name = name
        self._switch = switch
        self._timers = timers
        self._outbox = outbox
        self._ledger = ledger
        self._models = models
        self._ties = ties
        self._generations = generations
        self._tables = tables
        self._interceptors = interceptors
        self._history = history
        self._releases = [
            ReleaseChange(order.name, models[order.name].release, release_of(order.desired_source))
            for order in switch.orders()
        ]
        self._rollback_reason: str | None = None
        self._step_number = 0  # Counts from 1. It is 0 while the new releases load.
        self._step_began_ns = 0
        self._copies_before_step = 0  # How many shadow copies had finished when the step began.
        self._routes_revision = 0  # What `_current_revision` returned when `table` was built.
        # These number each entry model's requests, to choose a side and then a version by weight.
        self._side_counters: defaultdict[str, TrafficCounter] = defaultdict(TrafficCounter)
        self._version_counters: defaultdict[str, TrafficCounter] = defaultdict(TrafficCounter)
        self._old, self._new = ReleaseSample(), ReleaseSample()  # Over the whole rollout.
        self._new_in_step = ReleaseSample()  # The new side, in the present step only.
        # The old side until the end of the first step, while it still had most of the load. The new
        # side's latency is compared with this.
        self._old_baseline = ReleaseSample()
        # For each side, the requests that have had no response yet.
        self._unanswered: tuple[dict[Job, None], dict[Job, None]] = {}, {}
        self._shadow = Shadow(limits, ledger) if plan.shadow else None
        self._unrepeatable: set[str] = set()  # The entry models whose requests must not be copied.
        self._earlier_holds = {one: history.rollback_hold_of(one) for one in self.members}
        # The repository already has the new releases. Without a rollback hold, a scheduler that
        # restarted now would give them all the requests.
        for change in [] if plan.shadow else self._releases:
            if change.old:
                number = switch.order_of(change.model).switch_number
                history.set_rollback_hold(
                    change.model, RollbackHold(change.old, (change.new,), number)
                )
        interceptors.add(self)

    @property
    def running(self) -> bool:
        return self.state in (RolloutState.LOADING, RolloutState.RUNNING)

    @property
    def percent(self) -> int:
        """The share of requests that the present step sends or copies to the new releases."""
        return self.plan.steps[self._step_number - 1] if self._step_number else 0

    @property
    def share(self) -> float:
        """The share of clients' answers that come from the new releases, from 0 to 1."""
        return 0 if self.plan.shadow else self.percent / 100

    def report(self) -> RolloutReport:
        return RolloutReport(
            self._name,
            self.state,
            self._rollback_reason or "",
            self._releases,
            self.plan.steps,
            self._step_number,
            self.percent,
            self._old.report(),
            self._new.report(),
            self._shadow.report() if self._shadow else None,
        )

    def loaded(self) -> None:
        """Begin the first step. The switch calls this whenever it finds that all has loaded."""
        if self.state is not RolloutState.LOADING:
            return
        self.state = RolloutState.RUNNING
        try:
            trial.check_signature(self._models[self._name], self.entry_models)
            if self._shadow is not None:
                reason = trial.why_not_repeatable(self._name, self._models, self._ties)
                if reason is not None:
                    raise ShoalError(reason)
            self._build_routes()
        except ShoalError as error:
            self.go_back(error.message)
            # A release that could not be tried may still be good, so let a reload load it.
            for name, hold in self._earlier_holds.items():
                self._history.set_rollback_hold(name, hold)
        else:
            self._begin_step()
            self._timers.wake(self)

    def go_back(self, reason: str) -> None:
        """End the rollout, and leave the old releases serving. Its rollback holds stay in force."""
        self._rollback_reason = reason
        if not self.plan.shadow:
            for order in self._switch.orders():
                self._history.append(
                    order, order.switch_number, HistoryAction.ABANDONED_ROLLOUT, reason
                )
        self._switch.end_trial(self._end(RolloutState.ROLLED_BACK))
        text = f"the rollout of model {self._name!r} has gone back to the old release: {reason}"
        self._outbox.error(text, Subject(self._name))

    def intercept(self, job: Job, generation: Generation) -> bool:
        """Choose a side for a client's request. Return True if the job has been submitted here."""
        name = generation.source.name
        # A generation with a `last_table` has been replaced, and belongs to neither side.
        if name not in self.entry_models or generation.last_table or name in self._unrepeatable:
            return False
        with_sequence = list(generations_with_sequence(job, name, self._models, self._ties))
        if any(one.last_table for one in with_sequence):
            return False  # Its sequence is on a release that is older than either side.
        if self.table is None:
            self._observe(job, _OLD)
            return False
        if (target := self._new_target(job, generation, self.table)) is None:
            return False
        if self._choose_side(job, name, with_sequence) == _NEW:
            if self._shadow is None:
                job.infer.generation, job.table = target.generation.id, self.table
                self._observe(job, _NEW)
                target.submit(job)
                return True
            if self._shadow.has_room:
                copy = self._shadow.copy(job, target.generation.id, self.table)
                self._submit_with_copy(job, copy, target)
                return True
        self._observe(job, _OLD)
        return False

    def advance(self, now_ns: int) -> None:
        if self.state is not RolloutState.RUNNING:
            return
        try:
            if self._routes_revision != self._current_revision():
                self._build_routes()
            self._judge(now_ns)
        except ShoalError as error:
            self.go_back(error.message)
        else:
            self._timers.wake_at(self, now_ns + CHECK_INTERVAL_NS)

    def _choose_side(self, job: Job, name: str, with_sequence: list[Generation]) -> int:
        """Divide requests by the step's share, but keep an open sequence where it began."""
        weights = {_OLD: 100 - self.percent, _NEW: self.percent}
        counter = self._side_counters[name]
        side = counter.take(job.infer.details, lambda number: pick(weights, number))
        for generation in with_sequence:
            route = self._switch.route(generation.source.name)
            after_switch = [one.generation for one in route.versions.values()] if route else []
            if generation in self._switch.new_generations():
                side = _NEW
            elif generation not in after_switch:
                side = _OLD
        return side

    def _current_revision(self) -> int:
        """Return a number that grows whenever any model's route or ties change."""
        return self._tables.publications + self._ties.changes

    def _build_routes(self) -> None:
        """Make the routes to the new releases, or make them anew after another model's change."""
        self._routes_revision = self._current_revision()
        self.entry_models = trial.entry_models(self.members, self._models, self._ties)
        if self._shadow is not None:
            unsafe = (
                name
                for name in self.entry_models
                if trial.why_not_repeatable(name, self._models, self._ties)
            )
            self._unrepeatable = set(unsafe)
        if self.table is not None:
            self._tables.close_trial(self.table)
        self.table = self._tables.open_trial()
        trial.fill_trial_table(self.table, self._switch, self.entry_models, self._tables)

    def _new_target(
        self, job: Job, generation: Generation, table: RouteTable
    ) -> RouteTarget | None:
        """Return where the request would go after the switch.

        It is None if the request would meet nothing new there, or is not valid there.
        """
        name = generation.source.name
        if (route := self._tables.differing_routes(table).get(name)) is None:
            return None
        if job.infer.names_version or name not in self.members:
            target = route.versions.get(generation.version)
        else:
            target = route.choose(None, self._version_counters[name].take(job.infer.details))
        if target is None or target.decoupled != generation.spec.decoupled:
            return None
        if target.generation is generation:
            reaches_member = not self.members.isdisjoint(self._ties.reach(name))
            return target if reaches_member or not job.infer.names_version else None
        return target if target.generation.spec.takes_requests_for(generation.spec) else None

    def _submit_with_copy(self, job: Job, copy: Job, target: RouteTarget) -> None:
        ledger = self._ledger
        self._observe(job, _OLD)
        self._observe(copy, _NEW)
        # Hold the inputs, or a refusal of the original would free them before the copy has them.
        ledger.hold(job.infer.inputs)
        self._generations.sinks[job.infer.generation].submit(job)
        target.submit(copy)
        ledger.release(job.infer.inputs)

    def _observe(self, job: Job, side: int) -> None:
        if side == _NEW:
            samples = [self._new, self._new_in_step]
        else:
            samples = [self._old, self._old_baseline] if self._step_number <= 1 else [self._old]
        self._unanswered[side][job] = None
        job.client = _RequestObserver(job.client, samples, self._unanswered[side], self._timers)

    def _judge(self, now_ns: int) -> None:
        """End the step if it has passed. Raises `ShoalError` with the reason to go back."""
        plan, lasted_ns = self.plan, now_ns - self._step_began_ns
        candidates = self._switch.new_generations()
        for generation in candidates:
            if reason := generation.unavailable_reason:
                raise ShoalError(f"{generation.label} of the new release is unavailable: {reason}")
        if self._shadow is not None:
            answered, needs_more = self._shadow.finished - self._copies_before_step, False
        else:
            self._require_no_worse(now_ns, candidates)
            answered = self._new_in_step.requests
            needs_more = verdict.may_fail_more(self._new_in_step, self._old)
        is_long_enough = answered >= plan.step_requests and lasted_ns >= plan.step_secs * 1e9
        if is_long_enough and not needs_more:
            self._end_step()
        elif lasted_ns >= plan.step_limit_secs * 1e9:
            had = f"{answered} requests at {self.percent}% in {plan.step_limit_secs:g} s"
            raise ShoalError(f"the new release had {had}, which is too few to judge it by")

    def _require_no_worse(self, now_ns: int, candidates: list[Generation]) -> None:
        """Raise `ShoalError` if the new side hangs, fails more than the old, or is slower."""
        ages_ns = [now_ns - job.arrived_ns for job in self._unanswered[_NEW]]
        old_p95_ms = self._old.report().p95_ms or 0
        if ages_ns and max(ages_ns) > max(HANG_NS, 20 * old_p95_ms * MILLISECOND_NS):
            raise ShoalError(
                f"the new release left a request unanswered for {max(ages_ns) / 1e9:.0f} s"
            )
        # Two things slow the new side through no fault of its own. With a small share, its batches
        # wait longer to fill. With a large one, it has more load than the old side's baseline had.
        delay_ns = sum(one.spec.batching.max_delay_ns for one in candidates if one.spec.batching)
        load_ratio = max(1, self.percent / (100 - self.plan.steps[0] or 100))
        factor = self.plan.max_slowdown * load_ratio
        reason = verdict.fails_more(self._new_in_step, self._old)
        reason = reason or verdict.fails_more(self._new, self._old)
        if not (reason or self._uses_cached_model()):
            reason = verdict.is_slower(
                self._new_in_step, ages_ns, self._old_baseline, factor, delay_ns
            )
        if reason:
            raise ShoalError(reason)

    def _uses_cached_model(self) -> bool:
        """Whether a model that another one uses has a cache, which is warmer on the old side."""
        models, ties = self._models, self._ties
        steps = (models[name] for name in ties.used_by(self.entry_models) & self.entry_models)
        cached = (one for model in steps for one in model.serving.values() if one.spec.cached)
        return any(one.hashed for one in cached)

    def _begin_step(self) -> None:
        self._step_number += 1
        self._step_began_ns, self._new_in_step = self._timers.now_ns, ReleaseSample()
        self._copies_before_step = self._shadow.finished if self._shadow else 0
        gets = f"{'copies of ' if self._shadow else ''}{self.percent}% of the requests"
        text = f"the rollout of model {self._name!r} gives the new release {gets}"
        self._outbox.info(text, Subject(self._name))

    def _end_step(self) -> None:
        if self._step_number < len(self.plan.steps):
            self._begin_step()
            return
        table = self._end(RolloutState.COMPLETED)
        if self._shadow is None:
            self._switch.commit()
        else:
            self._switch.end_trial(table)
        self._outbox.info(f"the rollout of model {self._name!r} is complete", Subject(self._name))

    def _end(self, state: RolloutState) -> RouteTable | None:
        """Stop intercepting. Return the routes that requests on the new side may still be using."""
        self.state = state
        self._interceptors.remove(self)
        table, self.table = self.table, None
        if table is not None:
            self._tables.close_trial(table)
        if self._shadow is not None:
            self._shadow.cancel()
        return table
