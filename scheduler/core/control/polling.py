"""`--model-control-mode=poll`: apply a model's change once two scans in a row agree on it.

Nobody has asked for what a poll finds, so it is wary. A repository that is suddenly empty is taken
for a lost mount. Tied models wait until the files of all have stopped changing.
"""

from collections.abc import Mapping
from typing import Final

from msgspec import Struct

from shoal.config.model import ModelSource
from shoal.scheduler.core.control.models import ModelControl
from shoal.scheduler.core.control.scans import Scans
from shoal.scheduler.core.events import Scan, Scanned
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.models.orders import Found
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.timers import NEVER, SECOND_NS, Timers

SETTLE_NS: Final = 2 * SECOND_NS  # Between those two scans, unless the interval is shorter.
# A failed load is tried again after twice the interval, and then twice as long each time.
MIN_RETRY_NS: Final = 2 * SECOND_NS
MAX_RETRY_NS: Final = 600 * SECOND_NS


class _Retry(Struct):
    tried: Found | None  # What failed.
    delay_ns: int
    due_ns: int


class Poller:
    def __init__(
        self,
        interval_ns: int,
        control: ModelControl,
        history: ReleaseHistory,
        scans: Scans,
        timers: Timers,
        outbox: Outbox,
        models: Mapping[str, ModelLifecycle],
        ties: ModelTies,
    ) -> None:
        self._interval_ns = interval_ns
        self._control = control
        self._history = history
        self._scans = scans
        self._models = models
        self._ties = ties
        self._timers = timers
        self._outbox = outbox
        self._previous: dict[str, Found] = {}
        self._roots: dict[str, int] = {}  # The repository in which each model was last seen.
        self._retries: dict[str, _Retry] = {}
        self._last_error = ""
        self._due_ns = NEVER

    def start(self, result: Scanned) -> None:
        self._previous = {one.name: one for one in result.models}
        self._roots = dict(result.roots)
        self._scan_in(self._interval_ns)

    def advance(self, now_ns: int) -> None:
        if now_ns < self._due_ns:
            self._timers.wake_at(self, self._due_ns)
        elif not self._control.closed:
            self._due_ns = NEVER
            self._scans.request(lambda ticket: Scan(ticket, everything=True), self._scanned)

    def _scanned(self, scan: Scan, result: Scanned) -> None:
        if result.error or self._control.closed:
            self._complain(result.error)
            self._scan_in(self._interval_ns)
            return
        present = {one.name: one for one in result.models}
        previous, self._previous = self._previous, present
        names = [
            name
            for name in dict.fromkeys([*present, *self._models])
            if name not in self._models or not self._models[name].staged
        ]
        spared = self._lost_with_their_repository(present, result.roots)
        names = [name for name in names if name not in spared]
        changed = [name for name in names if present.get(name) != self._last_tried(name)]
        unsettled = {name for name in changed if present.get(name) != previous.get(name)}
        # Those that have failed or are still loading must switch with any tied model that changes.
        behind = [name for name in names if name not in changed and self._is_behind(name)]
        failed = [name for name in behind if self._models[name].switch is None]
        due = set(changed)
        retries = set(self._due_retries(failed))
        held = self._history.held_with(changed)
        involved = dict.fromkeys([*changed, *behind, *(one for one in held if one in names)])
        sources = [one for name in involved if isinstance(one := present.get(name), ModelSource)]
        together = self._history.held_together(involved)
        chosen = [
            name
            for group in self._ties.groups(involved, sources, together)
            if unsettled.isdisjoint(group)
            and (
                not due.isdisjoint(group)
                or (retries.intersection(group) and self._is_harmless(group))
            )
            for name in group
        ]
        if chosen:
            self._control.apply(chosen, result, lambda outcomes: None)
        self._scan_in(min(SETTLE_NS, self._interval_ns) if unsettled else self._interval_ns)

    def _is_harmless(self, group: list[str]) -> bool:
        """Whether these can be tried again without stopping workers that serve."""
        tried = (self._last_tried(name) for name in group if self._models[name].serving)
        return not any(isinstance(one, ModelSource) and one.options.stop_first for one in tried)

    def _last_tried(self, name: str) -> Found | None:
        """By a poll or by a reload, and even in vain."""
        return self._models[name].last_tried if name in self._models else None

    def _is_behind(self, name: str) -> bool:
        return name in self._models and self._models[name].behind

    def _lost_with_their_repository(
        self, present: dict[str, Found], roots: dict[str, int]
    ) -> set[str]:
        """The serving models of each repository in which no model at all is left."""
        serving = [name for name, model in self._models.items() if model.serving]
        self._roots = {name: self._roots.get(name, 0) for name in serving} | roots
        usable = [n for n, one in present.items() if isinstance(one, ModelSource) or n in serving]
        occupied = {self._roots.get(name, 0) for name in usable}
        lost = {name for name in serving if self._roots[name] not in occupied}
        # One that a rollback brought back has no files there to lose.
        lost = {name for name in lost if self._last_tried(name) is not None}
        reason = "it has no models, so none is unloaded; `shoal reload` would unload them"
        self._complain(reason if lost else "")
        return lost

    def _due_retries(self, failed: list[str]) -> list[str]:
        """A configuration that cannot be read is not among them: every scan reads that again."""
        now_ns, due = self._timers.now_ns, []
        for name in list(self._retries):
            model = self._models.get(name)
            if model is None or not model.behind or model.last_tried != self._retries[name].tried:
                del self._retries[name]
        for name in failed:
            if not isinstance(tried := self._last_tried(name), ModelSource):
                continue
            first_ns = max(2 * self._interval_ns, MIN_RETRY_NS)
            retry = self._retries.setdefault(name, _Retry(tried, first_ns, NEVER))
            if (
                retry.due_ns == NEVER
            ):  # The wait counts from the failure, however long the load took.
                retry.due_ns = now_ns + min(retry.delay_ns, MAX_RETRY_NS)
            elif now_ns >= retry.due_ns:
                retry.delay_ns, retry.due_ns = min(2 * retry.delay_ns, MAX_RETRY_NS), NEVER
                due.append(name)
        return due

    def _complain(self, error: str) -> None:
        if error and error != self._last_error:
            self._outbox.error(f"cannot poll the repository: {error}")
        self._last_error = error

    def _scan_in(self, delay_ns: int) -> None:
        self._due_ns = self._timers.now_ns + delay_ns
        self._timers.wake_at(self, self._due_ns)
