"""Keeps every frontend's copy of the models and of the server's readiness up to date."""

from collections import deque
from collections.abc import Callable
from typing import Final

from msgspec import Struct

from shoal.ipc.messages.catalog import CatalogUpdate, ModelEntry
from shoal.ipc.reports.regions import Region
from shoal.ipc.reports.traces import TraceRules
from shoal.log.settings import LogChange
from shoal.scheduler.core.events import Peer
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.timers import SECOND_NS, Timers

# A frontend that is stuck for longer no longer holds up a reload. Requests that it then sends
# for a generation that has gone are refused.
SEEN_LIMIT_NS: Final = 10 * SECOND_NS

_ABSENT: Final = ModelEntry()


class _Waiter(Struct):
    epoch: int
    deadline_ns: int
    callback: Callable[[], None]


class CatalogPublisher:
    def __init__(
        self, strict_readiness: bool, limits: Limits, timers: Timers, outbox: Outbox
    ) -> None:
        self.logging = LogChange()
        self.regions: dict[str, Region] = {}
        self._changed_regions: dict[str, Region | None] = {}
        self._tracing: TraceRules = {}
        self._timers = timers
        self._outbox = outbox
        self._secret = limits.cache_secret
        self._strict = strict_readiness
        self._epoch = 0
        self._promised_epoch = 0  # To a waiter. It is sent even if the news is taken back.
        self._entries: dict[str, ModelEntry] = {}
        self._changed: dict[str, ModelEntry] = {}
        self._unready_causes = {"starting"}
        self._unhealthy: set[str] = set()
        self._accepting = True
        self._sent_flags = (False, True)
        self._seen: dict[Peer, int] = {}
        self._waiters: deque[_Waiter] = deque()

    def publish(self, name: str, entry: ModelEntry, healthy: bool) -> None:
        if entry != self._entries.get(name, _ABSENT):
            self._entries[name] = self._changed[name] = entry
            if entry == _ABSENT:
                del self._entries[name]
        (self._unhealthy.discard if healthy else self._unhealthy.add)(name)
        self._timers.wake(self)

    def publish_logging(self, change: LogChange) -> None:
        self.logging = change
        self._promised_epoch = self._epoch + 1
        self._timers.wake(self)

    def publish_tracing(self, rules: TraceRules) -> None:
        self._tracing = rules
        self._promised_epoch = self._epoch + 1
        self._timers.wake(self)

    def publish_region(self, name: str, region: Region | None) -> None:
        self._changed_regions[name] = region
        if region is None:
            del self.regions[name]
        else:
            self.regions[name] = region
        self._promised_epoch = self._epoch + 1
        self._timers.wake(self)

    def set_unready(self, cause: str, applies: bool) -> None:
        """The server is not ready while any cause applies."""
        (self._unready_causes.add if applies else self._unready_causes.discard)(cause)
        if cause == "starting":  # That is news even if the server stays unready.
            self._promised_epoch = self._epoch + 1
        self._timers.wake(self)

    @property
    def frontends(self) -> int:
        return len(self._seen)

    def unready_reasons(self) -> list[str]:
        """Why the server is not ready. Without a frontend, nothing would say that it is."""
        found = sorted(self._unready_causes)
        if self._strict and "starting" not in found:
            found += [f"model {name!r} is not ready" for name in sorted(self._unhealthy)]
        return found if self._seen else [*found, "no frontend is connected"]

    def stop_accepting(self) -> None:
        self._accepting = False
        self._timers.wake(self)

    def when_seen(self, callback: Callable[[], None]) -> None:
        """Call back, in order, once every frontend has seen all that was published so far."""
        epoch = self._promised_epoch = max(self._promised_epoch, self._epoch + self._has_news())
        self._waiters.append(_Waiter(epoch, self._timers.now_ns + SEEN_LIMIT_NS, callback))
        self._timers.wake(self)

    def join(self, peer: Peer) -> None:
        self._seen[peer] = -1
        update = self._update(dict(self._entries), dict(self.regions), self._secret)
        self._outbox.send(peer, update)

    def seen(self, peer: Peer, epoch: int) -> None:
        self._seen[peer] = epoch
        self._timers.wake(self)

    def leave(self, peer: Peer) -> None:
        del self._seen[peer]
        self._timers.wake(self)

    def advance(self, now_ns: int) -> None:
        waiters = self._waiters
        if self._has_news() or self._promised_epoch > self._epoch:
            self._epoch += 1
            self._sent_flags = self._flags()
            update = self._update(self._changed, self._changed_regions)
            self._changed, self._changed_regions = {}, {}
            for peer in self._seen:
                self._outbox.send(peer, update)
        seen_by_all = min(self._seen.values(), default=self._epoch)
        while waiters and (waiters[0].epoch <= seen_by_all or waiters[0].deadline_ns <= now_ns):
            waiters.popleft().callback()
        if waiters:
            self._timers.wake_at(self, waiters[0].deadline_ns)

    def _update(
        self, entries: dict[str, ModelEntry], regions: dict[str, Region | None], secret: bytes = b""
    ) -> CatalogUpdate:
        update = CatalogUpdate(self._epoch, *self._sent_flags, entries, secret)
        update.logging = self.logging
        update.tracing = self._tracing
        update.starting = "starting" in self._unready_causes
        update.regions = regions
        return update

    def _flags(self) -> tuple[bool, bool]:
        ready = not self._unready_causes and not (self._strict and self._unhealthy)
        return ready, self._accepting

    def _has_news(self) -> bool:
        return bool(self._changed) or self._flags() != self._sent_flags
