"""One model's entries in Triton's repository index, which also lists versions that do not serve."""

from collections.abc import Collection, Iterable, Mapping
from typing import Final

from shoal.config.model import ModelSource
from shoal.ipc.reports.models import IndexEntry, ModelState
from shoal.scheduler.core.routing.generation import Generation

MAX_UNLOADED_VERSIONS: Final = 100  # How many versions the index keeps from earlier changes.
_UNLOADED: Final = "unloaded"  # The reason that Triton gives for such a version.


class VersionIndex:
    """Remembers which versions of a model were unloaded or failed to load."""

    def __init__(self, name: str) -> None:
        self._name = name
        # `_UNLOADED` or a load error, by version. The key None is for an error of the whole model.
        self._reasons: dict[int | None, str] = {}

    def note_load_error(self, version: int | None, reason: str) -> None:
        self._reasons.pop(None, None)
        self._reasons[version] = reason

    def note_change(self, replaced: Iterable[int], serving: Collection[int]) -> None:
        """Record the versions that a successful change has unloaded, and forget earlier errors."""
        earlier = [version for version, reason in self._reasons.items() if reason == _UNLOADED]
        versions = [*earlier[-MAX_UNLOADED_VERSIONS:], *replaced]
        self._reasons = {version: _UNLOADED for version in versions if version not in serving}

    def load_errors(self) -> list[tuple[int | None, str]]:
        """Return each version that has failed to load since the last change, with its error."""
        return [(one, reason) for one, reason in self._reasons.items() if reason != _UNLOADED]

    def entries(
        self,
        serving: Mapping[int, Generation],
        leaving: Iterable[Generation],
        loading: ModelSource | None,
    ) -> list[IndexEntry]:
        """Return one entry for each version. Serving outranks loading, which outranks the rest."""
        states: dict[int | None, tuple[ModelState, str]] = {
            version: (ModelState.UNAVAILABLE, reason) for version, reason in self._reasons.items()
        }
        for generation in leaving:
            if self._reasons.get(generation.version) == _UNLOADED:
                states[generation.version] = ModelState.UNLOADING, ""
        if loading:
            states |= dict.fromkeys(loading.fingerprints, (ModelState.LOADING, ""))
        for version, generation in serving.items():
            reason = generation.unavailable_reason
            states[version] = (ModelState.UNAVAILABLE, reason) if reason else (ModelState.READY, "")
        if serving or loading:
            states.pop(None, None)
        return [
            IndexEntry(self._name, version, *states[version])
            for version in sorted(states, key=lambda version: version or 0)
        ]
