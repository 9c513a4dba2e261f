"""`--model-control-mode=poll`: apply a model's change once two scans in a row agree on it."""

from collections.abc import Sequence
from typing import Final

from shoal.config.model import BrokenModel, ModelSource
from shoal.scheduler.core.agenda import NEVER, SECOND_NS
from shoal.scheduler.core.control import Control
from shoal.scheduler.core.events import Scan, Scanned
from shoal.scheduler.core.services import Services

SETTLE_NS: Final = 2 * SECOND_NS  # Between those two scans, unless the interval is shorter.

_Snapshot = dict[str, ModelSource | BrokenModel]


class Poller:
    def __init__(self, interval_ns: int, control: Control, services: Services) -> None:
        self._interval_ns = interval_ns
        self._control = control
        self._agenda = services.agenda
        self._outbox = services.outbox
        self._previous: _Snapshot = {}
        self._last_error = ""
        self._due_ns = NEVER

    def start(self, found: Sequence[ModelSource | BrokenModel]) -> None:
        self._previous = {one.name: one for one in found}
        self._scan_in(self._interval_ns)

    def advance(self, now_ns: int) -> None:
        if now_ns < self._due_ns:
            self._agenda.wake_at(self, self._due_ns)
        elif not self._control.closed:
            self._due_ns = NEVER
            self._control.scans.request(lambda ticket: Scan(ticket, everything=True), self._scanned)

    def _scanned(self, scan: Scan, result: Scanned) -> None:
        if result.error and result.error != self._last_error:
            self._outbox.error(f"cannot poll the repository: {result.error}")
        self._last_error = result.error
        if result.error or self._control.closed:
            self._scan_in(self._interval_ns)
            return
        present = {one.name: one for one in result.models}
        previous, self._previous = self._previous, present
        # By a poll or by a reload, and even in vain: a broken model is tried once.
        tried = {name: one.last_tried for name, one in self._control.models.items()}
        changed = [one for name, one in present.items() if one != tried.get(name)]
        missing = [name for name, one in tried.items() if one and name not in present]
        settled = [one for one in changed if one == previous.get(one.name)]
        removed = [name for name in missing if name not in previous]
        self._control.apply(self._with_dependents(settled, present), removed, lambda outcomes: None)
        unsettled = len(settled) < len(changed) or len(removed) < len(missing)
        self._scan_in(min(SETTLE_NS, self._interval_ns) if unsettled else self._interval_ns)

    def _with_dependents(
        self, settled: list[ModelSource | BrokenModel], present: _Snapshot
    ) -> list[ModelSource | BrokenModel]:
        """Add the ensembles that failed to load, if one of these may have been the cause."""
        failed = {
            name: source
            for name, model in self._control.models.items()
            if model.behind and isinstance(source := model.last_tried, ModelSource)
            if source == present.get(name)
        }
        found = list(settled)
        for step in found:  # Grows as it goes.
            found += [failed.pop(name) for name, one in [*failed.items()] if step.name in one.uses]
        return found

    def _scan_in(self, delay_ns: int) -> None:
        self._due_ns = self._agenda.now_ns + delay_ns
        self._agenda.wake_at(self, self._due_ns)
