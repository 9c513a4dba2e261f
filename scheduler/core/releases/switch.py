"""Models that change together: all are loaded beside what serves, and then all serve or none."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from shoal.config.model import ModelSource
from shoal.ipc.reports.models import Change
from shoal.scheduler.core.agenda import NEVER
from shoal.scheduler.core.catalog import Catalog
from shoal.scheduler.core.job import RouteTable
from shoal.scheduler.core.lifecycle import Model, route_to
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.releases.orders import Order, Report
from shoal.scheduler.core.releases.waiting_room import CHECK_INTERVAL_NS, WaitingRoom
from shoal.scheduler.core.routing.route import Route
from shoal.scheduler.core.services import Services

if TYPE_CHECKING:
    from shoal.scheduler.core.releases.rollout import Rollout


class Member(Struct):
    model: Model
    order: Order  # The latest.
    reports: list[Report]  # Of that one, and of those that it took the place of.
    # From the code of another member, which cannot finish loading until it has an answer.
    reports_when_loaded: list[Report]


class Switch:
    def __init__(self, services: Services, catalog: Catalog, history: ReleaseHistory) -> None:
        self.members: dict[str, Member] = {}
        self.rollout: Rollout | None = None  # If set, it decides whether and when to switch.
        self._services = services
        self._catalog = catalog
        self._history = history
        self._rooms: list[WaitingRoom] = []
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

    def order_of(self, name: str) -> Order:
        return self.members[name].order

    def route(self, name: str) -> Route | None:
        """Where the model's requests will go after the switch. None if it will not serve."""
        if name not in self.members:
            return self._services.tables.route(name)
        pending = self.members[name].model.pending
        if pending is None or not pending.loaded:
            return None
        return route_to(name, pending.generations, pending.default_shares())

    def must_wait(self, caller: str, callee: str) -> bool:
        """Whether a call from a member's new worker is for a release that is still loading."""
        if callee not in self.members or caller in (callee, *self._services.ties.reach(callee)):
            return False  # In a circle, each would wait for the other.
        pending = self.members[callee].model.pending
        return pending is not None and not pending.loaded

    def add(self, order: Order) -> None:
        """Its source must be placed. An earlier order for the model gives way to it."""
        model = self._services.directory.models[order.name]
        member = self.members.setdefault(order.name, Member(model, order, [], []))
        if order.rewind is not None or order.source != member.order.source:
            member.order = order
        member.order.override = order.override
        model.switch = self
        if isinstance(order.source, ModelSource):
            model.prepare(order.source)
            asked_within = order.asked_by in self.members and order.asked_by != order.name
            (member.reports_when_loaded if asked_within else member.reports).append(order.report)
        else:
            model.attempt = None
            model.drop_pending()
            self._tell(member, Change.FAILED, _cancelled(model))
            member.reports.append(order.report)
        self._services.agenda.wake(self)

    def absorb(self, other: "Switch") -> None:
        for member in other.members.values():
            member.model.switch = self
        self.members |= other.members
        self._rooms += other._rooms
        self._stopped |= other._stopped
        self._unmixed = False
        other.members, other._rooms = {}, []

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
                self._services.tables.hide(member.model.name)
            self._history.record(member.order, number)
            self._tell(member, change, _held(member.order))
        self._open_rooms()

    def fail(self, culprit: Model, version: int | None, reason: str) -> None:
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
        self._open_rooms()

    def cancel(self, reason: str) -> None:
        if self.rollout is not None:
            self.rollout.go_back(reason)
            return
        for member in self._drop_loads():
            self._tell(member, Change.FAILED, _cancelled(member.model))
        self._open_rooms()

    def end_trial(self, table: RouteTable | None) -> None:
        """For a rollout that does not go ahead. What serves is then just what should."""
        for member in self._drop_loads(table):
            member.model.attempt = member.model.source

    def _start_loads(self, now_ns: int) -> None:
        loads = [(one.model, one.model.pending) for one in self.members.values()]
        unstarted = [(model, load) for model, load in loads if load and not load.started]
        stopping = [model for model, load in unstarted if load.stops_first]
        may_stop = bool(stopping) and self._may_stop(stopping, now_ns)
        for model, _ in unstarted:
            if model not in stopping or (may_stop and model.stop_old_workers(self._unmixed)):
                model.start(counted_apart=self.rollout is not None and self.rollout.plan.shadow)

    def _may_stop(self, stopping: list[Model], now_ns: int) -> bool:
        """Whether the requests that need the old workers have ended, or have had their time."""
        names = {model.name for model in stopping if model.serving}
        if not names or (self._stopped and any(names <= room.stopping for room in self._rooms)):
            return True
        if not any(names <= room.stopping for room in self._rooms):
            self._rooms.append(WaitingRoom(names, self._services))
            limits_ns = [one.source.options.stream_drain_ns for one in stopping if one.source]
            self._quiet_limit_ns = now_ns + max(limits_ns) if all(limits_ns) else NEVER
            self._stopped = False
        quiet = all(room.quiet for room in self._rooms)
        if quiet or now_ns >= self._quiet_limit_ns:
            self._stopped, self._unmixed = True, quiet and len(self.members) == 1
        else:
            self._services.agenda.wake_at(self, now_ns + CHECK_INTERVAL_NS)
        return self._stopped

    def _drop_loads(self, trial: RouteTable | None = None) -> list[Member]:
        members = self._disband()
        for member in members:
            member.model.drop_pending(trial)
        return members

    def _disband(self) -> list[Member]:
        members, self.members = list(self.members.values()), {}
        for member in members:
            member.model.switch = None
            member.model.wake()
        return members

    def _open_rooms(self) -> None:
        for room in self._rooms:
            room.open()
            self._catalog.when_seen(room.close)

    def _tell(self, member: Member, change: Change, reason: str) -> None:
        reports = [*member.reports, *member.reports_when_loaded]
        member.reports, member.reports_when_loaded = [], []
        tell(self._catalog, member.model, reports, change, reason)


def tell(
    catalog: Catalog, model: Model, reports: Iterable[Report], change: Change, reason: str = ""
) -> None:
    """Report once every frontend knows, so that the next request already sees the change."""
    outcome = model.outcome(change, reason)
    for report in reports:
        catalog.when_seen(partial(report, outcome))


def held_back_by(culprit: str) -> str:
    return f"it switches together with model {culprit!r}, which failed to load"


def _cancelled(model: Model) -> str:
    return f"the load of model {model.name!r} was cancelled"


def _held(order: Order) -> str:
    if order.hold is None or not order.hold.release or order.source is None:
        return ""
    serves = f"model {order.name!r} is rolled back to release {order.hold.release}"
    return f"{serves}, until its files change"
