"""Makes overlapping loads and unloads of one model take turns, so that none cancels another.

Which models a request touches is known only after its scan, because an ensemble brings its steps.
So a request is scanned first. If one of its models is still changing, the request waits here,
without any effect on the models, and starts again with a new scan when its turn comes.
"""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from shoal.errors import Code
from shoal.ipc.messages.base import Failure
from shoal.scheduler.core.control.scans import (
    MAX_WAITING_SCANS,
    MAX_WAITING_UPLOAD_BYTES,
    TOO_MANY_REQUESTS,
)
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.timers import Timers


class ControlRequest(Struct, eq=False):
    """A load or an unload. `RepositoryApi` makes it, and the queue writes the last two fields."""

    name: str  # The model that the request names.
    restart: Callable[[], None]  # Starts the request from the beginning, with a new scan.
    fail: Callable[[Failure], None]  # Answers the request with an error.
    size_bytes: int = 0  # The size of its uploaded files.
    is_load: bool = True
    models: frozenset[str] = frozenset()  # All the models that its last scan found it to touch.
    is_scanning: bool = False  # True once it has been restarted. It keeps its place meanwhile.


class ControlQueue:
    """The loads and unloads that wait for a change to one of their models to end."""

    def __init__(self, timers: Timers, models: Mapping[str, ModelLifecycle]) -> None:
        self._timers = timers
        self._models = models
        self._waiting: list[ControlRequest] = []  # Oldest first.

    def admit(self, request: ControlRequest, models: Iterable[str]) -> bool:
        """Return whether a request that has just been scanned may go ahead. If not, queue it."""
        request.models = frozenset(models)
        position = self._waiting.index(request) if request in self._waiting else None
        claimed = {name for one in self._waiting[:position] for name in one.models}
        if self._may_go_ahead(request, claimed):
            self.leave(request)
            return True
        self.enqueue(request, request.models)
        return False

    def enqueue(self, request: ControlRequest, models: Iterable[str]) -> None:
        """Restart the request when these models are free, ahead of later requests for them."""
        request.models, request.is_scanning = frozenset(models), False
        if request not in self._waiting:
            size_bytes = sum(one.size_bytes for one in self._waiting)
            if len(self._waiting) >= MAX_WAITING_SCANS or size_bytes >= MAX_WAITING_UPLOAD_BYTES:
                request.fail(TOO_MANY_REQUESTS)
                return
            self._waiting.append(request)
        self.review()

    def leave(self, request: ControlRequest) -> None:
        if request in self._waiting:
            self._waiting.remove(request)
            self.review()

    def cancel_loads_of(self, name: str) -> None:
        """Fail the waiting loads of a model that an operator has unloaded, so none undoes that."""
        failure = Failure(f"failed to load {name!r}: the load was cancelled", Code.INVALID_ARG)
        self._fail([one for one in self._waiting if one.name == name and one.is_load], failure)

    def fail_all(self, failure: Failure) -> None:
        self._fail(list(self._waiting), failure)

    def review(self) -> None:
        """Check in this turn whether a waiting request may go ahead, after a model has changed."""
        if self._waiting:
            self._timers.wake(self)

    def advance(self, now_ns: int) -> None:
        claimed: set[str] = set()
        for request in list(self._waiting):
            if not request.is_scanning and self._may_go_ahead(request, claimed):
                request.is_scanning = True
                request.restart()
            claimed |= request.models

    def _fail(self, requests: list[ControlRequest], failure: Failure) -> None:
        for request in requests:
            if not request.is_scanning:  # Otherwise it is answered after its scan.
                self.leave(request)
                request.fail(failure)

    def _may_go_ahead(self, request: ControlRequest, claimed: set[str]) -> bool:
        """`claimed` has the models that older waiting requests will change."""
        return claimed.isdisjoint(request.models) and not any(
            map(self._is_changing, request.models)
        )

    def _is_changing(self, name: str) -> bool:
        """Whether the model has an order that has not ended.

        A rollout does not count, because it may last for hours, and a further change ends it.
        """
        model = self._models.get(name)
        if model is None:
            return False
        return bool(model.staged_orders) or (
            model.switch is not None and not model.switch.is_rollout
        )
