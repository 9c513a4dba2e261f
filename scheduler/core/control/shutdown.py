"""Stopping: turn unready, serve on for a while, finish what was accepted, finalize, exit."""

from collections.abc import Mapping
from enum import IntEnum, auto
from typing import Final

from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.clients.frontend import frontends_in
from shoal.scheduler.core.control.models import STOPPING, ModelControl
from shoal.scheduler.core.events import Exit, StopFrontends
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.peers import PeerTable
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER, SECOND_NS, Timers

# The end of `--exit-timeout-secs` is kept for failing what is left and for `finalize`.
_RESERVE_SHARE: Final = 0.15
_MAX_RESERVE_NS: Final = 3 * SECOND_NS
# What is left is polled, so that the request path need tell nobody when it has nothing to do.
_POLL_NS: Final = 5 * MILLISECOND_NS


class _Stage(IntEnum):
    RUNNING = auto()
    DRAINING = auto()  # Unready, but serving as before.
    CLOSING = auto()  # The frontends finish what they have accepted.
    EMPTYING = auto()  # No more requests can come. Queues empty, and workers finalize.
    OVER = auto()


class Shutdown:
    def __init__(
        self,
        control: ModelControl,
        catalog: CatalogPublisher,
        limits: Limits,
        timers: Timers,
        outbox: Outbox,
        peers: PeerTable,
        ledger: Ledger,
        models: Mapping[str, ModelLifecycle],
    ) -> None:
        self._control = control
        self._catalog = catalog
        self._models = models
        self._limits = limits
        self._outbox = outbox
        self._peers = peers
        self._ledger = ledger
        self._timers = timers
        self._stage = _Stage.RUNNING
        self._close_ns = self._give_up_ns = self._exit_ns = NEVER

    def signalled(self, drain: bool) -> None:
        """Begin. While draining, a signal that asks for no drain cuts it short."""
        now_ns = self._timers.now_ns
        if self._stage is _Stage.RUNNING:
            self._outbox.info("stopping")
            self._stage = _Stage.DRAINING
            self._close_ns = now_ns + self._limits.drain_ns
            self._catalog.set_unready("stopping", True)
            self._control.watch_models(lambda model: self._timers.wake(self))
        elif self._stage > _Stage.DRAINING and not drain:  # A second Ctrl-C.
            self._give_up_ns = now_ns
            self._exit_ns = min(self._exit_ns, now_ns + SECOND_NS)
        if not drain:
            self._close_ns = now_ns
        self._timers.wake(self)

    def frontends_stopped(self) -> None:
        self._catalog.stop_accepting()  # For frontends that the scheduler did not start.
        self._catalog.when_seen(self._begin_emptying)

    def advance(self, now_ns: int) -> None:
        if self._stage is _Stage.DRAINING and now_ns >= self._close_ns:
            self._close(now_ns)
        if now_ns >= self._give_up_ns:
            self._give_up()
        finished = self._stage is _Stage.EMPTYING and self._empty(now_ns)
        if self._stage is not _Stage.OVER and (finished or now_ns >= self._exit_ns):
            self._stage = _Stage.OVER
            self._outbox.do(Exit())
        elif self._stage is _Stage.DRAINING:
            self._timers.wake_at(self, self._close_ns)
        elif self._stage is not _Stage.OVER:
            self._timers.wake_at(self, min(self._give_up_ns, self._exit_ns))

    def _close(self, now_ns: int) -> None:
        self._stage = _Stage.CLOSING
        limit_ns = self._limits.exit_timeout_ns
        reserve_ns = min(int(limit_ns * _RESERVE_SHARE), _MAX_RESERVE_NS)
        self._give_up_ns = now_ns + limit_ns - reserve_ns
        self._exit_ns = now_ns + limit_ns - reserve_ns // 3
        self._control.close()
        for model in self._models.values():
            model.server_stopping()
        self._outbox.do(StopFrontends())

    def _begin_emptying(self) -> None:
        self._stage = max(self._stage, _Stage.EMPTYING)
        self._timers.wake(self)

    def _empty(self, now_ns: int) -> bool:
        """Unload the models once no client waits. Return whether nothing is left."""
        if any(frontend.waiting for frontend in frontends_in(self._peers)):
            self._timers.wake_at(self, now_ns + _POLL_NS)  # Its request may yet call any model.
            return False
        models = self._models.values()
        for model in models:
            model.cancel_switch(STOPPING)
            if model.serving or model.required:
                model.unload()
        if any(model.generations() for model in models):
            return False
        if len(self._ledger):  # To read a reply, a frontend may yet ask for its segment.
            self._timers.wake_at(self, now_ns + _POLL_NS)
            return False
        return True

    def _give_up(self) -> None:
        self._give_up_ns = NEVER
        self._outbox.warning("out of time to stop: failing any requests that are left")
        for model in self._models.values():
            model.abort(STOPPING)
