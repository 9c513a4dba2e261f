"""`shoal history`, `shoal rollback` and `shoal rollout`, as the scheduler carries them out."""

from collections.abc import Callable, Mapping
from functools import partial

from shoal.config.model import BrokenModel, ModelSource
from shoal.errors import Code, ShoalError, quote
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import Rollback, StartRollout
from shoal.ipc.reports.history import HistoryAction, HistoryReport
from shoal.ipc.reports.models import Change, Outcome
from shoal.ipc.reports.rollouts import RolloutPlan, RolloutReport
from shoal.scheduler.core.control.models import STOPPING, Finish, ModelControl, gather
from shoal.scheduler.core.events import Scan, Scanned
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.models.orders import ChangeOrder, Rewind, release_of
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.releases import trial
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.releases.retention import Retention
from shoal.scheduler.core.releases.rollout import Rollout
from shoal.scheduler.core.releases.staging import OrderStaging
from shoal.scheduler.core.releases.switch import Switch
from shoal.scheduler.core.releases.switches import Switches
from shoal.scheduler.core.routing.ties import ModelTies


class ReleaseCommands:
    def __init__(
        self,
        control: ModelControl,
        history: ReleaseHistory,
        staging: OrderStaging,
        switches: Switches,
        retention: Retention,
        create_rollout: Callable[[str, RolloutPlan, Switch], Rollout],
        outbox: Outbox,
        models: Mapping[str, ModelLifecycle],
        ties: ModelTies,
    ) -> None:
        self._rollouts: dict[str, Rollout] = {}  # The latest of each model, running or ended.
        self._control = control
        self._history = history
        self._staging = staging
        self._switches = switches
        self._retention = retention
        self._create_rollout = create_rollout
        self._outbox = outbox
        self._models = models
        self._ties = ties

    def history(self, name: str) -> HistoryReport:
        """Raises `ShoalError` for a model that has none."""
        history = self._history.require(name)
        serving = self._models[name].release if name in self._models else ""
        stored = {release for model, release in self._retention.stored if model == name}
        return HistoryReport(history, serving, tuple(sorted(stored | {serving} - {""})))

    def rollout_of(self, name: str) -> RolloutReport:
        """Raises `ShoalError` if it has had none since the scheduler started."""
        if rollout := self._running_rollout(name) or self._rollouts.get(name):
            return rollout.report()
        raise ShoalError(f"model {quote(name)} has no rollout", Code.NOT_FOUND)

    def roll_back(self, command: Rollback, finish: Finish) -> None:
        name = command.name
        self._outbox.info(f"asked to roll back model {quote(name)}")
        if not command.release and (rollout := self._running_rollout(name)):
            rollout.go_back("an operator rolled it back")
            finish([self._models[one].outcome(Change.UPDATED) for one in sorted(rollout.members)])
            return
        try:
            plan = self._history.plan_rollback(name, command.release)
        except ShoalError as error:
            finish(Failure.of(error))
            return

        # Newer files of a tied model must not come in by themselves, at the next reload.
        tied = self._ties.connected_to(plan) - plan.keys()
        models = [self._models[one] for one in sorted(tied) if one in self._models]
        staying = {
            one.name: Rewind(one.release or self._history.latest_release(one.name), None)
            for one in models
            if one.serving or one.switch
        }

        def scanned(scan: Scan, result: Scanned) -> None:
            report = gather(len(plan), partial(self._when_saved, finish))
            orders = self._control.orders_for(plan, result, report, scan.overrides)
            orders += self._control.orders_for(
                staying, result, lambda outcome: None, scan.overrides
            )
            for order in orders:
                order.action, order.rewind = HistoryAction.ROLLBACK, (plan | staying)[order.name]
                if result.error:  # A rollback needs no repository. Take it to be as it last was.
                    order.scanned = self._models[order.name].last_tried
                    order.in_repository = release_of(order.scanned)
            self._models[name].mark_named()
            self._staging.add(orders, carry_out, whole=True)

        def carry_out(orders: list[ChangeOrder]) -> None:
            self._remove_newer_callees(plan, orders)
            for order in orders:
                self._keep_override(order)
            orders = [one for one in orders if one.name in plan or not self._is_current(one)]
            groups = self._switches.groups(orders, [list(plan)])
            orders = next(group for group in groups if any(one.name == name for one in group))
            self._switches.roll_back(self._control.unless_stopping(orders))

        # It must know the files as a restart would find them, which is without any load's `config`.
        self._control.scan_models(
            lambda: [*plan, *staying],
            scanned,
            finish,
            even_if_unreadable=True,
            without_overrides=plan,
        )

    def start_rollout(
        self, command: StartRollout, finish: Callable[[RolloutReport | Failure], None]
    ) -> None:
        name = command.name
        if rollout := self._running_rollout(name):
            finish(Failure(_in_progress(rollout), Code.ALREADY_EXISTS))
            return
        if name not in self._models or not self._models[name].serving:
            reason = f"model {quote(name)} is not serving, so there is nothing to roll out from"
            finish(Failure(reason, Code.NOT_FOUND))
            return

        def tied() -> list[str]:
            return sorted(self._ties.connected_to([name]).intersection(self._control.wanted()))

        def scanned(scan: Scan, result: Scanned) -> None:
            names = [one.name for one in result.models]
            orders = self._control.orders_for(names, result, lambda outcome: None, scan.overrides)
            for order in orders:
                order.action = HistoryAction.ROLLOUT
            self._staging.add(orders, staged, whole=True)

        def staged(orders: list[ChangeOrder]) -> None:
            try:
                finish(self._begin_rollout(command, orders).report())
            except ShoalError as error:
                finish(Failure.of(error))

        self._control.scan_models(tied, scanned, finish)

    def _begin_rollout(self, command: StartRollout, orders: list[ChangeOrder]) -> Rollout:
        name, switches = command.name, self._switches
        if self._control.closed:
            raise ShoalError(STOPPING, Code.UNAVAILABLE)
        orders = self._changed_with(name, orders)
        self._check_rollout(name, orders)
        switch, number = switches.new_switch(), next(self._history.numbers)
        for order in orders:
            order.number = number
            switch.add(order)
        rollout = self._create_rollout(name, command.plan, switch)
        switch.defer_to(rollout)
        if command.plan.shadow and (
            reason := trial.why_not_repeatable(name, self._models, self._ties)
        ):
            rollout.go_back(reason)
            raise ShoalError(f"cannot shadow model {name!r}: {reason}")
        self._rollouts[name] = rollout
        for order in orders:
            self._models[order.name].note_tried(order.scanned)
        return rollout

    def _changed_with(self, name: str, orders: list[ChangeOrder]) -> list[ChangeOrder]:
        """The orders that change the named model, or a model that is tied to it."""
        switches = self._switches
        switches.place(orders)
        anchor = [order for order in orders if order.name == name or switches.is_change(order)]
        for group in switches.groups(anchor, []):
            if any(order.name == name for order in group):
                return [
                    one for one in group if release_of(one.source) != self._models[one.name].release
                ]
        return []

    def _check_rollout(self, name: str, orders: list[ChangeOrder]) -> None:
        if not (orders and self._models[name].serving):
            raise ShoalError(
                f"the repository has no new release of model {name!r}: it holds what is serving"
            )
        entries = trial.entry_models({order.name for order in orders}, self._models, self._ties)
        for other in self._rollouts.values():
            if other.running and not entries.isdisjoint(other.entries):
                raise ShoalError(_in_progress(other), Code.ALREADY_EXISTS)
        for order in orders:
            source, subject = order.source, f"model {order.name!r}"
            if isinstance(source, BrokenModel):
                raise ShoalError(f"cannot load {subject}: {source.reason}")
            if source is None and order.name == name:
                raise ShoalError(f"{subject} has left the repository")
            if self._models[order.name].switch is not None:
                raise ShoalError(f"{subject} is being reloaded; wait for that to end")
            if isinstance(source, ModelSource) and source.options.stop_first:
                raise ShoalError(
                    f"a rollout runs both releases at once, and {subject} has "
                    "shoal.reload: stop_first; use `shoal reload`"
                )

    def _remove_newer_callees(self, plan: dict[str, Rewind], orders: list[ChangeOrder]) -> None:
        """Earlier code may call a model that did not serve then, and that came with later code."""
        earlier = [one.source for one in orders if one.name in plan]
        mentioned = {
            name for one in earlier if isinstance(one, ModelSource) for name in one.mentions or ()
        }
        for order in orders:
            is_called = order.name in mentioned and order.name not in plan
            if is_called and (rewind := self._history.added_by(plan, order.name)):
                order.source, order.rewind = None, rewind

    def _keep_override(self, order: ChangeOrder) -> None:
        """A load's `config` stays in force only if the earlier release had the same one."""
        model = self._models[order.name]
        earlier = order.source if isinstance(order.source, ModelSource) else None
        if earlier and model.source and earlier.origin.text == model.source.origin.text:
            order.override = model.override

    def _is_current(self, order: ChangeOrder) -> bool:
        """Whether the model serves what the order asks, and the repository holds nothing newer."""
        model = self._models[order.name]
        return model.switch is None and order.in_repository == model.release == release_of(
            order.source
        )

    def _running_rollout(self, name: str) -> Rollout | None:
        running = (one for one in self._rollouts.values() if one.running)
        own = self._rollouts.get(name)
        return next((one for one in running if one is own or name in one.members), None)

    def _when_saved(self, finish: Finish, result: list[Outcome] | Failure) -> None:
        def saved(error: str) -> None:
            if (
                error
                and isinstance(result, list)
                and Change.FAILED not in [o.change for o in result]
            ):
                lost = "a restart would undo it, since the release store cannot be written"
                finish(Failure(f"the rollback is in force, but {lost}: {error}", Code.UNAVAILABLE))
            else:
                finish(result)

        self._history.when_saved(saved)


def _in_progress(rollout: Rollout) -> str:
    name = rollout.report().model
    return f"the rollout of model {name!r} is in progress; `shoal rollback {name}` ends it"
