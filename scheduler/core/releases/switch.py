"""Models that change together: all are loaded beside what serves, and then all serve or none."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Protocol

from msgspec import Struct

from shoal.config.model import ModelSource
from shoal.ipc.reports.models import Change
from shoal.ipc.reports.rollouts import RolloutPlan, RolloutReport
from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.models.lifecycle import ModelLifecycle, route_to
from shoal.scheduler.core.models.orders import ChangeOrder, Report
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.releases.reload_queue import CHECK_INTERVAL_NS, ReloadQueue
from shoal.scheduler.core.requests.job import RouteTable
from shoal.scheduler.core.routing.route import Route
from shoal.scheduler.core.routing.tables import RouteTables
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.timers import NEVER, Timers


class Member(Struct):
    model: ModelLifecycle
    order: ChangeOrder  # The latest.
    reports: list[Report]  # Of that one, and of those that it took the place of.
    # From the code of another member, which cannot finish loading until it has an answer.
    reports_when_loaded: list[Report]


class SwitchTrial(Protocol):
    """The `Rollout` that decides whether a switch goes ahead."""

    plan: RolloutPlan
    table: RouteTable | None  # Set while the new releases get requests.

    @property
    def share(self) -> float: ...

    def report(self) -> RolloutReport: ...

    def loaded(self) -> None: ...

    def go_back(self, reason: str) -> None: ...


class Switch:
    def __init__(
        self,
        catalog: CatalogPublisher,
        history: ReleaseHistory,
        create_reload_queue: Callable[[set[str]], ReloadQueue],
        timers: Timers,
        models: Mapping[str, ModelLifecycle],
        ties: ModelTies,
        tables: RouteTables,
    ) -> None:
        self.members: dict[str, Member] = {}
        self.rollout: SwitchTrial | None = None  # If set, it decides whether and when to switch.
        self._timers = timers
        self._models = models
        self._ties = ties
        self._tables = tables
        self._catalog = catalog
        self._history = history
        self._create_reload_queue = create_reload_queue
        self._queues: list[ReloadQueue] = []
        self._quiet_limit_ns = NEVER
        self._stopped = False  # Whether old workers have been told to stop, for `stop_first`.
        self._unmixed = False  # Whether no request that had begun was left when they were.

    @property
    def has_stopped_workers(self) -> bool:
        """Whether requests are waiting for it."""
        return self._stopped

    @property
    def on_trial(self) -> bool:
        return self.rollout is not None and self.rollout.table is not None

    @property
    def is_rollout(self) -> bool:
        return self.rollout is not None

    def defer_to(self, rollout: SwitchTrial) -> None:
        self.rollout = rollout

    def includes(self, name: str) -> bool:
        return name in self.members

    def order_of(self, name: str) -> ChangeOrder:
        return self.members[name].order

    def route(self, name: str) -> Route | None:
        """Where the model's requests will go after the switch. None if it will not serve."""
        if name not in self.members:
            return self._tables.route(name)
        pending = self.members[name].model.pending
        if pending is None or not pending.loaded:
            return None
        return route_to(name, pending.generations, pending.default_shares())

    def must_wait(self, caller: str, callee: str) -> bool:
        """Whether a call from a member's new worker is for a release that is still loading."""
        if callee not in self.members or caller in (callee, *self._ties.reach(callee)):
            return False  # In a circle, each would wait for the other.
        pending = self.members[callee].model.pending
        return pending is not None and not pending.loaded

    def add(self, order: ChangeOrder) -> None:
        """Its source must be placed. An earlier order for the model gives way to it."""
        model = self._models[order.name]
        member = self.members.setdefault(order.name, Member(model, order, [], []))
        if order.rewind is not None or order.source != member.order.source:
            member.order = order
        member.order.override = order.override
        model.join_switch(self)
        if isinstance(order.source, ModelSource):
            model.prepare(order.source)
            asked_within = order.asked_by in self.members and order.asked_by != order.name
            (member.reports_when_loaded if asked_within else member.reports).append(order.report)
        else:
            model.note_attempt(None)
            model.drop_pending()
            self._tell(member, Change.FAILED, _cancelled(model))
            member.reports.append(order.report)
        self._timers.wake(self)

    def absorb(self, other: "Switch") -> None:
        for member in other.members.values():
            member.model.join_switch(self)
        self.members |= other.members
        self._queues += other._queues
        self._stopped |= other._stopped
        self._unmixed = False
        other.members, other._queues = {}, []

    def advance(self, now_ns: int) -> None:
        if not self.members:
            return
        self._start_loads(now_ns)
        loading = False
        for member in list(self.members.values()):
            model, pending = member.model, member.model.pending
            if pending is None:
                continue
            if failure := pending.failure():
                self.fail(model, *failure)
                return
            loading |= not pending.loaded
            if pending.loaded and not pending.settled:
                model.settle()
            while pending.loaded and member.reports_when_loaded:
                member.reports_when_loaded.pop()(model.outcome(Change.LOADED))
        if loading:
            return
        if self.rollout is None:
            self.commit()
        else:
            self.rollout.loaded()

    def commit(self) -> None:
        members = self._disband()
        number = max(member.order.number for member in members)
        changes = [
            one.model.commit(one.order) if one.order.source else one.model.unload()
            for one in members
        ]
        for member, change in zip(members, changes, strict=True):
            if change is Change.LOADED and Change.UPDATED in changes:
                self._tables.hide_from_earlier_requests(member.model.name)
            self._history.record(member.order, number)
            self._tell(member, change, _held(member.order))
        self._open_queues()

    def fail(self, culprit: ModelLifecycle, version: int | None, reason: str) -> None:
        """One member cannot load, so none changes."""
        if self.rollout is not None:
            self.rollout.go_back(culprit.note_failure(version, reason))
            return
        for member in self._drop_loads():
            self._history.note_failed(member.order)
            if member.model is culprit:
                text = culprit.note_failure(version, reason)
            else:
                text = member.model.note_failure(None, held_back_by(culprit.name))
            self._tell(member, Change.FAILED, text)
        self._open_queues()

    def cancel(self, reason: str) -> None:
        if self.rollout is not None:
            self.rollout.go_back(reason)
            return
        for member in self._drop_loads():
            self._tell(member, Change.FAILED, _cancelled(member.model))
        self._open_queues()

    def end_trial(self, table: RouteTable | None) -> None:
        """For a rollout that does not go ahead. What serves is then just what should."""
        for member in self._drop_loads(table):
            member.model.note_attempt(member.model.source)

    def _start_loads(self, now_ns: int) -> None:
        loads = [(one.model, one.model.pending) for one in self.members.values()]
        unstarted = [(model, load) for model, load in loads if load and not load.started]
        stopping = [model for model, load in unstarted if load.stops_first]
        may_stop = bool(stopping) and self._may_stop(stopping, now_ns)
        for model, _ in unstarted:
            if model not in stopping or (may_stop and model.stop_old_workers(self._unmixed)):
                model.start(counted_apart=self.rollout is not None and self.rollout.plan.shadow)

    def _may_stop(self, stopping: list[ModelLifecycle], now_ns: int) -> bool:
        """Whether the requests that need the old workers have ended, or have had their time."""
        names = {model.name for model in stopping if model.serving}
        if not names or (self._stopped and any(names <= queue.stopping for queue in self._queues)):
            return True
        if not any(names <= queue.stopping for queue in self._queues):
            self._queues.append(self._create_reload_queue(names))
            limits_ns = [one.source.options.stream_drain_ns for one in stopping if one.source]
            self._quiet_limit_ns = now_ns + max(limits_ns) if all(limits_ns) else NEVER
            self._stopped = False
        quiet = all(queue.quiet for queue in self._queues)
        if quiet or now_ns >= self._quiet_limit_ns:
            self._stopped, self._unmixed = True, quiet and len(self.members) == 1
        else:
            self._timers.wake_at(self, now_ns + CHECK_INTERVAL_NS)
        return self._stopped

    def _drop_loads(self, trial: RouteTable | None = None) -> list[Member]:
        members = self._disband()
        for member in members:
            member.model.drop_pending(trial)
        return members

    def _disband(self) -> list[Member]:
        members, self.members = list(self.members.values()), {}
        for member in members:
            member.model.leave_switch()
        return members

    def _open_queues(self) -> None:
        for queue in self._queues:
            queue.open()
            self._catalog.when_seen(queue.close)

    def _tell(self, member: Member, change: Change, reason: str) -> None:
        reports = [*member.reports, *member.reports_when_loaded]
        member.reports, member.reports_when_loaded = [], []
        tell(self._catalog, member.model, reports, change, reason)


def switch_of(model: ModelLifecycle) -> Switch | None:
    """The model's switch, with all that the layers below are not shown of it."""
    assert model.switch is None or isinstance(model.switch, Switch)
    return model.switch


def tell(
    catalog: CatalogPublisher,
    model: ModelLifecycle,
    reports: Iterable[Report],
    change: Change,
    reason: str = "",
) -> None:
    """Report once every frontend knows, so that the next request already sees the change."""
    outcome = model.outcome(change, reason)
    for report in reports:
        catalog.when_seen(partial(report, outcome))


def held_back_by(culprit: str) -> str:
    return f"it switches together with model {culprit!r}, which failed to load"


def _cancelled(model: ModelLifecycle) -> str:
    return f"the load of model {model.name!r} was cancelled"


def _held(order: ChangeOrder) -> str:
    if order.hold is None or not order.hold.release or order.source is None:
        return ""
    serves = f"model {order.name!r} is rolled back to release {order.hold.release}"
    return f"{serves}, until its files change"
