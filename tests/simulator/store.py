"""A release store without files. To expose misuse, it removes all that it may at once."""

from collections import Counter

from msgspec.structs import replace

from shoal.config.model import BrokenModel, ModelSource
from shoal.scheduler.core.events import Scanned
from tests.simulator.timeline import require


class Store:
    def __init__(self):
        self.history = {}
        self._releases = {}  # By model and release. These and the history outlive a scheduler.
        self._folders = {}  # The sources that can run, by directory.
        # Counts, by directory, the sources that are on their way to the core. These must be kept.
        self._leases = Counter()

    def open(self):
        self._folders.clear()
        self._leases.clear()
        return self.history

    def scan(self, scanned):
        """Mark as a draft each source that has no folder in the store."""
        models = [
            self._lease(one) if one.directory in self._folders else replace(one, draft=True)
            for one in scanned.models
            if isinstance(one, ModelSource)
        ]
        models += [one for one in scanned.models if isinstance(one, BrokenModel)]
        return replace(scanned, models=tuple(models))

    def snapshot(self, draft):
        source = self._releases[draft.name, draft.files.release] = replace(draft, draft=False)
        return self._lease(source)

    def reopen(self, name, release):
        source = self._releases.get((name, release))
        return self._lease(source) if source else BrokenModel(name, "it is no longer stored")

    def delivered(self, event):
        for one in event.models if isinstance(event, Scanned) else [event.model]:
            if isinstance(one, ModelSource) and not one.draft:
                self._leases[one.directory] -= 1

    def retain(self, retain):
        kept = retain.directories | set(+self._leases)
        self._folders = {path: one for path, one in self._folders.items() if path in kept}
        named = {*retain.held, *retain.history}
        self._releases = {
            key: one for key, one in self._releases.items() if key in named or one.directory in kept
        }

    def check_runnable(self, source, version):
        require(not source.draft, "a worker was started from the repository")
        stored = self._folders.get(source.directory)
        require(stored is not None, "a worker was started from a folder that had been removed")
        same = stored.fingerprints.get(version) == source.fingerprints[version]
        require(same, "a worker was started from the folder of another release")

    def _lease(self, source):
        self._folders[source.directory] = source
        self._leases[source.directory] += 1
        return source
