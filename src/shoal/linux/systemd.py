"""What systemd gives a service in its environment: sockets, and an address for notifications.

The variables are removed as they are read, so that no child takes them for its own. The protocols
are a few lines each, and their Python bindings need libsystemd and a compiler.
"""

import logging
import os
import select
import socket
import struct
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from shoal.errors import ShoalError

logger = logging.getLogger(__name__)

_FIRST_DESCRIPTOR: Final = 3
_DESCRIPTORS_PER_MESSAGE: Final = 128  # The kernel's limit is 253.


class PassedSocket(Struct, frozen=True):
    """A socket that systemd passed to this process, and its name in LISTEN_FDNAMES."""

    name: str
    sock: socket.socket


def take_sockets() -> list[PassedSocket]:
    """Return the sockets of socket activation, and any that the service's last run stored."""
    pid, count, names = _take("LISTEN_PID"), _take("LISTEN_FDS"), _take("LISTEN_FDNAMES")
    _take("LISTEN_PIDFDID")
    if _number(pid) != os.getpid():
        return []
    named = dict(enumerate(names.split(":")))
    passed = []
    for index in range(_number(count)):
        descriptor = _FIRST_DESCRIPTOR + index
        try:
            sock = socket.socket(fileno=descriptor)
        except OSError as error:
            raise ShoalError(
                f"LISTEN_FDS promises a socket as descriptor {descriptor}: {error.strerror}"
            ) from error
        sock.set_inheritable(False)
        passed.append(PassedSocket(named.get(index, ""), sock))
    return passed


class Notifier:
    """Sends systemd the messages of sd_notify. A failure is logged, and never raised."""

    def __init__(self, address: str, watchdog_s: float = 0) -> None:
        self.watchdog_s = watchdog_s  # The period of the service's watchdog. 0 if it has none.
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._failure_logged = False

    def send(self, *lines: str, descriptors: Sequence[int] = (), wait_s: float = 0) -> bool:
        """Send lines of `NAME=value`, with line breaks escaped. Return whether they were queued."""
        text = "\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines)
        rights = struct.pack(f"{len(descriptors)}i", *descriptors)
        extras = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if descriptors else []
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.settimeout(wait_s)
                sock.connect(self._address)
                sock.sendmsg([text.encode()], extras)
        except OSError as error:
            if not self._failure_logged:
                logger.warning("cannot notify systemd: %s", error)
            self._failure_logged = True
            return False
        self._failure_logged = False
        return True

    def store(self, name: str, descriptors: Sequence[int], wait_s: float) -> None:
        """Have systemd keep copies of these descriptors for the service's next run."""
        for start in range(0, len(descriptors), _DESCRIPTORS_PER_MESSAGE):
            some = descriptors[start : start + _DESCRIPTORS_PER_MESSAGE]
            if not self.send("FDSTORE=1", f"FDNAME={name}", descriptors=some, wait_s=wait_s):
                return

    def flush(self, wait_s: float) -> None:
        """Wait until systemd has read all that was sent. It ignores a sender that has exited."""
        reading, writing = os.pipe()
        sent = self.send("BARRIER=1", descriptors=[writing], wait_s=wait_s)
        os.close(writing)
        if sent:
            poll = select.poll()
            poll.register(reading, select.POLLHUP)
            poll.poll(wait_s * 1000)
        os.close(reading)


def take_notifier() -> Notifier | None:
    """Return a notifier if this process is a service of `Type=notify`, or else None."""
    address, pid, period_us = _take("NOTIFY_SOCKET"), _take("WATCHDOG_PID"), _take("WATCHDOG_USEC")
    if not address:
        return None
    watched = not pid or _number(pid) == os.getpid()
    return Notifier(address, _number(period_us) / 1e6 if watched else 0)


def extend_timeout_line(seconds: float) -> str:
    """Return the line that moves the timeout of a start, reload or stop to this long from now."""
    return f"EXTEND_TIMEOUT_USEC={int(seconds * 1e6)}"


def _take(variable: str) -> str:
    return os.environ.pop(variable, "")


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0
