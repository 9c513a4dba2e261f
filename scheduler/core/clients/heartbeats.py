"""The scheduler's heartbeat to the frontends, and whether the server can take requests at all."""

from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.clients.frontend import frontends_in
from shoal.scheduler.core.events import CheckedUp
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.peers import PeerTable


class Heartbeats:
    def __init__(self, outbox: Outbox, peers: PeerTable, catalog: CatalogPublisher) -> None:
        self._outbox = outbox
        self._peers = peers
        self._catalog = catalog
        self._memory_error: str | None = None

    def checked_up(self, event: CheckedUp) -> None:
        error = event.shared_memory_error
        for frontend in frontends_in(self._peers):
            frontend.send_heartbeat()
            if error is None and frontend.allocation_error is not None:
                error = f"a frontend {frontend.allocation_error}"
        if error != self._memory_error:
            self._set_memory_error(error)

    def resumed(self) -> None:
        """The next heartbeat is late by the stall, and the frontends should not wait for it."""
        for frontend in frontends_in(self._peers):
            frontend.send_heartbeat(counted=False)

    def responsive_share(self) -> float:
        """Of the frontends that are connected, those that answer heartbeats. 1 if there is none."""
        answers = [frontend.responsive for frontend in frontends_in(self._peers)]
        return sum(answers) / len(answers) if answers else 1.0

    def _set_memory_error(self, error: str | None) -> None:
        if self._memory_error is not None:
            self._catalog.set_unready(self._memory_error, False)
        self._memory_error = error
        if error is None:
            self._outbox.info("shared memory can be allocated again")
        else:
            self._catalog.set_unready(error, True)
            self._outbox.error(f"{error}; the server is not ready until that has passed")
