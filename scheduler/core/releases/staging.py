"""Orders wait here for snapshots of their files, and for a fresh list of the GPUs if they use any.

The orders of tied models leave together, and one model's orders leave in the order that they came.
Apart from that, no order waits for another model's files.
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
from shoal.scheduler.core.models.orders import (
    ChangeOrder,
    ScannedModel,
    desired_sources,
    release_of,
)
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.releases.snapshots import Snapshots
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.timers import Timers

CarryOut = Callable[[list[ChangeOrder]], None]  # Takes orders that are ready, and carries them out.


class _StagedGroup(Struct, eq=False):
    """Orders that leave staging together."""

    orders: list[ChangeOrder]
    carry_out: CarryOut
    awaited_answers: int = 0  # How many answers the store and the GPU monitor still owe.
    releases_chosen: bool = False  # Whether `_choose_releases` has run for it.


class OrderStaging:
    """Turns each order's `desired_source` into one that workers can run.

    A scan gives a draft, whose paths lead into the repository. Staging first has the store take a
    snapshot of it. That gives the release's id, and only then can staging tell whether a rollback
    hold applies. If one does, it has the store open the earlier release.
    """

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
        self._groups: list[_StagedGroup] = []  # Oldest first.

    def longest_backlog(self) -> int:
        """Return the most orders that any one model has waiting."""
        return max((len(model.staged_orders) for model in self._models.values()), default=0)

    def add(
        self, orders: list[ChangeOrder], carry_out: CarryOut, as_one_group: bool = False
    ) -> None:
        """Stage the orders, and pass each group of tied ones to `carry_out` when it is ready.

        With `as_one_group`, they all leave together whether they are tied or not.
        """
        groups = [
            _StagedGroup(part, carry_out)
            for part in ([orders] if as_one_group else self._divide(orders))
        ]
        self._groups += groups
        for group in groups:
            for order in group.orders:
                self._models[order.name].stage(order)
                source = order.desired_source
                if isinstance(source, ModelSource) and source.draft:
                    group.awaited_answers += 1
                    self._snapshots.take(
                        source, order.override, partial(self._snapshot_taken, group, order)
                    )
        self._await_device_listing([one for one in groups if any(map(_needs_gpus, one.orders))])
        self._timers.wake(self)

    def fail_snapshots(self, reason: str) -> None:
        self._snapshots.fail_all(reason)

    def advance(self, now_ns: int) -> None:
        ready: dict[CarryOut, list[ChangeOrder]] = {}
        claimed: set[str] = set()  # The models that an older group has an order for.
        waiting = []
        for group in self._groups:
            names = [order.name for order in group.orders]
            is_first = claimed.isdisjoint(names)
            claimed.update(names)
            if is_first and not (group.awaited_answers or group.releases_chosen):
                self._choose_releases(group)
            if is_first and not group.awaited_answers:  # Choosing may have asked for more.
                ready.setdefault(group.carry_out, []).extend(group.orders)
            else:
                waiting.append(group)
        self._groups = waiting
        for carry_out, orders in ready.items():
            for order in orders:
                self._models[order.name].unstage(order)
            carry_out(orders)
            self._timers.wake(self)  # Later orders for these models may now be first.

    def _divide(self, orders: list[ChangeOrder]) -> list[list[ChangeOrder]]:
        """Group the orders that may change tied models. Every other order is a group by itself."""
        by_name = {order.name: order for order in orders}
        sources = desired_sources(orders)
        together = self._history.rollback_groups(by_name)
        if any(request.slices for source in sources for request in source.placement_requests):
            # Which model gets which MIG slice must not depend on whose files were read first.
            together.append([one.name for one in orders if _needs_gpus(one)])
        changing = [one.name for one in orders if self._may_change(one)]
        names = dict.fromkeys([*changing, *(name for some in together for name in some)])
        groups = self._ties.groups(names, sources, together)
        groups += [[name] for name in by_name if name not in names]
        return [[by_name[name] for name in group] for group in groups]

    def _may_change(self, order: ChangeOrder) -> bool:
        model = self._models[order.name]
        return order.repository_source != model.repository_source or model.differs_from_desired

    def _await_device_listing(self, groups: list[_StagedGroup]) -> None:
        def listed() -> None:
            for group in groups:
                self._count_answer(group)

        for group in groups:
            group.awaited_answers += 1
        if groups:
            self._devices.after_fresh_listing(listed)

    def _snapshot_taken(self, group: _StagedGroup, order: ChangeOrder, found: ScannedModel) -> None:
        order.desired_source = found
        if isinstance(found, ModelSource):  # If the snapshot failed, polls compare with the draft.
            order.repository_source = found
        self._count_answer(group)

    def _release_opened(self, group: _StagedGroup, order: ChangeOrder, found: ScannedModel) -> None:
        order.desired_source = found
        self._count_answer(group)

    def _count_answer(self, group: _StagedGroup) -> None:
        group.awaited_answers -= 1
        self._timers.wake(self)

    def _choose_releases(self, group: _StagedGroup) -> None:
        """Decide for each order between the repository's release and that of a rollback."""
        group.releases_chosen = True
        for order in group.orders:
            if order.repository_release is None:
                order.repository_release = release_of(order.desired_source)
        self._leave_rollouts_alone(group)
        holds = {order: self._latest_rollback_hold(order.name) for order in group.orders}
        # The holds of one rollback share a switch number. If new files end one, they end all.
        ended = {
            hold.switch for order, hold in holds.items() if hold and self._ends_hold(hold, order)
        }
        for order, hold in holds.items():
            if order.rollback is not None:
                self._serve_instead(group, order, order.rollback.release)
            elif order.action is HistoryAction.UNLOAD:
                order.rollback_hold = hold
            elif order.action is HistoryAction.LOAD and hold and hold.switch not in ended:
                order.rollback_hold = hold
                self._serve_instead(group, order, hold.release)

    def _leave_rollouts_alone(self, group: _StagedGroup) -> None:
        """Answer and drop the orders that only ask for what a rollout is already trying.

        If the reload has found a further change, to those models or to tied ones, the orders stay.
        They then end the rollout, and all the models are loaded in the ordinary way.
        """
        loads = [order for order in group.orders if order.action is HistoryAction.LOAD]
        for switch in dict.fromkeys(self._models[order.name].switch for order in loads):
            if switch is None or not switch.is_rollout:
                continue
            in_rollout = [order for order in loads if self._models[order.name].switch is switch]
            changed_again = any(
                order.repository_release != switch.order_of(order.name).repository_release
                for order in in_rollout
            )
            others = (order for order in loads if order not in in_rollout)
            if changed_again or any(map(self._brings_new_files, others)):
                continue
            for order in in_rollout:
                model = self._models[order.name]
                group.orders.remove(order)
                model.unstage(order)
                reason = f"model {order.name!r} is in a rollout, which goes on"
                order.report(model.outcome(Change.UNCHANGED, reason))

    def _ends_hold(self, hold: RollbackHold, order: ChangeOrder) -> bool:
        """Whether the order brings files other than the ones that the rollback rejected."""
        model = self._models[order.name]
        if order.action is not HistoryAction.LOAD:
            return False
        if model.switch is not None and model.switch.is_rollout:
            return True  # The hold is the rollout's own, and this load is about to end the rollout.
        is_start_up = model.repository_source is None and not model.serving
        if is_start_up and order.repository_release == hold.failed:
            return False  # These files have failed before, and nothing serves to fall back on.
        return order.repository_release not in hold.instead_of

    def _brings_new_files(self, order: ChangeOrder) -> bool:
        model = self._models[order.name]
        has_changed = order.repository_source != model.repository_source
        return has_changed and order.repository_release != model.release

    def _latest_rollback_hold(self, name: str) -> RollbackHold | None:
        """Return the hold of a rollback that is still loading, or else the one in force."""
        switch = self._models[name].switch
        loading = switch.order_of(name).rollback_hold if switch else None
        return loading or self._history.rollback_hold_of(name)

    def _serve_instead(self, group: _StagedGroup, order: ChangeOrder, release: str) -> None:
        """Make the order serve this release, and have the store open it if it is not at hand."""
        model = self._models[order.name]
        if release == NO_RELEASE:
            order.desired_source = None
        elif release == model.release:
            order.desired_source = model.unplaced_source
        elif release != release_of(order.desired_source):
            group.awaited_answers += 1
            self._snapshots.open(order.name, release, partial(self._release_opened, group, order))


def _needs_gpus(order: ChangeOrder) -> bool:
    return isinstance(order.desired_source, ModelSource) and needs_inventory(order.desired_source)
