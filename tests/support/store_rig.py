"""A real release store, driven as the scheduler's shell drives it, for a model called `m`."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

from shoal.config.model import BrokenModel, ModelSource
from shoal.config.server.settings import Settings
from shoal.scheduler.core.events import Retain, Scan
from shoal.scheduler.shell.releases.scanner import Scanner
from shoal.scheduler.store.inventory import WorkingFolder
from shoal.scheduler.store.progress import Progress
from shoal.scheduler.store.store import ReleaseStore

MIB = 1 << 20
ALL = "version_policy { all {} }\n"


def large(letter, mib=2):
    """Return content so large that the store shares it between releases and does not copy it."""
    return letter.encode() * (mib * MIB)


def write(path, content=""):
    """Write a file in place, as `cp` does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def link(path, target):
    """Make a symbolic link, replacing any that is there, as `ln -sfn` does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def folder_of(source):
    return Path(source.directory)


def key_of(source):
    return source.name, source.files.release


_watchers = []
sys.addaudithook(
    lambda event, args: _watchers and event == "open" and _watchers[-1].append(args[0])
)


@contextmanager
def opened_under(folder):
    """Yield a list, which on exit names the files in `folder` that this process opened."""
    names, paths = [], []
    _watchers.append(paths)
    try:
        yield names
    finally:
        _watchers.pop()
    paths = [Path(os.fsdecode(path)) for path in paths if not isinstance(path, int)]
    names += [path.name for path in paths if path.is_relative_to(folder) and not path.is_dir()]


class StoreRig:
    """A repository (`root`) and its store (`path`) in the folder `top`.

    `flags` override settings.
    """

    def __init__(self, top):
        self.top = top
        self.root = top / "models"
        self.path = top / "store"
        self.runtime = top / "runtime"
        self.runtime.mkdir()
        self.flags = {}
        self.leased = []
        self._store = None

    @property
    def settings(self):
        defaults = {"model_repository": (str(self.root),), "release_dir": str(self.path)}
        return Settings(**defaults | self.flags)

    @property
    def store(self):
        if self._store is None:
            self._store = ReleaseStore(self.settings, self.runtime)
            self._store.tidy()
        return self._store

    def stop(self):
        """Close the store. Its next use opens it again, as a restarted server would."""
        if self._store is not None:
            self._store.close()
        self._store, self.leased = None, []

    def write(self, name, content="", model="m"):
        return write(self.root / model / name, content)

    def scan_all(self, scan):
        results = []

        def post(result, leased):
            results.append(result)
            self.leased += leased

        Scanner(self.settings, self.store, self.runtime / "uploads", post).run(scan)
        return results[0]

    def scan(self, name="m", override=None):
        scanned = self.scan_all(Scan(1, (name,), overrides={name: override} if override else {}))
        assert not scanned.error
        return scanned.models[0]

    def snapshot(self, draft, override=None, progress=None):
        return self._found(self.store.take_snapshot(draft, override, progress or Progress()))

    def open(self, source):
        return self._found(self.store.open_release(*key_of(source), Progress()))

    def try_load(self, name="m", override=None):
        found = self.scan(name, override)
        is_draft = isinstance(found, ModelSource) and found.draft
        return self.snapshot(found, override) if is_draft else found

    def load(self, config=None, name="m", override=None):
        if config is not None:
            self.write("config.pbtxt", config, name)
        source = self.try_load(name, override)
        assert isinstance(source, ModelSource), source.reason
        return source

    def reason(self, broken):
        assert isinstance(broken, BrokenModel)
        assert str(self.top) not in broken.reason
        return broken.reason

    def retain(self, *running, held=(), history=()):
        """Have the store discard all but these releases. Return those that can still be opened."""
        directories = frozenset(source.directory for source in running)
        retain = Retain(directories, frozenset(map(key_of, held)), tuple(map(key_of, history)))
        leased, self.leased = self.leased, []
        return self.store.collect(retain, leased)

    def large_objects(self):
        """Return the first letter of each large file in the store, sorted."""
        paths = [path for path in (self.path / "objects").iterdir() if path.stat().st_size > MIB]
        return "".join(sorted(path.read_bytes()[:1].decode() for path in paths))

    def _found(self, result):
        if isinstance(result, WorkingFolder):
            self.leased.append(result)
            return result.source
        return result
