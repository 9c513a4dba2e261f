"""Holds the logging settings, and tells every process of a change."""

from collections.abc import Callable

from shoal.ipc.messages.workers import LoggingChanged
from shoal.log.settings import LogChange, LogSettings
from shoal.scheduler.core.catalog import Catalog
from shoal.scheduler.core.events import ApplyLogging
from shoal.scheduler.core.services import Services


class LogControl:
    def __init__(self, services: Services, catalog: Catalog) -> None:
        self.flags = LogSettings()
        self._services = services
        self._catalog = catalog

    def change(self, change: LogChange, finish: Callable[[LogSettings], None]) -> None:
        """Finishes once the frontends agree. A worker hears before any batch that follows."""
        catalog, outbox = self._catalog, self._services.outbox
        total = catalog.logging.then(change)
        settings = self.flags.changed(total)
        if not change.given():
            finish(settings)
            return
        if total != catalog.logging:
            catalog.publish_logging(total)
            outbox.do(ApplyLogging(total))
            for peer in self._services.peers:
                if peer > 0:  # The workers and the GPU monitor.
                    outbox.send(peer, LoggingChanged(total))
        catalog.when_seen(lambda: finish(settings))
