"""A model repository without files, and every way in which an operator may edit it."""

from itertools import count

from msgspec.structs import replace

from shoal.config.model import BrokenModel
from shoal.config.scheduling import Batching, QueuePolicy
from shoal.scheduler.core.events import Scanned
from tests.support.core.sources import MS, SECOND, source, spec, tensor

LOAD_DEFECTS = ("raises", "dies", "hangs", "is late")
_MAX_VERSIONS = 2


def defect_of(fingerprint):
    """A simulated fingerprint is "revision:defect". The defect says how its load goes wrong."""
    return fingerprint.partition(":")[2]


class Folder:
    """One model's files. Each of `EDITS` changes them in one way."""

    def __init__(self, name, random, tight):
        self.name = name
        self.present = True
        self.readable = True
        self.versions = {}  # The fingerprint of each version.
        self.dropped = set()  # The versions that have been removed.
        self.ever_removed = self.ever_renamed = False
        self._random = random
        self._tight = tight
        self._revisions = count()
        self._instances = random.randint(1, 2)
        self._traffic = False
        self._stop_first = self.ever_stop_first = random.random() < 0.25
        self._retry = not tight or random.random() < 0.7
        self._spec = spec(self._batching(), inputs=(tensor(), tensor("mask", optional=True)))
        self.add_version()

    def read(self):
        if not (self.present and self.readable):
            return BrokenModel(self.name, "it cannot be read")
        return source(
            self.name,
            self.versions,
            self._instances,
            self._spec,
            execution_timeout_ns=200 * MS,
            load_timeout_ns=SECOND,
            retry=self._retry,
            stop_first=self._stop_first,
            traffic=tuple((version, version) for version in self.versions if self._traffic),
        )

    def add_version(self):
        self._write(max(self.versions, default=0) + 1)
        if len(self.versions) > self._random.randint(1, _MAX_VERSIONS):
            self.dropped.add(oldest := min(self.versions))
            del self.versions[oldest]

    def change_files(self):
        self._write(self._random.choice(list(self.versions)))

    def break_files(self):
        self._write(self._random.choice(list(self.versions)), self._random.choice(LOAD_DEFECTS))

    def break_config(self):
        self.readable = False

    def repair(self):
        self.readable = True
        for version, fingerprint in self.versions.items():
            if defect_of(fingerprint):
                self._write(version)

    def change_instances(self):
        self._instances = self._random.randint(1, 3)

    def change_batching(self):
        self._declare(batching=self._batching())

    def rename_input(self):
        self.ever_renamed = True
        self._declare(inputs=(tensor(f"x{next(self._revisions)}"), *self._spec.inputs[1:]))

    def toggle_traffic(self):
        self._traffic = not self._traffic

    def toggle_stop_first(self):
        self._stop_first = not self._stop_first
        self.ever_stop_first = True

    def toggle_presence(self):
        self.present = not self.present
        self.ever_removed = True

    EDITS = (
        *(add_version, change_files, change_instances, repair) * 3,
        break_files,
        break_config,
        change_batching,
        rename_input,
        toggle_traffic,
        toggle_stop_first,
        toggle_presence,
    )

    def _write(self, version, defect=""):
        self.versions[version] = f"{next(self._revisions)}:{defect}"

    def _declare(self, **fields):
        self._spec = replace(self._spec, **fields)
        for version in self.versions:
            self._write(version)

    def _batching(self):
        choice = self._random.choice
        batching = Batching(choice([(8,), (4, 8), (3,)]), choice([0, MS, 20 * MS]))
        if self._tight:
            batching = replace(
                batching,
                policy=QueuePolicy(choice([0, 3]), choice([0, 30 * MS]), True),
            )
        return choice([None, batching, batching, batching])


class Repository:
    """One to three models that do not use each other."""

    def __init__(self, random, faults):
        names = "abc"[: random.randint(1, 3)]
        self.folders = {name: Folder(name, random, faults.tight_limits) for name in names}
        self._random = random

    @property
    def present(self):
        return {name: folder for name, folder in self.folders.items() if folder.present}

    @property
    def ever_removed(self):
        return {name for name, folder in self.folders.items() if folder.ever_removed}

    def edit(self):
        folder = self._random.choice(list(self.folders.values()))
        edit = self._random.choice(folder.EDITS)
        edit(folder)
        return folder, edit.__name__

    def scan(self, scan):
        listing = tuple(self.present)
        names = listing if scan.everything else scan.names
        return Scanned(scan.ticket, listing, tuple(self.folders[name].read() for name in names))

    def withdrawn_while_stopped(self, name, version):
        """Whether `stop_first` may have left a waiting request with no worker that can take it."""
        folder = self.folders[name]
        withdrawn = folder.ever_removed or folder.ever_renamed or version in folder.dropped
        return folder.ever_stop_first and withdrawn
