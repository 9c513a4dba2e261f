"""The scheduler's heartbeat to the frontends, and whether the server can take requests at all."""

from collections.abc import Iterator

from shoal.scheduler.core.catalog import Catalog
from shoal.scheduler.core.clients import Frontend
from shoal.scheduler.core.events import CheckedUp
from shoal.scheduler.core.services import Services


class Vitals:
    def __init__(self, services: Services, catalog: Catalog) -> None:
        self._services = services
        self._catalog = catalog
        self._memory_error: str | None = None

    def checked_up(self, event: CheckedUp) -> None:
        error = event.shared_memory_error
        for frontend in self._frontends():
            frontend.send_heartbeat()
            if error is None and frontend.allocation_error is not None:
                error = f"a frontend {frontend.allocation_error}"
        if error != self._memory_error:
            self._set_memory_error(error)

    def resumed(self) -> None:
        """The next heartbeat is late by the stall, and the frontends should not wait for it."""
        for frontend in self._frontends():
            frontend.send_heartbeat(counted=False)

    def responsive_share(self) -> float:
        """Of the frontends that are connected, those that answer heartbeats. 1 if there is none."""
        answers = [frontend.responsive for frontend in self._frontends()]
        return sum(answers) / len(answers) if answers else 1.0

    def _frontends(self) -> Iterator[Frontend]:
        return (peer for peer in self._services.peers.values() if isinstance(peer, Frontend))

    def _set_memory_error(self, error: str | None) -> None:
        if self._memory_error is not None:
            self._catalog.hinder(self._memory_error, False)
        self._memory_error = error
        if error is None:
            self._services.outbox.info("shared memory can be allocated again")
        else:
            self._catalog.hinder(error, True)
            self._services.outbox.error(f"{error}; the server is not ready until that has passed")
