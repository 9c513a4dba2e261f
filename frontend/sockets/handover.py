"""Reports the frontends' state to systemd, and carries idle connections across a restart.

Closing an idle keep-alive connection fails any request that its client is just then sending, and
HTTP has no way to warn the client. So a stopping frontend leaves such connections in systemd's
store of descriptors, and the next frontends adopt them. Meanwhile a request waits in the kernel.
"""

import mmap
import socket
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Final

from shoal.config.server.settings import Settings
from shoal.linux.systemd import Notifier, PassedSocket, extend_timeout_line

if TYPE_CHECKING:  # The scheduler imports this module too, and has no use for asyncio.
    from asyncio import BaseTransport

IDLE: Final = "idle"  # The name under which connections are stored.

_WAIT_S: Final = 2.0
_EXIT_MARGIN_S: Final = 5


class Handover:
    """Divides the stored connections among new frontends, and stores those of stopping ones.

    It is made in Gunicorn's arbiter, and each frontend gets a copy through the fork.
    """

    def __init__(
        self,
        settings: Settings,
        notifier: Notifier,
        passed: Sequence[PassedSocket],
        listeners: Iterable[socket.socket],
    ) -> None:
        self._settings = settings
        self._notifier = notifier
        self._activated = any(one.name != IDLE for one in passed)
        self._unclaimed: list[socket.socket] = []  # Stored connections that no frontend has yet.
        self._share: list[socket.socket] = []  # The share of the next frontend to be forked.
        self._forks_left = settings.frontend_count()
        self._stored = False
        self._service_stopping = mmap.mmap(-1, 1)  # A flag that the forks share.
        stored = [one.sock for one in passed if one.name == IDLE]
        addresses = {listener.getsockname()[:2] for listener in listeners}
        for sock in stored:
            host, port = sock.getsockname()[:2]
            if addresses & {(host, port), ("::" if ":" in host else "0.0.0.0", port)}:
                self._unclaimed.append(sock)
            else:  # The server no longer listens on this connection's address.
                sock.close()
        # Otherwise systemd's copies would keep the connections open after a frontend closes them.
        if stored:
            notifier.send("FDSTOREREMOVE=1", f"FDNAME={IDLE}", wait_s=_WAIT_S)

    def before_fork(self) -> None:
        """In the arbiter, set aside the next frontend's share of the stored connections."""
        count = len(self._unclaimed) // max(self._forks_left, 1)
        self._share, self._unclaimed = self._unclaimed[:count], self._unclaimed[count:]

    def after_fork(self) -> None:
        """In the arbiter, close its copies of the share that the new frontend now has."""
        _close(self._share)
        self._forks_left -= 1

    def stopping(self) -> None:
        """In the arbiter, tell systemd and the frontends that the whole service is stopping."""
        self._service_stopping[0] = True
        limit = extend_timeout_line(self._settings.exit_timeout_secs + _EXIT_MARGIN_S)
        self._notifier.send("STOPPING=1", "STATUS=Stopping", limit, wait_s=_WAIT_S)

    def frontend_started(self) -> None:
        """In a new frontend, close the others' shares. The last initial frontend reports ready."""
        _close(self._unclaimed)
        if self._forks_left == 1:
            count = self._settings.frontend_count()
            status = f"STATUS=Serving with {count} frontend{'' if count == 1 else 's'}"
            self._notifier.send("READY=1", status, wait_s=_WAIT_S)

    def adopt(self) -> list[socket.socket]:
        """Return this frontend's share of the connections that the previous frontends left."""
        share, self._share = self._share, []
        return share

    def leave(self, transports: Sequence["BaseTransport"]) -> None:
        """Store these connections with systemd. Nothing more may be read or written on them.

        Nothing is stored if only the frontends are being replaced, as on SIGHUP, because no new
        arbiter would collect the connections.
        """
        if self._activated and self._service_stopping[0] and transports:
            descriptors = [one.get_extra_info("socket").fileno() for one in transports]
            self._notifier.store(IDLE, descriptors, _WAIT_S)
            self._stored = True

    def flush(self) -> None:
        """Wait until systemd has taken the stored connections. Call it before exiting."""
        if self._stored:
            self._notifier.flush(_WAIT_S)


def _close(sockets: list[socket.socket]) -> None:
    while sockets:
        sockets.pop().close()
