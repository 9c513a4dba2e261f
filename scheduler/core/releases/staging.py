"""Orders wait here until all that they need is at hand: snapshots, and a survey of the GPUs.

Tied models leave together, and one model's orders leave in the order that they came. Apart from
that, nothing waits for another model's files.
"""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Struct

from shoal.config.model import ModelSource
from shoal.config.placement.assign import needs_inventory
from shoal.ipc.reports.history import NO_RELEASE, HistoryAction, RollbackHold
from shoal.ipc.reports.models import Change
from shoal.scheduler.core.gpus.devices import DeviceHealth
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.models.orders import ChangeOrder, Found, release_of
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.releases.snapshots import Snapshots
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.timers import Timers

CarryOut = Callable[[list[ChangeOrder]], None]  # Takes orders that are ready, and carries them out.


class _Group(Struct, eq=False):
    orders: list[ChangeOrder]
    then: CarryOut
    awaited: int = 0  # Answers from the store or the GPU monitor.
    chosen: bool = False  # Whether each order's release has been chosen.


class OrderStaging:
    def __init__(
        self,
        history: ReleaseHistory,
        snapshots: Snapshots,
        timers: Timers,
        models: Mapping[str, ModelLifecycle],
        ties: ModelTies,
        devices: DeviceHealth,
    ) -> None:
        self._snapshots = snapshots
        self._timers = timers
        self._ties = ties
        self._devices = devices
        self._models = models
        self._history = history
        self._groups: list[_Group] = []

    def __len__(self) -> int:
        """The most orders that any one model has waiting."""
        return max((len(model.staged) for model in self._models.values()), default=0)

    def add(self, orders: list[ChangeOrder], then: CarryOut, whole: bool = False) -> None:
        """With `whole`, they all leave together."""
        groups = [_Group(part, then) for part in ([orders] if whole else self._divide(orders))]
        self._groups += groups
        for group in groups:
            for order in group.orders:
                self._models[order.name].stage(order)
                if isinstance(draft := order.source, ModelSource) and draft.draft:
                    group.awaited += 1
                    self._snapshots.take(draft, order.override, partial(self._taken, group, order))
        self._await_survey([one for one in groups if any(map(_needs_gpus, one.orders))])
        self._timers.wake(self)

    def fail_snapshots(self, reason: str) -> None:
        self._snapshots.fail_all(reason)

    def advance(self, now_ns: int) -> None:
        ready: dict[CarryOut, list[ChangeOrder]] = {}
        taken: set[str] = set()
        waiting = []
        for group in self._groups:
            names = [order.name for order in group.orders]
            has_turn = taken.isdisjoint(names)
            taken.update(names)
            if has_turn and not (group.awaited or group.chosen):
                self._choose_releases(group)
            if has_turn and not group.awaited:
                ready.setdefault(group.then, []).extend(group.orders)
            else:
                waiting.append(group)
        self._groups = waiting
        for then, orders in ready.items():
            for order in orders:
                self._models[order.name].unstage(order)
            then(orders)
            self._timers.wake(self)  # Others may have been waiting for their turn.

    def _divide(self, orders: list[ChangeOrder]) -> list[list[ChangeOrder]]:
        by_name = {order.name: order for order in orders}
        sources = [one.source for one in orders if isinstance(one.source, ModelSource)]
        together = self._history.held_together(by_name)
        if any(request.slices for source in sources for request in source.placement_requests):
            # Who gets which MIG slice must not depend on whose files were read first.
            together.append([one.name for one in orders if _needs_gpus(one)])
        changing = [one.name for one in orders if self._may_change(one)]
        names = dict.fromkeys([*changing, *(name for some in together for name in some)])
        groups = self._ties.groups(names, sources, together)
        groups += [[name] for name in by_name if name not in names]
        return [[by_name[name] for name in group] for group in groups]

    def _may_change(self, order: ChangeOrder) -> bool:
        model = self._models[order.name]
        return order.scanned != model.last_tried or model.behind

    def _await_survey(self, groups: list[_Group]) -> None:
        def surveyed() -> None:
            for group in groups:
                self._answered(group)

        for group in groups:
            group.awaited += 1
        if groups:
            self._devices.after_fresh_listing(surveyed)

    def _taken(self, group: _Group, order: ChangeOrder, found: Found) -> None:
        order.source = found
        if isinstance(found, ModelSource):  # Otherwise the draft stays, for polling to compare.
            order.scanned = found
        self._answered(group)

    def _opened(self, group: _Group, order: ChangeOrder, found: Found) -> None:
        order.source = found
        self._answered(group)

    def _answered(self, group: _Group) -> None:
        group.awaited -= 1
        self._timers.wake(self)

    def _choose_releases(self, group: _Group) -> None:
        group.chosen = True
        for order in group.orders:
            if order.in_repository is None:
                order.in_repository = release_of(order.source)
        self._leave_rollouts_alone(group)
        holds = {order: self._hold_on(order.name) for order in group.orders}
        ended = {hold.switch for order, hold in holds.items() if hold and self._ends(hold, order)}
        for order, hold in holds.items():
            if order.rewind is not None:
                self._substitute(group, order, order.rewind.release)
            elif order.action is HistoryAction.UNLOAD:
                order.hold = hold
            elif order.action is HistoryAction.LOAD and hold and hold.switch not in ended:
                order.hold = hold
                self._substitute(group, order, hold.release)

    def _leave_rollouts_alone(self, group: _Group) -> None:
        """A reload that finds only what a rollout is already trying must not disturb it.

        One that finds a further change to these or to tied models ends it, and loads them all.
        """
        loads = [order for order in group.orders if order.action is HistoryAction.LOAD]
        for switch in dict.fromkeys(self._models[order.name].switch for order in loads):
            if switch is None or not switch.is_rollout:
                continue
            orders = [order for order in loads if self._models[order.name].switch is switch]
            same = all(
                one.in_repository == switch.order_of(one.name).in_repository for one in orders
            )
            if same and not any(self._is_news(one) for one in loads if one not in orders):
                for order in orders:
                    group.orders.remove(order)
                    self._models[order.name].unstage(order)
                    reason = f"model {order.name!r} is in a rollout, which goes on"
                    order.report(self._models[order.name].outcome(Change.UNCHANGED, reason))

    def _ends(self, hold: RollbackHold, order: ChangeOrder) -> bool:
        model = self._models[order.name]
        if order.action is not HistoryAction.LOAD:
            return False
        if model.switch is not None and model.switch.is_rollout:
            return True  # The rollout is about to give way to this load.
        if order.in_repository == hold.failed and model.last_tried is None and not model.serving:
            return False  # At a start, with nothing to fall back on.
        return order.in_repository not in hold.instead_of

    def _is_news(self, order: ChangeOrder) -> bool:
        model = self._models[order.name]
        return order.scanned != model.last_tried and order.in_repository != model.release

    def _hold_on(self, name: str) -> RollbackHold | None:
        """A rollback that is still loading counts too."""
        switch = self._models[name].switch
        return (switch and switch.order_of(name).hold) or self._history.hold_on(name)

    def _substitute(self, group: _Group, order: ChangeOrder, release: str) -> None:
        model = self._models[order.name]
        if release == NO_RELEASE:
            order.source = None
        elif release == model.release:
            order.source = model.unplaced
        elif release != release_of(order.source):
            group.awaited += 1
            self._snapshots.open(order.name, release, partial(self._opened, group, order))


def _needs_gpus(order: ChangeOrder) -> bool:
    return isinstance(order.source, ModelSource) and needs_inventory(order.source)
