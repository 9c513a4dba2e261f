"""Stopping: turn unready, serve on for a while, finish what was accepted, finalize, exit."""

from enum import IntEnum, auto
from typing import Final

from shoal.scheduler.core.agenda import MILLISECOND_NS, NEVER, SECOND_NS
from shoal.scheduler.core.catalog import Catalog
from shoal.scheduler.core.clients import Frontend
from shoal.scheduler.core.control import STOPPING, Control
from shoal.scheduler.core.events import Exit, StopFrontends
from shoal.scheduler.core.services import Services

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
    def __init__(self, control: Control, catalog: Catalog, services: Services) -> None:
        self._control = control
        self._catalog = catalog
        self._services = services
        self._agenda = services.agenda
        self._stage = _Stage.RUNNING
        self._close_ns = self._give_up_ns = self._exit_ns = NEVER

    def signalled(self, drain: bool) -> None:
        """Begin. While draining, a signal that asks for no drain cuts it short."""
        now_ns = self._agenda.now_ns
        if self._stage is _Stage.RUNNING:
            self._services.outbox.info("stopping")
            self._stage = _Stage.DRAINING
            self._close_ns = now_ns + self._services.limits.drain_ns
            self._catalog.hinder("stopping", True)
            self._control.on_change = lambda: self._agenda.wake(self)
        elif self._stage > _Stage.DRAINING and not drain:  # A second Ctrl-C.
            self._give_up_ns = now_ns
            self._exit_ns = min(self._exit_ns, now_ns + SECOND_NS)
        if not drain:
            self._close_ns = now_ns
        self._agenda.wake(self)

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
            self._services.outbox.do(Exit())
        elif self._stage is _Stage.DRAINING:
            self._agenda.wake_at(self, self._close_ns)
        elif self._stage is not _Stage.OVER:
            self._agenda.wake_at(self, min(self._give_up_ns, self._exit_ns))

    def _close(self, now_ns: int) -> None:
        self._stage = _Stage.CLOSING
        limit_ns = self._services.limits.exit_timeout_ns
        reserve_ns = min(int(limit_ns * _RESERVE_SHARE), _MAX_RESERVE_NS)
        self._give_up_ns = now_ns + limit_ns - reserve_ns
        self._exit_ns = now_ns + limit_ns - reserve_ns // 3
        self._control.close()
        for model in self._control.models.values():
            model.wind_down()
        self._services.outbox.do(StopFrontends())

    def _begin_emptying(self) -> None:
        self._stage = max(self._stage, _Stage.EMPTYING)
        self._agenda.wake(self)

    def _empty(self, now_ns: int) -> bool:
        """Unload the models once no client waits. Return whether nothing is left."""
        peers = self._services.peers.values()
        if any(isinstance(peer, Frontend) and peer.waiting for peer in peers):
            self._agenda.wake_at(self, now_ns + _POLL_NS)  # Its request may yet call any model.
            return False
        models = self._control.models.values()
        for model in models:
            if model.switch is not None:
                model.switch.cancel(STOPPING)
            if model.serving or model.required:
                model.unload()
        if any(model.generations() for model in models):
            return False
        if len(self._services.ledger):  # To read a reply, a frontend may yet ask for its segment.
            self._agenda.wake_at(self, now_ns + _POLL_NS)
            return False
        return True

    def _give_up(self) -> None:
        self._give_up_ns = NEVER
        self._services.outbox.warning("out of time to stop: failing any requests that are left")
        for model in self._control.models.values():
            model.abort(STOPPING)
