"""Once a second, checks the runtime folder and /dev/shm, and prompts the core's heartbeats."""

import os
import tempfile
from collections.abc import Callable
from typing import Final

from shoal.ipc.shm.segment_check import SHM_FOLDER, allocation_error
from shoal.scheduler.core.events import CheckedUp
from shoal.scheduler.shell.core_config import MIN_BUDGET_BYTES
from shoal.scheduler.shell.peers import Peers
from shoal.scheduler.shell.reactor import Reactor
from shoal.scheduler.shell.runtime_folder import RuntimeFolder

INTERVAL_S: Final = 1.0


class PeriodicCheck:
    """Repairs the runtime folder if it is damaged, and gives the core a `CheckedUp` event."""

    def __init__(
        self,
        folder: RuntimeFolder,
        peers: Peers,
        reactor: Reactor,
        unused_budget_bytes: Callable[[], int],
    ) -> None:
        self._folder = folder
        self._peers = peers
        self._reactor = reactor
        self._unused_budget_bytes = unused_budget_bytes
        reactor.call_later(INTERVAL_S, self._run)

    def _run(self) -> None:
        self._reactor.call_later(INTERVAL_S, self._run)
        if self._folder.needs_repair():
            self._peers.stop_listening()
            self._folder.repair()
            self._peers.listen(self._folder.listeners)
        self._peers.emit(CheckedUp(shared_memory_error(self._unused_budget_bytes())))


def shared_memory_error(unused_budget_bytes: int, folder: str = SHM_FOLDER) -> str | None:
    """Why no shared-memory segment can be created, or None if one can.

    It is no error if the server has filled the folder within its own budget. That is only overload.
    """
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            status = os.fstatvfs(file.fileno())
    except OSError as error:
        return f"cannot make a file in {folder}: {error.strerror}"
    if status.f_bavail * status.f_frsize < min(MIN_BUDGET_BYTES, unused_budget_bytes):
        return f"{folder} is full"
    return allocation_error(folder)
