"""The frontends as a systemd service: their state, and idle connections across a restart.

To close an idle keep-alive connection is to fail the request that its client is just then sending,
and HTTP has no way to warn it. So a stopping frontend leaves such connections in systemd's store
of descriptors, and the next frontends carry on with them. A request waits in the kernel meanwhile.
"""

import mmap
import socket
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Final

from shoal.config.server.settings import Settings
from shoal.linux.systemd import Notifier, Passed, extension

if TYPE_CHECKING:  # The scheduler imports this module too, and has no use for asyncio.
    from asyncio import BaseTransport

IDLE: Final = "idle"  # The name under which connections are stored.

_WAIT_S: Final = 2.0
_EXIT_MARGIN_S: Final = 5


class Handover:
    """Made in Gunicorn's arbiter. Each frontend has a copy of it, from the fork."""

    def __init__(
        self,
        settings: Settings,
        notifier: Notifier,
        passed: Sequence[Passed],
        listeners: Iterable[socket.socket],
    ) -> None:
        self._settings = settings
        self._notifier = notifier
        self._activated = any(one.name != IDLE for one in passed)
        self._unclaimed: list[socket.socket] = []
        self._share: list[socket.socket] = []
        self._forks_left = settings.frontend_count()
        self._stored = False
        self._service_stopping = mmap.mmap(-1, 1)  # A flag that the forks share.
        stored = [one.sock for one in passed if one.name == IDLE]
        places = {listener.getsockname()[:2] for listener in listeners}
        for sock in stored:
            host, port = sock.getsockname()[:2]
            if places & {(host, port), ("::" if ":" in host else "0.0.0.0", port)}:
                self._unclaimed.append(sock)
            else:  # Its client could not connect any more.
                sock.close()
        if stored:  # Or systemd's copies would keep them open when we close ours.
            notifier.send("FDSTOREREMOVE=1", f"FDNAME={IDLE}", wait_s=_WAIT_S)

    def before_fork(self) -> None:
        count = len(self._unclaimed) // max(self._forks_left, 1)
        self._share, self._unclaimed = self._unclaimed[:count], self._unclaimed[count:]

    def after_fork(self) -> None:
        """In the arbiter."""
        _close(self._share)
        self._forks_left -= 1

    def stopping(self) -> None:
        self._service_stopping[0] = True
        limit = extension(self._settings.exit_timeout_secs + _EXIT_MARGIN_S)
        self._notifier.send("STOPPING=1", "STATUS=Stopping", limit, wait_s=_WAIT_S)

    def frontend_started(self, adopts: bool) -> None:
        """In a frontend. The last of the first ones to be forked speaks for them all."""
        _close(self._unclaimed)
        if not adopts:
            _close(self._share)
        if self._forks_left == 1:
            count = self._settings.frontend_count()
            status = f"STATUS=Serving with {count} frontend{'' if count == 1 else 's'}"
            self._notifier.send("READY=1", status, wait_s=_WAIT_S)

    def adopt(self) -> list[socket.socket]:
        """This frontend's share of the connections that the last ones left."""
        share, self._share = self._share, []
        return share

    def leave(self, transports: Sequence["BaseTransport"]) -> None:
        """Store copies of these connections, of which nothing more may be read or written.

        Not if this frontend alone is replaced, as on SIGHUP: nobody would come for them.
        """
        if self._activated and self._service_stopping[0] and transports:
            descriptors = [one.get_extra_info("socket").fileno() for one in transports]
            self._notifier.store(IDLE, descriptors, _WAIT_S)
            self._stored = True

    def flush(self) -> None:
        """Call before exiting."""
        if self._stored:
            self._notifier.flush(_WAIT_S)


def _close(sockets: list[socket.socket]) -> None:
    while sockets:
        sockets.pop().close()
