"""Tells the release store what it must keep, and removes the uploads that nothing needs."""

from collections.abc import Iterator, Mapping

from shoal.config.model import ModelSource
from shoal.scheduler.core.events import RemoveUpload, Retain
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.timers import Timers


class Retention:
    def __init__(
        self,
        history: ReleaseHistory,
        timers: Timers,
        outbox: Outbox,
        models: Mapping[str, ModelLifecycle],
    ) -> None:
        self.stored: frozenset[tuple[str, str]] = frozenset()  # As the store last reported.
        self._timers = timers
        self._outbox = outbox
        self._models = models
        self._history = history
        self._uploads: list[str] = []
        self._told: Retain | None = None
        self._ranked_from: object = None
        self._ranked: tuple[tuple[str, str], ...] = ()

    def review(self) -> None:
        self._timers.wake_last(self)

    def collected(self, stored: frozenset[tuple[str, str]]) -> None:
        self.stored = stored

    def received(self, upload_directory: str = "") -> None:
        """The store has handed out sources, and keeps them until it hears what became of them."""
        self._told = None
        if upload_directory:
            self._uploads.append(upload_directory)
        self.review()

    def advance(self, now_ns: int) -> None:
        models = self._models.values()
        sources = [source for model in models for source in _sources_of(model)]
        # While the repository holds the same files, scans return these without reading them.
        tried = [one.last_tried for one in models if isinstance(one.last_tried, ModelSource)]
        if self._ranked_from != self._history.by_model:
            self._ranked_from = dict(self._history.by_model)
            self._ranked = self._history.worth_keeping()
        holds = self._history.holds().items()
        retain = Retain(
            frozenset(source.directory for source in (*sources, *tried) if not source.draft),
            frozenset((name, hold.release) for name, hold in holds if hold.release),
            self._ranked,
        )
        if retain != self._told:
            self._told = retain
            self._outbox.do(retain)
        if self._uploads:
            paths = [source.directory for source in sources]
            paths += [file.path for source in sources for file in source.files.pinned]
            paths += [one.directory for model in models for one in model.overrides()]
            self._remove_uploads(paths)

    def _remove_uploads(self, paths_in_use: list[str]) -> None:
        for upload in list(self._uploads):
            if not any(f"{path}/".startswith(f"{upload}/") for path in paths_in_use):
                self._uploads.remove(upload)
                self._outbox.do(RemoveUpload(upload))


def _sources_of(model: ModelLifecycle) -> Iterator[ModelSource]:
    found = [model.source, model.placed, *(one.source for one in model.generations())]
    found_too = [one for order in model.staged for one in (order.scanned, order.source)]
    yield from (one for one in (*found, *found_too) if isinstance(one, ModelSource))
