"""Holds the logging settings, and tells every process of a change."""

from collections.abc import Callable

from shoal.ipc.messages.workers import LoggingChanged
from shoal.log.settings import LogChange, LogSettings
from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.events import ApplyLogging
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.peers import PeerTable


class LogControl:
    def __init__(
        self, flags: LogSettings, catalog: CatalogPublisher, outbox: Outbox, peers: PeerTable
    ) -> None:
        self._flags = flags
        self._outbox = outbox
        self._peers = peers
        self._catalog = catalog

    def change(self, change: LogChange, finish: Callable[[LogSettings], None]) -> None:
        """Finishes once the frontends agree. A worker hears before any batch that follows."""
        catalog, outbox = self._catalog, self._outbox
        total = catalog.logging.then(change)
        settings = self._flags.changed(total)
        if not change.given():
            finish(settings)
            return
        if total != catalog.logging:
            catalog.publish_logging(total)
            outbox.do(ApplyLogging(total))
            for peer in self._peers.children():
                outbox.send(peer, LoggingChanged(total))
        catalog.when_seen(lambda: finish(settings))
