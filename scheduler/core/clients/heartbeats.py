"""The scheduler's heartbeat to the frontends, and whether the server can take requests at all."""

from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.clients.frontend import frontends_in
from shoal.scheduler.core.events import CheckedUp
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.peers import PeerTable


class Heartbeats:
    """Sends the heartbeats, and makes the server unready while memory cannot be allocated."""

    def __init__(self, outbox: Outbox, peers: PeerTable, catalog: CatalogPublisher) -> None:
        self._outbox = outbox
        self._peers = peers
        self._catalog = catalog
        self._memory_error: str | None = None

    def checked_up(self, event: CheckedUp) -> None:
        """The shell has made its periodic check. Send heartbeats, and update the readiness."""
        error = event.shared_memory_error
        for frontend in frontends_in(self._peers):
            frontend.send_heartbeat()
            if error is None and frontend.allocation_error is not None:
                error = f"a frontend {frontend.allocation_error}"
        if error != self._memory_error:
            self._set_memory_error(error)

    def resumed(self) -> None:
        """The scheduler has stalled. Send a heartbeat now, since the regular one will be late."""
        for frontend in frontends_in(self._peers):
            frontend.send_heartbeat(counted=False)

    def responsive_share(self) -> float:
        """The fraction of connected frontends that answer heartbeats, or 1 if there are none."""
        responsive = [frontend.responsive for frontend in frontends_in(self._peers)]
        return sum(responsive) / len(responsive) if responsive else 1.0

    def _set_memory_error(self, error: str | None) -> None:
        if self._memory_error is not None:
            self._catalog.set_unready(self._memory_error, False)
        self._memory_error = error
        if error is None:
            self._outbox.info("shared memory can be allocated again")
        else:
            self._catalog.set_unready(error, True)
            self._outbox.error(f"{error}; the server is not ready until that has passed")
