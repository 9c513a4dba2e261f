"""The scheduler's claim on its runtime folder, which it makes again if that is removed."""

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
    pass


class Home:
    """A locked folder, with a socket in it for frontends and one for operators."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self.uploads = self._folder / "shoal-uploads"
        self._claim: _Claim | None = _Claim(folder)
        self._complaint = ""

    @property
    def listeners(self) -> dict[str, socket.socket]:
        """By their names in the folder. There are none while it cannot be made again."""
        return self._claim.listeners if self._claim else {}

    def needs_repair(self) -> bool:
        claim = self._claim
        if claim is None or not claim.is_intact():
            return True
        # After the next login, commands look in the session's folder again.
        return claim.folder not in (self._folder, runtime.present_place(self._folder))

    def repair(self) -> None:
        """Close the listeners and make others. Connections that were accepted are not affected."""
        self.close()
        try:
            self._claim = self._claim_again()
        except ShoalError as error:
            if error.message != self._complaint:
                logger.error("no command or new frontend can reach this server: %s", error.message)
            self._complaint = error.message
        else:
            logger.warning("the runtime folder was lost, and is made again: %s", self._claim.folder)
            self._complaint = ""

    def _claim_again(self) -> "_Claim":
        try:
            return _Claim(self._folder)
        except ShoalError:  # Only root can make a session's folder.
            return _Claim(runtime.present_place(self._folder))

    def close(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.close()


@contextmanager
def occupy(folder: Path) -> Iterator[Home]:
    """Lock the folder, clear away what an earlier scheduler left, and listen in it."""
    with closing(Home(folder)) as home:
        shutil.rmtree(home.uploads, ignore_errors=True)
        try:
            yield home
        finally:
            shutil.rmtree(home.uploads, ignore_errors=True)


class _Claim:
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
        """Not what another server has put in its place, nor a folder with something in it."""
        if self._is_ours(path):
            with suppress(OSError):
                (path.rmdir if path == self.folder else path.unlink)()


def _identity(path: Path) -> _Identity | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
