"""Changes the log settings of every process while the server runs."""

from collections.abc import Callable

from shoal.ipc.messages.workers import LoggingChanged
from shoal.log.settings import LogChange, LogSettings
from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.events import ApplyLogging
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.peers import PeerTable


class LogControl:
    """Carries out `ChangeLogging`. The settings are the flags plus every change made since."""

    def __init__(
        self, flags: LogSettings, catalog: CatalogPublisher, outbox: Outbox, peers: PeerTable
    ) -> None:
        self._flags = flags
        self._outbox = outbox
        self._peers = peers
        self._catalog = catalog

    def change(self, change: LogChange, finish: Callable[[LogSettings], None]) -> None:
        """Apply a change, and call `finish` with the settings once every frontend has them.

        Workers need not be waited for: each reads the change before any batch that is sent after
        it. An empty change only reads the settings.
        """
        catalog, outbox = self._catalog, self._outbox
        all_changes = catalog.logging.then(change)
        settings = self._flags.changed(all_changes)
        if not change.given():
            finish(settings)
            return
        if all_changes != catalog.logging:
            catalog.publish_logging(all_changes)
            outbox.do(ApplyLogging(all_changes))
            for peer in self._peers.children():
                outbox.send(peer, LoggingChanged(all_changes))
        catalog.when_seen(lambda: finish(settings))
