"""Stops the server without dropping a request that it has accepted, within a time limit."""

from collections.abc import Mapping
from enum import IntEnum, auto
from typing import Final

from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.clients.frontend import frontends_in
from shoal.scheduler.core.control.models import STOPPING, ModelControl
from shoal.scheduler.core.control.registry import ModelRegistry
from shoal.scheduler.core.control.repository_api import RepositoryApi
from shoal.scheduler.core.events import Exit, StopFrontends
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.peers import PeerTable
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER, SECOND_NS, Timers

# The last part of `--exit-timeout-secs` is reserved for failing the requests that are left, and for
# the workers to exit.
_RESERVE_SHARE: Final = 0.15
_MAX_RESERVE_NS: Final = 3 * SECOND_NS
# How often to check whether any request is left. With polling, the request path needs no code for
# shutdown.
_POLL_NS: Final = 5 * MILLISECOND_NS


class _ShutdownStage(IntEnum):
    """The stages of a stop, in the order that they come."""

    RUNNING = auto()
    DRAINING = auto()  # The server reports that it is not ready, but serves as before.
    CLOSING = auto()  # The frontends finish what they have accepted.
    EMPTYING = auto()  # No more requests can come. Queues empty, and workers finalize.
    EXITED = auto()


class Shutdown:
    """Takes the server through the stages of a stop, and ends with the effect `Exit`."""

    def __init__(
        self,
        control: ModelControl,
        repository_api: RepositoryApi,
        registry: ModelRegistry,
        catalog: CatalogPublisher,
        limits: Limits,
        timers: Timers,
        outbox: Outbox,
        peers: PeerTable,
        ledger: Ledger,
        models: Mapping[str, ModelLifecycle],
    ) -> None:
        self._control = control
        self._repository_api = repository_api
        self._registry = registry
        self._catalog = catalog
        self._models = models
        self._limits = limits
        self._outbox = outbox
        self._peers = peers
        self._ledger = ledger
        self._timers = timers
        self._stage = _ShutdownStage.RUNNING
        self._close_ns = NEVER  # When the drain ends, and the frontends stop accepting.
        self._give_up_ns = NEVER  # When the requests that are still left are failed.
        self._exit_ns = NEVER  # When the scheduler exits, whatever is left.

    def signalled(self, drain: bool) -> None:
        """Begin to stop, or hurry a stop that has begun.

        SIGTERM has `drain` set, and Ctrl-C does not. Ctrl-C skips the drain. After the drain, it
        fails the requests that are left.
        """
        now_ns = self._timers.now_ns
        if self._stage is _ShutdownStage.RUNNING:
            self._outbox.info("stopping")
            self._stage = _ShutdownStage.DRAINING
            self._close_ns = now_ns + self._limits.drain_ns
            self._catalog.set_unready("stopping", True)
            self._registry.watch(lambda model: self._timers.wake(self))
        elif self._stage > _ShutdownStage.DRAINING and not drain:  # A second Ctrl-C.
            self._give_up_ns = now_ns
            self._exit_ns = min(self._exit_ns, now_ns + SECOND_NS)
        if not drain:
            self._close_ns = now_ns
        self._timers.wake(self)

    def frontends_stopped(self) -> None:
        """Go on once the frontends that the scheduler started have exited."""
        self._catalog.stop_accepting()  # This tells the frontends that run as another service.
        self._catalog.when_seen(self._begin_emptying)

    def advance(self, now_ns: int) -> None:
        if self._stage is _ShutdownStage.DRAINING and now_ns >= self._close_ns:
            self._close(now_ns)
        if now_ns >= self._give_up_ns:
            self._give_up()
        finished = self._stage is _ShutdownStage.EMPTYING and self._unload_when_idle(now_ns)
        if self._stage is not _ShutdownStage.EXITED and (finished or now_ns >= self._exit_ns):
            self._stage = _ShutdownStage.EXITED
            self._outbox.do(Exit())
        elif self._stage is _ShutdownStage.DRAINING:
            self._timers.wake_at(self, self._close_ns)
        elif self._stage is not _ShutdownStage.EXITED:
            self._timers.wake_at(self, min(self._give_up_ns, self._exit_ns))

    def _close(self, now_ns: int) -> None:
        self._stage = _ShutdownStage.CLOSING
        limit_ns = self._limits.exit_timeout_ns
        reserve_ns = min(int(limit_ns * _RESERVE_SHARE), _MAX_RESERVE_NS)
        self._give_up_ns = now_ns + limit_ns - reserve_ns
        self._exit_ns = now_ns + limit_ns - reserve_ns // 3
        self._repository_api.close()
        self._control.close()
        for model in self._models.values():
            model.server_stopping()
        self._outbox.do(StopFrontends())

    def _begin_emptying(self) -> None:
        self._stage = max(self._stage, _ShutdownStage.EMPTYING)
        self._timers.wake(self)

    def _unload_when_idle(self, now_ns: int) -> bool:
        """Unload the models once no client waits. Return whether nothing is left."""
        if any(frontend.waiting for frontend in frontends_in(self._peers)):
            self._timers.wake_at(self, now_ns + _POLL_NS)  # A request may still call any model.
            return False
        models = self._models.values()
        for model in models:
            model.cancel_switch(STOPPING)
            if model.serving or model.required_for_readiness:
                model.unload()
        if any(model.generations() for model in models):
            return False
        if len(self._ledger):  # A frontend may still ask for a segment, to read a reply in it.
            self._timers.wake_at(self, now_ns + _POLL_NS)
            return False
        return True

    def _give_up(self) -> None:
        self._give_up_ns = NEVER
        self._outbox.warning("out of time to stop: failing any requests that are left")
        for model in self._models.values():
            model.abort(STOPPING)
