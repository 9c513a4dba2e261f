"""The runtime folder, which holds the sockets by which frontends and commands find the scheduler.

Whoever can write to the folder could pose as the scheduler, so both sides check that it is private.
"""

import os
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError

FRONTEND_SOCKET: Final = "frontends.sock"
CONTROL_SOCKET: Final = "control.sock"

_CREDENTIALS: Final = struct.Struct("iII")


def default_parent() -> Path:
    """Return the folder that holds the default runtime folders, one for each HTTP port."""
    if in_session := _session_parent():
        with suppress(OSError):  # The variable outlives a logout, and survives `su`.
            if in_session.parent.stat().st_uid == os.geteuid():
                return in_session
    return _tmp_parent()


def is_default_parent(folder: Path) -> bool:
    """Whether `folder` is the default parent now, or would be after a login or a logout."""
    return folder in (_session_parent(), _tmp_parent())


def current_location(folder: Path) -> Path:
    """Return where a runtime folder is now. It moves to /tmp if a logout removes its parent."""
    return default_parent() / folder.name if folder.parent == _session_parent() else folder


def _session_parent() -> Path | None:
    session = os.environ.get("XDG_RUNTIME_DIR")
    return Path(session, "shoal") if session else None


def _tmp_parent() -> Path:
    return Path(f"/tmp/shoal-{os.geteuid()}")


def runtime_folder(settings: Settings) -> Path:
    if settings.runtime_dir:
        return Path(settings.runtime_dir)
    return default_parent() / str(settings.http_port)


def require_private(folder: Path, as_owner: bool = False) -> None:
    """Refuse a folder in which another user could replace the sockets.

    The folder must belong to this user, and be writable by nobody else. Root may use another
    user's folder, such as a service's, unless `as_owner` is true. No symbolic link on the way to it
    may belong to a third user. The default parent may not be a link at all, and must be this user's
    even for root, because anybody could have created it in /tmp first.
    """
    if folder in (default_parent(), _tmp_parent()):
        status = folder.lstat()
        ours = os.geteuid() == status.st_uid
    else:
        if folder.parent in (default_parent(), _tmp_parent()):
            require_private(folder.parent)
        status = folder.stat()
        ours = os.geteuid() == status.st_uid or (os.geteuid() == 0 and not as_owner)
        for step in (folder.absolute(), *folder.absolute().parents):
            if step.is_symlink() and step.lstat().st_uid not in (status.st_uid, 0):
                ours = False
    if not ours or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise ShoalError(
            f"the runtime folder {folder} is not private to this user; "
            "fix its owner and mode, or name another with --runtime-dir"
        )


@contextmanager
def socket_address(folder: Path, name: str) -> Iterator[str]:
    """Yield an address that is short enough for a Unix socket, however deep the folder is."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def connect(folder: Path, name: str, limit_s: float) -> socket.socket:
    """Connect to a socket in the runtime folder, and check which user is listening on it."""
    require_private(folder)
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        sock.settimeout(limit_s)
        with socket_address(folder, name) as address:
            sock.connect(address)
        # The folder may have been swapped since it was checked.
        uid = peer_credentials(sock)[1]
        if uid not in (os.geteuid(), 0) and (os.geteuid() != 0 or uid != folder.stat().st_uid):
            raise ShoalError(f"user {uid} is listening in the runtime folder {folder}")
    except (OSError, ShoalError):
        sock.close()
        raise
    return sock


def peer_credentials(sock: socket.socket) -> tuple[int, int]:
    """Return the pid and the uid at the other end of a Unix socket, as the kernel knows them."""
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return pid, uid
