"""Moves a model's requests to a new release step by step, and goes back if that is worse.

The new releases are loaded as for a reload, and their switch then waits. Frontends know nothing of
them: the scheduler takes a share of the requests that were meant for the old, and sends each the
whole way through the new. Both kinds are measured, from their arrival to their answer.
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
from shoal.scheduler.core.models.sequence_routes import holders_of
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
_OLD, _NEW = 0, 1


class _Observer(Struct):
    """Stands in for a request's client, and counts the request in some samples."""

    client: JobClient
    samples: list[ReleaseSample]
    waiting: dict[Job, None]  # The job is in this until its first response.
    timers: Timers
    failed: bool = False

    def deliver(self, job: Job, reply: Reply) -> None:
        if job in self.waiting:
            del self.waiting[job]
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
        self.table: RouteTable | None = None  # While the new releases get requests.
        self.members = set(switch.members)
        self.entries = trial.entry_models(self.members, models, ties)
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
            ReleaseChange(one.model.name, one.model.release, release_of(one.order.source))
            for one in switch.members.values()
        ]
        self._reason = ""
        self._step = self._step_began_ns = self._shadowed_before = 0
        self._routes_seen = 0
        self._sides: defaultdict[str, TrafficCounter] = defaultdict(TrafficCounter)
        self._versions: defaultdict[str, TrafficCounter] = defaultdict(TrafficCounter)
        self._old, self._new, self._new_in_step = ReleaseSample(), ReleaseSample(), ReleaseSample()
        self._baseline = ReleaseSample()  # The old release while it had most of the load.
        self._waiting: tuple[dict[Job, None], dict[Job, None]] = {}, {}  # By side.
        self._shadow = Shadow(limits, ledger) if plan.shadow else None
        self._unrepeatable: set[str] = set()
        self._earlier_holds = {one: history.hold_on(one) for one in self.members}
        # Should the scheduler die now, the next must not give the new release everything.
        for change in [] if plan.shadow else self._releases:
            if change.old:
                number = switch.order_of(change.model).number
                history.set_hold(change.model, RollbackHold(change.old, (change.new,), number))
        interceptors.add(self)

    @property
    def running(self) -> bool:
        return self.state in (RolloutState.LOADING, RolloutState.RUNNING)

    @property
    def percent(self) -> int:
        return self.plan.steps[self._step - 1] if self._step else 0

    @property
    def share(self) -> float:
        """Of the clients' answers, how many come from the new release."""
        return 0 if self.plan.shadow else self.percent / 100

    def report(self) -> RolloutReport:
        return RolloutReport(
            self._name,
            self.state,
            self._reason,
            self._releases,
            self.plan.steps,
            self._step,
            self.percent,
            self._old.report(),
            self._new.report(),
            self._shadow.report() if self._shadow else None,
        )

    def loaded(self) -> None:
        """Every new release has loaded."""
        if self.state is not RolloutState.LOADING:
            return
        self.state = RolloutState.RUNNING
        try:
            trial.check_signature(self._models[self._name], self.entries)
            if self._shadow and (
                reason := trial.why_not_repeatable(self._name, self._models, self._ties)
            ):
                raise ShoalError(reason)
            self._route()
        except ShoalError as error:
            self.go_back(error.message)
            # It cannot be tried, which says nothing against it, so a reload may still load it.
            for name, hold in self._earlier_holds.items():
                self._history.set_hold(name, hold)
        else:
            self._begin_step()
            self._timers.wake(self)

    def go_back(self, reason: str) -> None:
        self._reason = reason
        if not self.plan.shadow:
            for member in self._switch.members.values():
                order = member.order
                self._history.append(order, order.number, HistoryAction.ABANDONED_ROLLOUT, reason)
        self._switch.end_trial(self._end(RolloutState.ROLLED_BACK))
        text = f"the rollout of model {self._name!r} has gone back to the old release: {reason}"
        self._outbox.error(text, Subject(self._name))

    def intercept(self, job: Job, generation: Generation) -> bool:
        name = generation.source.name
        if name not in self.entries or generation.last_table or name in self._unrepeatable:
            return False
        holders = list(holders_of(job, name, self._models, self._ties))
        if any(one.last_table for one in holders):  # Its sequence is older than either side.
            return False
        if self.table is None:
            self._observe(job, _OLD)
            return False
        if (target := self._counterpart(job, generation, self.table)) is None:
            return False
        weights = {_OLD: 100 - self.percent, _NEW: self.percent}
        side = self._sides[name].take(job.infer.details, lambda turn: pick(weights, turn))
        for holder in holders:  # Even a sequence that began before the rollout stays on its side.
            route = self._switch.route(holder.source.name)
            if holder in self._candidates():
                side = _NEW
            elif route is None or all(
                one.generation is not holder for one in route.versions.values()
            ):
                side = _OLD
        if side == _NEW and self._shadow is None:
            job.infer.generation, job.table = target.generation.id, self.table
            self._observe(job, _NEW)
            target.submit(job)
            return True
        if side == _NEW and self._shadow is not None and self._shadow.has_room:
            self._submit_with_copy(
                job, self._shadow.copy(job, target.generation.id, self.table), target
            )
            return True
        self._observe(job, _OLD)
        return False

    def advance(self, now_ns: int) -> None:
        if self.state is not RolloutState.RUNNING:
            return
        try:
            if self._routes_seen != self._tables.publications + self._ties.changes:
                self._route()
            self._judge(now_ns)
        except ShoalError as error:
            self.go_back(error.message)
        else:
            self._timers.wake_at(self, now_ns + CHECK_INTERVAL_NS)

    def _route(self) -> None:
        """Make the routes to the new releases, or make them anew after another model's change."""
        self._routes_seen = self._tables.publications + self._ties.changes
        self.entries = trial.entry_models(self.members, self._models, self._ties)
        if self._shadow is not None:
            unsafe = (
                name
                for name in self.entries
                if trial.why_not_repeatable(name, self._models, self._ties)
            )
            self._unrepeatable = set(unsafe)
        if self.table is not None:
            self._tables.close_trial(self.table)
        self.table = self._tables.open_trial()
        trial.fill_trial(self.table, self._switch, self.entries, self._tables)

    def _counterpart(
        self, job: Job, generation: Generation, table: RouteTable
    ) -> RouteTarget | None:
        """Where the request would go after the switch, if that is different and can take it."""
        name = generation.source.name
        if (route := self._tables.differing_routes(table).get(name)) is None:
            return None
        if job.infer.pinned or name not in self.members:
            target = route.versions.get(generation.version)
        else:
            target = route.choose(None, self._versions[name].take(job.infer.details))
        if target is None or target.decoupled != generation.spec.decoupled:
            return None
        if target.generation is generation:
            leads_on = not self.members.isdisjoint(self._ties.reach(name))
            return target if leads_on or not job.infer.pinned else None
        return target if target.generation.spec.takes_requests_for(generation.spec) else None

    def _submit_with_copy(self, job: Job, copy: Job, target: RouteTarget) -> None:
        ledger = self._ledger
        self._observe(job, _OLD)
        self._observe(copy, _NEW)
        ledger.hold(job.infer.inputs)  # The first to be refused would otherwise free them.
        self._generations.sinks[job.infer.generation].submit(job)
        target.submit(copy)
        ledger.release(job.infer.inputs)

    def _observe(self, job: Job, side: int) -> None:
        if side == _NEW:
            samples = [self._new, self._new_in_step]
        else:
            samples = [self._old, self._baseline] if self._step <= 1 else [self._old]
        self._waiting[side][job] = None
        job.client = _Observer(job.client, samples, self._waiting[side], self._timers)

    def _judge(self, now_ns: int) -> None:
        """Raises `ShoalError` with the reason for going back."""
        plan, lasted_ns = self.plan, now_ns - self._step_began_ns
        candidates = self._candidates()
        if troubled := next((one for one in candidates if one.unavailable_reason), None):
            raise ShoalError(
                f"{troubled.label} of the new release is unavailable: {troubled.unavailable_reason}"
            )
        if self._shadow is not None:
            answered, doubtful = self._shadow.finished - self._shadowed_before, False
        else:
            self._require_no_worse(now_ns, candidates)
            answered = self._new_in_step.requests
            doubtful = verdict.may_fail_more(self._new_in_step, self._old)
        if answered >= plan.step_requests and lasted_ns >= plan.step_secs * 1e9 and not doubtful:
            self._end_step()
        elif lasted_ns >= plan.step_limit_secs * 1e9:
            had = f"{answered} requests at {self.percent}% in {plan.step_limit_secs:g} s"
            raise ShoalError(f"the new release had {had}, which is too few to judge it by")

    def _require_no_worse(self, now_ns: int, candidates: list[Generation]) -> None:
        ages_ns = [now_ns - job.arrived_ns for job in self._waiting[_NEW]]
        old_p95_ms = self._old.report().p95_ms or 0
        if ages_ns and max(ages_ns) > max(HANG_NS, 20 * old_p95_ms * MILLISECOND_NS):
            raise ShoalError(
                f"the new release left a request unanswered for {max(ages_ns) / 1e9:.0f} s"
            )
        # With a small share its batches wait to fill, and with a large one its queue is longer.
        delay_ns = sum(one.spec.batching.max_delay_ns for one in candidates if one.spec.batching)
        load_ratio = max(1, self.percent / (100 - self.plan.steps[0] or 100))
        factor = self.plan.max_slowdown * load_ratio
        reason = verdict.fails_more(self._new_in_step, self._old) or verdict.fails_more(
            self._new, self._old
        )
        if not (reason or self._has_cached_step()):
            reason = verdict.is_slower(self._new_in_step, ages_ns, self._baseline, factor, delay_ns)
        if reason:
            raise ShoalError(reason)

    def _has_cached_step(self) -> bool:
        """If so, the times say only that the old release's cache is the warmer."""
        models, ties = self._models, self._ties
        steps = (models[name] for name in ties.used_by(self.entries) & self.entries)
        cached = (one for model in steps for one in model.serving.values() if one.spec.cached)
        return any(one.hashed for one in cached)

    def _candidates(self) -> list[Generation]:
        loads = (member.model.pending for member in self._switch.members.values())
        return [one for load in loads if load for one in load.fresh.values()]

    def _begin_step(self) -> None:
        self._step += 1
        self._step_began_ns, self._new_in_step = self._timers.now_ns, ReleaseSample()
        self._shadowed_before = self._shadow.finished if self._shadow else 0
        gets = f"{'copies of ' if self._shadow else ''}{self.percent}% of the requests"
        text = f"the rollout of model {self._name!r} gives the new release {gets}"
        self._outbox.info(text, Subject(self._name))

    def _end_step(self) -> None:
        if self._step < len(self.plan.steps):
            self._begin_step()
            return
        table = self._end(RolloutState.COMPLETED)
        if self._shadow is None:
            self._switch.commit()
        else:
            self._switch.end_trial(table)
        self._outbox.info(f"the rollout of model {self._name!r} is complete", Subject(self._name))

    def _end(self, state: RolloutState) -> RouteTable | None:
        self.state = state
        self._interceptors.remove(self)
        table, self.table = self.table, None
        if table is not None:
            self._tables.close_trial(table)
        if self._shadow is not None:
            self._shadow.cancel()
        return table
