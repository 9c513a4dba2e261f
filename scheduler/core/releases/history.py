"""What each model has served, the rollbacks in force, and where a further rollback would lead.

A model's *stack* is the entries of its history that no rollback has undone. A rollback goes down
that stack, so a second one goes further back, and never returns to the release that the first left.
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
from shoal.scheduler.core.models.orders import ChangeOrder, Rewind, release_of
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.timers import NEVER, SECOND_NS, Timers

MAX_ENTRIES: Final = 50  # For each model.
MAX_KEPT_RELEASES: Final = 10  # For each model, if the store has room.
MAX_UNLOADED_MODELS: Final = 1024  # Whose history is kept.
SAVE_LIMIT_NS: Final = 10 * SECOND_NS  # After this, or this long after a failure, it saves again.

_STACKED: Final = (HistoryAction.LOAD, HistoryAction.UNLOAD, HistoryAction.ROLLOUT)
_NO_HISTORY: Final = ModelHistory()


class ReleaseHistory:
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
        self.numbers = count(max(numbers, default=0) + 1)
        self._tickets = count(1)
        self._unsaved = False
        self._saving = 0  # The ticket of the latest save, until it has been answered.
        self._retry_ns = NEVER
        self._error = ""
        self._waiting: list[Callable[[str], None]] = []
        for name, history in stored.items():
            if history.calls:
                ties.restore_calls(name, history.calls)

    def of(self, name: str) -> ModelHistory:
        return self.by_model.get(name, _NO_HISTORY)

    def require(self, name: str) -> ModelHistory:
        if not self.of(name).entries:
            message = f"model {quote(name)} has no history: it has never served here"
            raise ShoalError(message, Code.NOT_FOUND)
        return self.of(name)

    def hold_on(self, name: str) -> RollbackHold | None:
        return self.of(name).hold

    def holds(self) -> dict[str, RollbackHold]:
        return {name: one.hold for name, one in self.by_model.items() if one.hold}

    def held_together(self, names: Collection[str]) -> list[list[str]]:
        """Those of `names` that are held, grouped by the rollback that did it."""
        groups: dict[int, list[str]] = {}
        for name, hold in self.holds().items():
            if name in names:
                groups.setdefault(hold.switch, []).append(name)
        return list(groups.values())

    def held_with(self, names: Iterable[str]) -> list[str]:
        """The other models whose holds would end with those of `names`."""
        holds, names = self.holds(), set(names)
        numbers = {hold.switch for name, hold in holds.items() if name in names}
        return [
            name for name, hold in holds.items() if hold.switch in numbers and name not in names
        ]

    def latest_release(self, name: str) -> str:
        stack = self._stack(name)
        return stack[-1].release if stack else NO_RELEASE

    def worth_keeping(self) -> tuple[tuple[str, str], ...]:
        """Every model's best release to return to, then every model's second best, and so on."""
        ranked = []
        for name, history in self.by_model.items():
            entries = [*reversed(self._stack(name)), *reversed(history.entries)]
            releases = dict.fromkeys(one.release for one in entries if one.release)
            ranked.append([(name, release) for release in releases][:MAX_KEPT_RELEASES])
        return tuple(one for rank in zip_longest(*ranked) for one in rank if one)

    # Recording.

    def record(self, order: ChangeOrder, number: int) -> None:
        """The order has been carried out."""
        name, release = order.name, release_of(order.source)
        if order.rewind is not None and (start := order.rewind.undo_from) is not None:
            entries = self.of(name).entries
            undone = [replace(one, undone=True) if one.switch >= start else one for one in entries]
            self._change(name, entries=tuple(undone))
            self.append(order, number, HistoryAction.ROLLBACK)
        elif release != self.latest_release(name):
            action = (
                HistoryAction.ROLLOUT
                if order.action is HistoryAction.ROLLOUT
                else HistoryAction.LOAD
            )
            note = "by a rollback" if order.rewind else ""
            self.append(order, number, action if release else HistoryAction.UNLOAD, note)
        for other in order.companions:
            # Even if it fails to load, a rollback must take it along.
            entries, coming = self.of(other.name).entries, release_of(other.source)
            is_new = isinstance(other.source, ModelSource) and coming != self.latest_release(
                other.name
            )
            if is_new and entries and entries[-1].switch < number:
                self.append(other, number, HistoryAction.LOAD)
        self.set_hold(name, order.hold)

    def append(
        self, order: ChangeOrder, number: int, action: HistoryAction, note: str = ""
    ) -> None:
        source = order.source if isinstance(order.source, ModelSource) else None
        entry = HistoryEntry(
            number,
            self._lag.since_1970_ns(self._timers.now_ns) // SECOND_NS,
            action,
            release_of(source),
            tuple(source.fingerprints) if source else (),
            source.uses if source else (),
            note=note,
        )
        self._change(order.name, entries=_trimmed([*self.of(order.name).entries, entry]))
        self._forget_oldest()

    def set_hold(self, name: str, hold: RollbackHold | None) -> None:
        """Those that were held with it follow: they are freed too, or join the new hold."""
        if hold == self.hold_on(name):
            return
        for partner in self.held_with([name]):
            own = self.hold_on(partner)
            self._change(partner, hold=replace(own, switch=hold.switch) if own and hold else None)
        self._change(name, hold=hold)

    def drop_hold(self, name: str) -> None:
        """Those that were held with it stay held."""
        self._change(name, hold=None)

    def note_failed(self, order: ChangeOrder) -> None:
        """Files that would have ended a rollback have not loaded."""
        if (hold := self.hold_on(order.name)) and order.in_repository is not None:
            self._change(order.name, hold=replace(hold, failed=order.in_repository))

    def note_calls(self, name: str) -> None:
        self._change(name, calls=tuple(sorted(self._ties.calls[name])))

    # Planning a rollback.

    def plan_rollback(self, name: str, prefix: str) -> dict[str, Rewind]:
        """The release for this model, and for each that must go along. Raises `ShoalError`."""
        stack, serving = self._stack(name), self._serving(name)
        self.require(name)
        wanted = self._release_named(name, prefix) if prefix else None
        if wanted == serving:
            raise ShoalError(f"model {name!r} already serves release {wanted}")
        left = (serving or self._failed_release(name), NO_RELEASE)
        fitting = [
            index
            for index, entry in enumerate(stack)
            if (entry.release == wanted if wanted else entry.release not in left)
        ]
        if fitting:
            above = stack[fitting[-1] + 1 :]
            plan = self._undo(name, above[0].switch) if above else {}
            plan.setdefault(name, Rewind(stack[fitting[-1]].release, None))
        elif wanted:
            plan = self._redo(name, wanted)
        else:
            is_ensemble = bool(stack and stack[-1].uses)
            advice = "; if only a step has changed, roll that back" if is_ensemble else ""
            raise ShoalError(f"model {name!r} has no earlier release to return to{advice}")
        return self._with_missing_steps(plan)

    def added_by(self, plan: dict[str, Rewind], name: str) -> Rewind | None:
        """How to take a model away again, if it first came with a switch that `plan` undoes."""
        undone = {
            entry.switch
            for other, rewind in plan.items()
            for entry in self._stack(other)
            if rewind.undo_from is not None and entry.switch >= rewind.undo_from
        }
        stack = self._stack(name)
        return Rewind(NO_RELEASE, stack[0].switch) if stack and stack[0].switch in undone else None

    def _undo(self, name: str, start: int) -> dict[str, Rewind]:
        """Undo the model's switches from `start` on, and so also those of all that shared one."""
        starts = {name: start}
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
                plan[one] = Rewind(earlier[-1], first)
        # A model that those switches added may stay, unless it would meet the earlier releases.
        reach = self._ties.reach
        added = [one for one in starts if one not in plan and not reach(one).isdisjoint(plan)]
        plan |= {one: Rewind(NO_RELEASE, starts[one]) for one in added}
        return plan

    def _redo(self, name: str, release: str) -> dict[str, Rewind]:
        """Return to a release that was left behind, with those that came in with it."""
        number = max(one.switch for one in self.of(name).entries if one.release == release)
        return {
            other: Rewind(entry.release, None)
            for other, history in self.by_model.items()
            for entry in history.entries
            if entry.switch == number and entry.release
        }

    def _with_missing_steps(self, plan: dict[str, Rewind]) -> dict[str, Rewind]:
        """An earlier ensemble may need a step that has been unloaded since."""
        names = list(plan)
        for name in names:  # Grows as it goes.
            entries = [one for one in self.of(name).entries if one.release == plan[name].release]
            for step in entries[-1].uses if plan[name].release else ():
                releases = [entry.release for entry in self._stack(step) if entry.release]
                if step not in plan and releases and not self._serving(step):
                    plan[step] = Rewind(releases[-1], None)
                    names.append(step)
        return plan

    def _release_named(self, name: str, prefix: str) -> str:
        known = {one.release for one in self.of(name).entries if one.release.startswith(prefix)}
        if len(known) != 1:
            amount = "more than one release" if known else "no release"
            advice = "`shoal history` lists them"
            raise ShoalError(f"model {name!r} has {amount} called {quote(prefix)}; {advice}")
        return known.pop()

    def _serving(self, name: str) -> str:
        model = self._models.get(name)
        return model.release if model else NO_RELEASE

    def _failed_release(self, name: str) -> str:
        model = self._models.get(name)
        return release_of(model.attempt) if model else NO_RELEASE

    def _stack(self, name: str) -> list[HistoryEntry]:
        return [one for one in self.of(name).entries if _is_stacked(one)]

    # Saving.

    def when_saved(self, then: Callable[[str], None]) -> None:
        """Call back once all that has been recorded is on disk, or else with why it is not."""
        if self._unsaved or self._saving or self._error:
            self._unsaved |= not self._saving
            self._waiting.append(then)
            self._timers.wake_last(self)
        else:
            then("")

    def saved(self, event: HistorySaved) -> None:
        if event.ticket == self._saving:
            self._saving = 0
            self._settle(event.error)

    def advance(self, now_ns: int) -> None:
        if now_ns >= self._retry_ns and self._saving:
            self._settle(f"the disk did not answer within {SAVE_LIMIT_NS // SECOND_NS} s")
        if self._unsaved or now_ns >= self._retry_ns:
            self._unsaved, self._saving = False, next(self._tickets)
            self._retry_ns = now_ns + SAVE_LIMIT_NS
            self._outbox.do(SaveHistory(self._saving, dict(self.by_model)))
        self._timers.wake_at(self, self._retry_ns)

    def _settle(self, error: str) -> None:
        if error and error != self._error:
            self._outbox.error(f"cannot save the history of releases: {error}")
        self._error = error
        self._retry_ns = self._timers.now_ns + SAVE_LIMIT_NS if error else NEVER
        self._timers.wake_at(self, self._retry_ns)
        if not self._unsaved:
            waiting, self._waiting = self._waiting, []
            for then in waiting:
                then(error)

    def _change(self, name: str, **fields: object) -> None:
        self.by_model[name] = replace(self.of(name), **fields)
        self._unsaved = True
        self._timers.wake_last(self)

    def _forget_oldest(self) -> None:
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
    return entry.action in _STACKED and not entry.undone


def _trimmed(entries: list[HistoryEntry]) -> tuple[HistoryEntry, ...]:
    """The oldest goes, unless it is one of the last that a rollback could return to."""
    if len(entries) > MAX_ENTRIES:
        needed = [one for one in entries if _is_stacked(one) and one.release][-MAX_KEPT_RELEASES:]
        entries.remove(next(one for one in entries if one not in needed))
    return tuple(entries)
