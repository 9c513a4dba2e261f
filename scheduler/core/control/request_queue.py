"""Makes overlapping loads and unloads of one model take turns, so that none cancels another.

Which models a request touches is known only after its scan, because an ensemble brings its steps.
So a request is scanned first. If one of its models is still changing, the request waits here,
without any effect on the models, and starts again with a new scan when its turn comes.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Final

from msgspec import Struct

from shoal.errors import Code
from shoal.ipc.messages.base import Failure
from shoal.scheduler.core.control.scans import MAX_WAITING_SCANS, MAX_WAITING_UPLOAD_BYTES
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.timers import Timers

TOO_MANY: Final = Failure("too many repository requests are waiting", Code.UNAVAILABLE)


class ControlRequest(Struct, eq=False):
    name: str
    scan: Callable[[], None]  # Starts the request from the beginning.
    fail: Callable[[Failure], None]
    size_bytes: int = 0  # Of its uploaded files.
    is_load: bool = True
    models: frozenset[str] = frozenset()  # Those that its last scan found it to touch.
    is_scanning: bool = False


class ControlQueue:
    def __init__(self, timers: Timers, models: Mapping[str, ModelLifecycle]) -> None:
        self._timers = timers
        self._models = models
        self._waiting: list[ControlRequest] = []  # Oldest first.

    def take(self, request: ControlRequest, models: Iterable[str]) -> bool:
        """Whether a request that has just been scanned may go ahead. If not, it is made to wait."""
        request.models = frozenset(models)
        place = self._waiting.index(request) if request in self._waiting else None
        ahead = {name for one in self._waiting[:place] for name in one.models}
        if self._is_free(request, ahead):
            self.leave(request)
            return True
        self.wait(request, request.models)
        return False

    def wait(self, request: ControlRequest, models: Iterable[str]) -> None:
        """Have it scanned again when these models are free, ahead of later requests for them."""
        request.models, request.is_scanning = frozenset(models), False
        if request not in self._waiting:
            size_bytes = sum(one.size_bytes for one in self._waiting)
            if len(self._waiting) >= MAX_WAITING_SCANS or size_bytes >= MAX_WAITING_UPLOAD_BYTES:
                request.fail(TOO_MANY)
                return
            self._waiting.append(request)
        self.review()

    def leave(self, request: ControlRequest) -> None:
        if request in self._waiting:
            self._waiting.remove(request)
            self.review()

    def cancel_for(self, name: str) -> None:
        """An operator has unloaded the model, so the loads that came before must not follow."""
        failure = Failure(f"failed to load {name!r}: the load was cancelled", Code.INVALID_ARG)
        self._fail([one for one in self._waiting if one.name == name and one.is_load], failure)

    def fail_all(self, failure: Failure) -> None:
        self._fail(list(self._waiting), failure)

    def review(self) -> None:
        if self._waiting:
            self._timers.wake(self)

    def advance(self, now_ns: int) -> None:
        ahead: set[str] = set()
        for request in list(self._waiting):
            if not request.is_scanning and self._is_free(request, ahead):
                request.is_scanning = True
                request.scan()
            ahead |= request.models

    def _fail(self, requests: list[ControlRequest], failure: Failure) -> None:
        for request in requests:
            if not request.is_scanning:  # Otherwise it is answered after its scan.
                self.leave(request)
                request.fail(failure)

    def _is_free(self, request: ControlRequest, ahead: set[str]) -> bool:
        return ahead.isdisjoint(request.models) and not any(map(self._is_changing, request.models))

    def _is_changing(self, name: str) -> bool:
        """A rollout does not count: it may last for hours, and a further change ends it."""
        model = self._models.get(name)
        if model is None:
            return False
        return bool(model.staged) or (model.switch is not None and not model.switch.is_rollout)
