"""What each model has served, the rollbacks in force, and where a further rollback would lead.

A model's *stack* is the loads, unloads and rollouts in its history that no rollback has undone. A
rollback goes down that stack. So a second rollback goes further back, and never returns to the
release that the first one left.

Each entry has the number of its switch. Models that changed together share a number, and are rolled
back together.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import count, zip_longest
from typing import Final

from msgspec.structs import replace

from shoal.config.model import ModelSource
from shoal.errors import Code, ShoalError, quote
from shoal.ipc.reports.history import (
    NO_RELEASE,
    History,
    HistoryAction,
    HistoryEntry,
    ModelHistory,
    RollbackHold,
)
from shoal.scheduler.core.clock_lag import ClockLag
from shoal.scheduler.core.events import HistorySaved, SaveHistory
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.models.orders import ChangeOrder, RollbackTarget, release_of
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.timers import NEVER, SECOND_NS, Timers

MAX_ENTRIES: Final = 50  # The length of one model's history.
MAX_KEPT_RELEASES: Final = 10  # How many of a model's releases the store keeps, if it has room.
MAX_UNLOADED_MODELS: Final = 1024  # How many unloaded models keep their history.
# A save that takes longer than this has failed. A failed save is repeated after as long again.
SAVE_LIMIT_NS: Final = 10 * SECOND_NS

_STACKED_ACTIONS: Final = (HistoryAction.LOAD, HistoryAction.UNLOAD, HistoryAction.ROLLOUT)
_NO_HISTORY: Final = ModelHistory()


class ReleaseHistory:
    """The history of every model. Each change is saved to the store at the end of the turn."""

    def __init__(
        self,
        stored: History,
        lag: ClockLag,
        timers: Timers,
        outbox: Outbox,
        models: Mapping[str, ModelLifecycle],
        ties: ModelTies,
    ) -> None:
        self.by_model = dict(stored)
        self._lag = lag
        self._outbox = outbox
        self._models = models
        self._ties = ties
        self._timers = timers
        numbers = [entry.switch for one in stored.values() for entry in one.entries]
        numbers += [one.hold.switch for one in stored.values() if one.hold]
        self._switch_numbers = count(max(numbers, default=0) + 1)
        self._tickets = count(1)
        self._has_unsaved_changes = False
        self._save_ticket = 0  # The ticket of the latest save, or 0 once it has been answered.
        self._retry_ns = NEVER
        self._save_error: str | None = None  # Why the last save failed, if it did.
        self._save_callbacks: list[Callable[[str | None], None]] = []
        for name, history in stored.items():
            if history.calls:
                ties.restore_calls(name, history.calls)

    def next_switch_number(self) -> int:
        return next(self._switch_numbers)

    def of(self, name: str) -> ModelHistory:
        return self.by_model.get(name, _NO_HISTORY)

    def require(self, name: str) -> ModelHistory:
        """Return the model's history. Raises `ShoalError` if it is empty."""
        if not self.of(name).entries:
            message = f"model {quote(name)} has no history: it has never served here"
            raise ShoalError(message, Code.NOT_FOUND)
        return self.of(name)

    def rollback_hold_of(self, name: str) -> RollbackHold | None:
        return self.of(name).hold

    def rollback_holds(self) -> dict[str, RollbackHold]:
        return {name: one.hold for name, one in self.by_model.items() if one.hold}

    def is_kept_only_by_rollback(self, name: str) -> bool:
        """Whether a rollback keeps the model serving, though the repository no longer has it."""
        hold = self.rollback_hold_of(name)
        return hold is not None and NO_RELEASE in hold.instead_of

    def rollback_groups(self, names: Collection[str]) -> list[list[str]]:
        """Return the models of `names` that have a rollback hold, grouped by their rollback."""
        groups: dict[int, list[str]] = {}
        for name, hold in self.rollback_holds().items():
            if name in names:
                groups.setdefault(hold.switch, []).append(name)
        return list(groups.values())

    def rollback_partners(self, names: Iterable[str]) -> list[str]:
        """Return the other models whose rollback holds would end with those of `names`."""
        holds, names = self.rollback_holds(), set(names)
        numbers = {hold.switch for name, hold in holds.items() if name in names}
        return [
            name for name, hold in holds.items() if hold.switch in numbers and name not in names
        ]

    def latest_release(self, name: str) -> str:
        """Return the release on top of the model's stack, which may be from before a restart."""
        stack = self._stack(name)
        return stack[-1].release if stack else NO_RELEASE

    def worth_keeping(self) -> tuple[tuple[str, str], ...]:
        """Return the (model, release) pairs that a rollback may want, the likeliest first.

        Every model's latest release comes first, then every model's previous one, and so on.
        """
        ranked = []
        for name, history in self.by_model.items():
            entries = [*reversed(self._stack(name)), *reversed(history.entries)]
            releases = dict.fromkeys(one.release for one in entries if one.release)
            ranked.append([(name, release) for release in releases][:MAX_KEPT_RELEASES])
        return tuple(one for rank in zip_longest(*ranked) for one in rank if one)

    # Recording.

    def record(self, order: ChangeOrder, switch_number: int) -> None:
        """Record an order that has been carried out. One that changed no release adds no entry."""
        name, release = order.name, release_of(order.desired_source)
        undo_from = order.rollback.undo_from_switch if order.rollback else None
        if undo_from is not None:
            entries = tuple(
                replace(entry, undone=True) if entry.switch >= undo_from else entry
                for entry in self.of(name).entries
            )
            self._update(name, entries=entries)
            self.append(order, switch_number, HistoryAction.ROLLBACK)
        elif release != self.latest_release(name):
            if release == NO_RELEASE:
                action = HistoryAction.UNLOAD
            elif order.action is HistoryAction.ROLLOUT:
                action = HistoryAction.ROLLOUT
            else:
                action = HistoryAction.LOAD
            self.append(order, switch_number, action, "by a rollback" if order.rollback else "")
        for other in order.tied_first_loads:
            self._record_tied_first_load(other, switch_number)
        self.set_rollback_hold(name, order.rollback_hold)

    def _record_tied_first_load(self, order: ChangeOrder, switch_number: int) -> None:
        """Record a tied model's first load before it ends: a rollback needs it even if it fails."""
        source, entries = order.desired_source, self.of(order.name).entries
        if not isinstance(source, ModelSource) or not entries:
            return
        is_new = release_of(source) != self.latest_release(order.name)
        if is_new and entries[-1].switch < switch_number:
            self.append(order, switch_number, HistoryAction.LOAD)

    def append(
        self, order: ChangeOrder, switch_number: int, action: HistoryAction, note: str = ""
    ) -> None:
        source = order.desired_source if isinstance(order.desired_source, ModelSource) else None
        entry = HistoryEntry(
            switch_number,
            self._lag.since_1970_ns(self._timers.now_ns) // SECOND_NS,
            action,
            release_of(source),
            tuple(source.fingerprints) if source else (),
            source.uses if source else (),
            note=note,
        )
        self._update(order.name, entries=_trimmed([*self.of(order.name).entries, entry]))
        self._forget_oldest_unloaded()

    def set_rollback_hold(self, name: str, hold: RollbackHold | None) -> None:
        """Set or end a model's rollback hold. Its partners join the new hold, or end theirs too."""
        if hold == self.rollback_hold_of(name):
            return
        for partner in self.rollback_partners([name]):
            own = self.rollback_hold_of(partner)
            self._update(partner, hold=replace(own, switch=hold.switch) if own and hold else None)
        self._update(name, hold=hold)

    def drop_rollback_hold(self, name: str) -> None:
        """End one model's rollback hold, and leave those of its partners in force."""
        self._update(name, hold=None)

    def note_failed(self, order: ChangeOrder) -> None:
        """Remember that the files which would have ended a rollback have failed to load."""
        hold = self.rollback_hold_of(order.name)
        if hold is not None and order.repository_release is not None:
            self._update(order.name, hold=replace(hold, failed=order.repository_release))

    def note_calls(self, name: str) -> None:
        """Store which models this one has called, so that they are still tied after a restart."""
        self._update(name, calls=tuple(sorted(self._ties.calls[name])))

    # Planning a rollback.

    def plan_rollback(self, name: str, prefix: str) -> dict[str, RollbackTarget]:
        """Return the target for this model, and for each model that must go back with it.

        `prefix` is the start of a release's id. If it is empty, the model goes to its previous
        release. Raises `ShoalError` if there is no such release.
        """
        stack, serving = self._stack(name), self._serving_release(name)
        self.require(name)
        wanted = self._release_named(name, prefix) if prefix else None
        if wanted == serving:
            raise ShoalError(f"model {name!r} already serves release {wanted}")
        # A model that does not serve is rolled back from the release that failed to load.
        unwanted = (serving or self._desired_release(name), NO_RELEASE)
        candidates = [
            index
            for index, entry in enumerate(stack)
            if (entry.release == wanted if wanted else entry.release not in unwanted)
        ]
        if candidates:
            above = stack[candidates[-1] + 1 :]
            plan = self._plan_undo(name, above[0].switch) if above else {}
            plan.setdefault(name, RollbackTarget(stack[candidates[-1]].release, None))
        elif wanted:
            plan = self._plan_redo(name, wanted)
        else:
            is_ensemble = bool(stack and stack[-1].uses)
            hint = "; if only a step has changed, roll that back" if is_ensemble else ""
            raise ShoalError(f"model {name!r} has no earlier release to return to{hint}")
        return self._with_missing_steps(plan)

    def removal_if_added_by(
        self, plan: dict[str, RollbackTarget], name: str
    ) -> RollbackTarget | None:
        """Return a target that unloads the model, if it came with a switch that `plan` undoes."""
        undone = {
            entry.switch
            for other, target in plan.items()
            for entry in self._stack(other)
            if target.undo_from_switch is not None and entry.switch >= target.undo_from_switch
        }
        stack = self._stack(name)
        return (
            RollbackTarget(NO_RELEASE, stack[0].switch)
            if stack and stack[0].switch in undone
            else None
        )

    def _plan_undo(self, name: str, start: int) -> dict[str, RollbackTarget]:
        """Undo the model's switches from `start` on, and likewise for each model in them."""
        starts = {name: start}  # For each model, the number of the first switch to undo.
        waiting = [name]
        while waiting:
            one = waiting.pop()
            numbers = {entry.switch for entry in self._stack(one) if entry.switch >= starts[one]}
            for other in self.by_model:
                shared = [entry.switch for entry in self._stack(other) if entry.switch in numbers]
                if shared and shared[0] < starts.get(other, NEVER):
                    starts[other] = shared[0]
                    waiting.append(other)
        plan = {}
        for one, first in starts.items():
            earlier = [entry.release for entry in self._stack(one) if entry.switch < first]
            if earlier and earlier[-1]:
                plan[one] = RollbackTarget(earlier[-1], first)
        # A model that those switches added may stay, unless it uses a model that goes back.
        reach = self._ties.reach
        added = [one for one in starts if one not in plan and not reach(one).isdisjoint(plan)]
        plan |= {one: RollbackTarget(NO_RELEASE, starts[one]) for one in added}
        return plan

    def _plan_redo(self, name: str, release: str) -> dict[str, RollbackTarget]:
        """Return to a release that is off the stack, with the releases that came in its switch."""
        number = max(one.switch for one in self.of(name).entries if one.release == release)
        return {
            other: RollbackTarget(entry.release, None)
            for other, history in self.by_model.items()
            for entry in history.entries
            if entry.switch == number and entry.release
        }

    def _with_missing_steps(self, plan: dict[str, RollbackTarget]) -> dict[str, RollbackTarget]:
        """Add the steps that an earlier ensemble needs and that have been unloaded since."""
        names = list(plan)
        for name in names:  # The list grows, since a step may itself be an ensemble.
            entries = [one for one in self.of(name).entries if one.release == plan[name].release]
            for step in entries[-1].uses if plan[name].release else ():
                releases = [entry.release for entry in self._stack(step) if entry.release]
                if step not in plan and releases and not self._serving_release(step):
                    plan[step] = RollbackTarget(releases[-1], None)
                    names.append(step)
        return plan

    def _release_named(self, name: str, prefix: str) -> str:
        known = {one.release for one in self.of(name).entries if one.release.startswith(prefix)}
        if len(known) != 1:
            amount = "more than one release" if known else "no release"
            hint = "`shoal history` lists them"
            raise ShoalError(f"model {name!r} has {amount} called {quote(prefix)}; {hint}")
        return known.pop()

    def _serving_release(self, name: str) -> str:
        model = self._models.get(name)
        return model.release if model else NO_RELEASE

    def _desired_release(self, name: str) -> str:
        model = self._models.get(name)
        return release_of(model.desired_source) if model else NO_RELEASE

    def _stack(self, name: str) -> list[HistoryEntry]:
        return [one for one in self.of(name).entries if _is_stacked(one)]

    # Saving.

    def when_saved(self, callback: Callable[[str | None], None]) -> None:
        """Call back with None once everything recorded is on disk, or with the save's error."""
        if self._has_unsaved_changes or self._save_ticket or self._save_error:
            self._has_unsaved_changes |= not self._save_ticket  # Repeat a failed save at once.
            self._save_callbacks.append(callback)
            self._timers.wake_last(self)
        else:
            callback(None)

    def saved(self, event: HistorySaved) -> None:
        if event.ticket == self._save_ticket:
            self._save_ticket = 0
            self._save_ended(event.error)

    def advance(self, now_ns: int) -> None:
        if now_ns >= self._retry_ns and self._save_ticket:
            self._save_ended(f"the disk did not answer within {SAVE_LIMIT_NS // SECOND_NS} s")
        if self._has_unsaved_changes or now_ns >= self._retry_ns:
            self._has_unsaved_changes, self._save_ticket = False, next(self._tickets)
            self._retry_ns = now_ns + SAVE_LIMIT_NS
            self._outbox.do(SaveHistory(self._save_ticket, dict(self.by_model)))
        self._timers.wake_at(self, self._retry_ns)

    def _save_ended(self, error: str | None) -> None:
        if error and error != self._save_error:
            self._outbox.error(f"cannot save the history of releases: {error}")
        self._save_error = error
        self._retry_ns = self._timers.now_ns + SAVE_LIMIT_NS if error else NEVER
        self._timers.wake_at(self, self._retry_ns)
        if not self._has_unsaved_changes:
            waiting, self._save_callbacks = self._save_callbacks, []
            for callback in waiting:
                callback(error)

    def _update(self, name: str, **fields: object) -> None:
        self.by_model[name] = replace(self.of(name), **fields)
        self._has_unsaved_changes = True
        self._timers.wake_last(self)

    def _forget_oldest_unloaded(self) -> None:
        if len(self.by_model) <= MAX_UNLOADED_MODELS:
            return
        unloaded = [
            (history.entries[-1].switch, name)
            for name, history in self.by_model.items()
            if history.entries and not (history.hold or history.entries[-1].release)
        ]
        for _, name in sorted(unloaded)[:-MAX_UNLOADED_MODELS]:
            del self.by_model[name]


def _is_stacked(entry: HistoryEntry) -> bool:
    return entry.action in _STACKED_ACTIONS and not entry.undone


def _trimmed(entries: list[HistoryEntry]) -> tuple[HistoryEntry, ...]:
    """If there are too many entries, drop the oldest that a rollback is unlikely to return to."""
    if len(entries) > MAX_ENTRIES:
        needed = [one for one in entries if _is_stacked(one) and one.release][-MAX_KEPT_RELEASES:]
        entries.remove(next(one for one in entries if one not in needed))
    return tuple(entries)
