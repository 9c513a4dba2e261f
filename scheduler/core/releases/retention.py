"""Tells the release store what it must keep, and removes the uploads that nothing needs."""

from collections.abc import Iterator, Mapping

from shoal.config.model import ModelSource
from shoal.ipc.reports.history import History
from shoal.scheduler.core.events import RemoveUpload, Retain
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.models.orders import ScannedModel
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.timers import Timers


class Retention:
    """Works out from the models and the history what is in use, and sends the store a `Retain`."""

    def __init__(
        self,
        history: ReleaseHistory,
        timers: Timers,
        outbox: Outbox,
        models: Mapping[str, ModelLifecycle],
    ) -> None:
        # The (model, release) pairs that the store last said it has.
        self.stored: frozenset[tuple[str, str]] = frozenset()
        self._timers = timers
        self._outbox = outbox
        self._models = models
        self._history = history
        self._uploads: list[str] = []  # The folders of uploaded files that have not been removed.
        self._last_sent: Retain | None = None
        # `worth_keeping` is computed again only when the history differs from this copy.
        self._ranked_history: History | None = None
        self._ranked_releases: tuple[tuple[str, str], ...] = ()

    def review(self) -> None:
        """Work out what is in use again at the end of this turn."""
        self._timers.wake_last(self)

    def collected(self, stored: frozenset[tuple[str, str]]) -> None:
        """Note which releases the store has left after removing what it could."""
        self.stored = stored

    def received(self, upload_directory: str = "") -> None:
        """Note that a scan or a snapshot has come from the store.

        The store keeps the sources that it has handed out until the next `Retain`, so one must be
        sent even if it is the same as the last.
        """
        self._last_sent = None
        if upload_directory:
            self._uploads.append(upload_directory)
        self.review()

    def advance(self, now_ns: int) -> None:
        models = self._models.values()
        sources = [source for model in models for source in _sources_of(model)]
        # These are kept too, so that a scan which finds the same files need not copy them again.
        scanned = [
            one.repository_source
            for one in models
            if isinstance(one.repository_source, ModelSource)
        ]
        if self._ranked_history != self._history.by_model:
            self._ranked_history = dict(self._history.by_model)
            self._ranked_releases = self._history.worth_keeping()
        holds = self._history.rollback_holds().items()
        retain = Retain(
            frozenset(source.directory for source in (*sources, *scanned) if not source.draft),
            frozenset((name, hold.release) for name, hold in holds if hold.release),
            self._ranked_releases,
        )
        if retain != self._last_sent:
            self._last_sent = retain
            self._outbox.do(retain)
        if self._uploads:
            paths = [source.directory for source in sources]
            paths += [file.path for source in sources for file in source.files.pinned]
            paths += [one.directory for model in models for one in model.overrides_in_use()]
            self._remove_uploads(paths)

    def _remove_uploads(self, paths_in_use: list[str]) -> None:
        for upload in list(self._uploads):
            if not any(f"{path}/".startswith(f"{upload}/") for path in paths_in_use):
                self._uploads.remove(upload)
                self._outbox.do(RemoveUpload(upload))


def _sources_of(model: ModelLifecycle) -> Iterator[ModelSource]:
    """Yield every source that the model's workers run, or may still be started from."""
    found: list[ScannedModel | None] = [model.serving_source, model.pending_or_serving_source]
    found += [generation.source for generation in model.generations()]
    for order in model.staged_orders:
        found += [order.repository_source, order.desired_source]
    yield from (one for one in found if isinstance(one, ModelSource))
