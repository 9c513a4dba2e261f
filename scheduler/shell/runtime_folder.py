"""Locks the scheduler's runtime folder and listens in it, and recreates it if it is removed.

Frontends and operators' commands find the scheduler through the sockets in this folder. By default
it is under $XDG_RUNTIME_DIR, which systemd removes when the user logs out.
"""

import fcntl
import logging
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from shoal.errors import ShoalError
from shoal.ipc import runtime

logger = logging.getLogger(__name__)

_Identity = tuple[int, int]  # A file's device and inode.


class FolderInUseError(ShoalError):
    """Another scheduler has locked the runtime folder."""


class RuntimeFolder:
    """A locked folder, with a socket in it for frontends and one for operators."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self.uploads = self._folder / "shoal-uploads"
        self._claim: _FolderClaim | None = _FolderClaim(folder)
        self._logged_error: str | None = None  # So that a lasting error is logged only once.

    @property
    def listeners(self) -> dict[str, socket.socket]:
        """The listening sockets by file name. Empty while the folder cannot be recreated."""
        return self._claim.listeners if self._claim else {}

    def needs_repair(self) -> bool:
        claim = self._claim
        if claim is None or not claim.is_intact():
            return True
        # A fallback folder is right only while the session's folder is missing. After the next
        # login, commands look in the session's folder again.
        return claim.folder not in (self._folder, runtime.current_location(self._folder))

    def repair(self) -> None:
        """Recreate the folder and its listeners. Connections that are already open continue."""
        self.close()
        try:
            self._claim = self._claim_again()
        except ShoalError as error:
            if error.message != self._logged_error:
                logger.error("no command or new frontend can reach this server: %s", error.message)
            self._logged_error = error.message
        else:
            logger.warning("the runtime folder was lost, and is made again: %s", self._claim.folder)
            self._logged_error = None

    def _claim_again(self) -> "_FolderClaim":
        try:
            return _FolderClaim(self._folder)
        # The session's folder is gone and only root can create it, so use the fallback that
        # commands also try.
        except ShoalError:
            return _FolderClaim(runtime.current_location(self._folder))

    def close(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.close()


@contextmanager
def claim_runtime_folder(folder: Path) -> Iterator[RuntimeFolder]:
    """Lock the folder and listen in it. Uploaded models are removed before and afterwards."""
    with closing(RuntimeFolder(folder)) as claimed:
        shutil.rmtree(claimed.uploads, ignore_errors=True)
        try:
            yield claimed
        finally:
            shutil.rmtree(claimed.uploads, ignore_errors=True)


class _FolderClaim:
    """The lock and the sockets of one folder, until `close`. Raises `ShoalError`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.listeners: dict[str, socket.socket] = {}
        self._identities: dict[Path, _Identity | None] = {}
        with ExitStack() as stack:
            try:
                self._lock(folder, stack)
                for name in (runtime.FRONTEND_SOCKET, runtime.CONTROL_SOCKET):
                    self._listen(name, stack)
            except BlockingIOError:
                raise FolderInUseError(
                    f"another scheduler is using {folder}; stop it, or give this one --runtime-dir"
                ) from None
            except OSError as error:
                raise ShoalError(
                    f"cannot use the runtime folder {folder} ({error.strerror}); set --runtime-dir"
                ) from error
            self.close = stack.pop_all().close

    def is_intact(self) -> bool:
        """Whether the folder and its sockets are still the very files that were claimed."""
        return all(map(self._is_ours, self._identities))

    def _lock(self, folder: Path, stack: ExitStack) -> None:
        if runtime.is_default_parent(folder.parent):
            folder.parent.parent.mkdir(mode=0o700, exist_ok=True)
            folder.parent.mkdir(mode=0o700, exist_ok=True)
            runtime.require_private(folder.parent)
        is_new = False
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700, parents=True)
            is_new = True
        runtime.require_private(folder, as_owner=True)
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._identities[self.folder] = _identity(self.folder)
        if is_new:
            stack.callback(self._remove, self.folder)

    def _listen(self, name: str, stack: ExitStack) -> None:
        path = self.folder / name
        path.unlink(missing_ok=True)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        with runtime.socket_address(self.folder, name) as address:
            listener.bind(address)
        self._identities[path] = _identity(path)
        stack.callback(self._remove, path)
        path.chmod(0o600)
        listener.listen(128)
        self.listeners[name] = listener

    def _is_ours(self, path: Path) -> bool:
        return _identity(path) == self._identities[path]

    def _remove(self, path: Path) -> None:
        """Remove a socket or an empty folder, unless another server has replaced it."""
        if self._is_ours(path):
            with suppress(OSError):
                (path.rmdir if path == self.folder else path.unlink)()


def _identity(path: Path) -> _Identity | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
