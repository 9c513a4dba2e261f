"""Divides orders that are ready into switches, so that tied models change together."""

from collections.abc import Callable, Mapping

from shoal.config.model import BrokenModel, ModelSource
from shoal.ipc.reports.history import NO_RELEASE, UNREADABLE, HistoryAction, RollbackHold
from shoal.ipc.reports.models import Change
from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.gpus.devices import DeviceHealth
from shoal.scheduler.core.gpus.placement import place_all
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.models.orders import ChangeOrder, release_of
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.releases.switch import Switch, held_back_by, switch_of, tell
from shoal.scheduler.core.routing.ties import ModelTies


class Switches:
    def __init__(
        self,
        catalog: CatalogPublisher,
        history: ReleaseHistory,
        create_switch: Callable[[], Switch],
        limits: Limits,
        models: Mapping[str, ModelLifecycle],
        ties: ModelTies,
        devices: DeviceHealth,
    ) -> None:
        self._models = models
        self._ties = ties
        self._catalog = catalog
        self._history = history
        self._create_switch = create_switch
        self._gpu_rules = limits.gpus
        self._devices = devices

    def carry_out(self, orders: list[ChangeOrder]) -> None:
        """For reloads, loads and unloads."""
        self.place(orders)
        changing = self._without_retries([one for one in orders if self.is_change(one)])
        together = self._history.held_together({order.name for order in changing})
        for group in self.groups(changing, together):
            models = [self._models[order.name] for order in group]
            # A load that is under way goes on past a broken order, and so counts as serving.
            broken = any(isinstance(order.source, BrokenModel) for order in group)
            if any(model.serving or (broken and model.pending) for model in models):
                self._number(group)
                self._begin(group)
            else:
                self._begin_first_loads(group)
        for order in orders:
            if not order.number:
                self._number([order])
                self._begin([order])

    def roll_back(self, orders: list[ChangeOrder]) -> None:
        self.place(orders)
        self._number(orders)
        for order in orders:
            release = release_of(order.source)
            if order.in_repository is not None and release != order.in_repository:
                model, unwanted = self._models[order.name], {order.in_repository}
                # What it leaves may come again: with a lost mount, or a load's `config`.
                if model.override or order.in_repository in (NO_RELEASE, UNREADABLE):
                    unwanted.add(model.release or order.in_repository)
                order.hold = RollbackHold(
                    release, tuple(sorted(unwanted - {release})), order.number
                )
        self._begin(orders)

    def new_switch(self) -> Switch:
        return self._create_switch()

    def place(self, orders: list[ChangeOrder]) -> None:
        """Choose the devices for the orders' sources."""
        found = [order.source for order in orders if order.source]
        before = {name: model.placed for name, model in self._models.items() if model.placed}
        placed = place_all(found, before, self._devices.inventory, self._gpu_rules)
        for order in orders:
            if order.source is not None:
                order.unplaced, order.source = order.source, placed.get(order.name, order.source)

    def is_change(self, order: ChangeOrder) -> bool:
        """Whether tied models must wait for it. An operator's unload waits for nothing."""
        model = self._models[order.name]
        differs = order.source != model.source or model.switch is not None
        return differs and order.action is not HistoryAction.UNLOAD

    def groups(
        self, orders: list[ChangeOrder], together: list[list[str]]
    ) -> list[list[ChangeOrder]]:
        by_name = {order.name: order for order in orders}
        groups = self._ties.groups(by_name, _sources(orders), together)
        return [[by_name[name] for name in group] for group in groups]

    def _without_retries(self, orders: list[ChangeOrder]) -> list[ChangeOrder]:
        """A model that has never loaded, and has not changed, must not block its steps for ever."""

        def is_retry(order: ChangeOrder) -> bool:
            model = self._models[order.name]
            return not (model.serving or model.switch) and order.scanned == model.last_tried

        others = [order.name for order in orders if not is_retry(order)]
        needed = {*others, *self._ties.used_by(others, _sources(orders))}
        return [order for order in orders if order.name in needed]

    def _begin_first_loads(self, orders: list[ChangeOrder]) -> None:
        """Nothing of these serves, so nothing can be mixed, and each may begin when it is ready.

        Those that changed while the server was down are still rolled back together.
        """
        new = [o for o in orders if release_of(o.source) != self._history.latest_release(o.name)]
        by_name = {order.name: order for order in new}
        for names in self._ties.groups(by_name, _sources(orders), []):
            group = [by_name[name] for name in names]
            self._number(group)
            for order in group:
                order.companions = group
        for order in orders:
            order.number = order.number or next(self._history.numbers)
            self._begin([order])

    def _number(self, orders: list[ChangeOrder]) -> None:
        number = next(self._history.numbers)
        for order in orders:
            order.number = number

    def _begin(self, orders: list[ChangeOrder]) -> None:
        for order in orders:
            self._models[order.name].note_tried(order.scanned)
        if broken := [order for order in orders if isinstance(order.source, BrokenModel)]:
            orders = self._refuse(orders, broken[0].name)
        for order in orders:
            if (earlier := switch_of(self._models[order.name])) is None:
                continue
            if order.action is HistoryAction.UNLOAD:
                earlier.cancel(f"model {order.name!r} was unloaded")
            elif earlier.rollout is not None:
                earlier.cancel(f"model {order.name!r} was changed again")
        if not orders:
            return
        switch = self.new_switch()
        for order in orders:
            if (earlier := switch_of(self._models[order.name])) not in (None, switch):
                assert earlier is not None
                switch.absorb(earlier)
            switch.add(order)
        self._join_steps(switch)

    def _refuse(self, orders: list[ChangeOrder], culprit: str) -> list[ChangeOrder]:
        """Return those that only repeat a load which is under way, and which is left to go on."""
        repeated = []
        for order in orders:
            model = self._models[order.name]
            if model.pending is not None and model.pending.source == order.source:
                repeated.append(order)
                continue
            model.note_attempt(source := order.source)
            self._history.note_failed(order)
            reason = source.reason if isinstance(source, BrokenModel) else held_back_by(culprit)
            tell(
                self._catalog,
                model,
                [order.report],
                Change.FAILED,
                model.note_failure(None, reason),
            )
        return repeated

    def _join_steps(self, switch: Switch) -> None:
        """An ensemble waits for loading steps, and two switches must not wait for each other."""
        for member in list(switch.members.values()):
            model = member.model
            is_first_load = not model.serving and len(switch.members) == 1
            for name in model.uses if model.pending and model.pending.needs_generations else ():
                other = switch_of(self._models[name]) if name in self._models else None
                if other is None or other is switch or other.rollout is not None:
                    continue
                # A lone first load is waited for by nothing that serves, so it closes no circle.
                if not is_first_load and any(one.model.serving for one in other.members.values()):
                    switch.absorb(other)


def _sources(orders: list[ChangeOrder]) -> list[ModelSource]:
    return [order.source for order in orders if isinstance(order.source, ModelSource)]
