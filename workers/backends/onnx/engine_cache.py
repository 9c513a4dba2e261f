"""Keeps the engines that the TensorRT provider builds, for the model's other and later workers.

ONNX Runtime rewrites its cache files in place, without a lock, whenever a new shape makes it build
again, and it does not notice that a model's weights have changed. So each worker gives it a copy of
its own, and publishes that copy whole, under a key of everything that an engine depends on:

    ROOT/MODEL/VERSION-KEY/published/   Read and replaced only with VERSION-KEY locked.
    ROOT/MODEL/VERSION-KEY/worker-*/    Locked for as long as its worker lives.
"""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from shoal.workers.backends.interface import Context

_log: Final = logging.getLogger(__name__)


def engine_folder(context: Context, model: Path, build: Mapping[str, object]) -> Path:
    """Return the cache folder for everything that a built engine depends on.

    `build` has the libraries' versions and the provider's options. GPUs of one kind share a folder.
    """
    device = context.instance.devices[0]
    files = {}
    # Every file counts, because the weights may be in files beside the model.
    for path in sorted(filter(Path.is_file, model.parent.rglob("*"))):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        files[str(path.relative_to(model.parent))] = digest
    facts = [model.name, files, device.name, device.capability, device.profile, build]
    key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]
    return _root(context) / context.model / f"{context.version}-{key}"


def _root(context: Context) -> Path:
    if context.engine_cache_dir:
        return Path(context.engine_cache_dir)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shoal", "engines")
    except RuntimeError:
        raise FileNotFoundError("this user has no home folder") from None


class EngineCache:
    """One worker's private copy of the cached engines, at `path`."""

    def __init__(self, folder: Path) -> None:
        """Raises `OSError` if `folder` cannot be used."""
        for each in (folder.parents[1], folder.parent, folder):
            # The folders are private, because an engine is code that a worker will run.
            each.mkdir(0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._lock = os.open(folder, os.O_RDONLY)
        with self._locked():
            for other in folder.glob("worker-*"):
                _remove_if_abandoned(other)
            self.path = Path(tempfile.mkdtemp(prefix="worker-", dir=folder))
            # The lock on this descriptor shows other workers that this one is alive.
            self._presence = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._presence, fcntl.LOCK_EX)
        self._published = self._contents()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Copy the published engines into `path`. Create the session inside this block.

        If nothing is published yet, the lock is held while this worker builds, so that the others
        wait for its engines. Only the model's load timeout limits that wait.
        """
        published = self._folder / "published"
        with self._locked():
            if not published.is_dir():
                yield
                self._publish()
                return
            try:
                shutil.copytree(published, self.path, dirs_exist_ok=True)
            except OSError as error:
                _log.warning("the cached engines cannot be read, so they are rebuilt: %s", error)
                for partial in self.path.iterdir():
                    partial.unlink()
            self._published = self._contents()
        try:
            yield
        except Exception:
            # The cached engines may have caused the failure, so the next load must not get them.
            with self._locked():
                shutil.rmtree(published, ignore_errors=True)
            raise
        self.publish()

    def publish(self) -> None:
        """Share any engines that were built since the last call, unless the folder is locked."""
        with suppress(BlockingIOError), self._locked(fcntl.LOCK_NB):
            self._publish()

    def close(self) -> None:
        self.publish()
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._presence)
        os.close(self._lock)

    def _publish(self) -> None:
        draft, published, old = (self._folder / name for name in ("draft", "published", "old"))
        try:
            if (contents := self._contents()) in (self._published, set()):
                return
            for leftover in (draft, old):  # A worker that was killed here left these.
                shutil.rmtree(leftover, ignore_errors=True)
            shutil.copytree(self.path, draft)
            for path in draft.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                published.rename(old)
            draft.rename(published)
            self._published = contents
        except OSError as error:
            _log.warning("the engines that were built cannot be cached: %s", error)
        finally:
            for leftover in (draft, old):
                shutil.rmtree(leftover, ignore_errors=True)

    def _contents(self) -> set[tuple[str, int, int]]:
        states = ((path.name, path.stat()) for path in self.path.iterdir())
        return {(name, state.st_size, state.st_mtime_ns) for name, state in states}

    @contextmanager
    def _locked(self, flags: int = 0) -> Iterator[None]:
        fcntl.flock(self._lock, fcntl.LOCK_EX | flags)
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)


def _remove_if_abandoned(folder: Path) -> None:
    """Remove a worker's copy if it is not locked, which means that the worker has exited."""
    with suppress(BlockingIOError, FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            os.close(descriptor)
