"""This frontend's copy of the catalog: the models and versions that are being served."""

from collections.abc import Callable
from functools import cached_property
from typing import Final

from msgspec import structs

from shoal.config.datatypes import BYTES
from shoal.config.model import ModelSpec
from shoal.config.request_checks import RequestChecker
from shoal.config.traffic import default_shares, take_turns
from shoal.errors import Code, ShoalError, quote
from shoal.frontend.client_shm.regions import Regions
from shoal.ipc.messages.catalog import CatalogUpdate, ModelEntry, VersionEntry
from shoal.ipc.reports.traces import TraceRules

_UNKNOWN: Final = "Request for unknown model"  # Triton's words, which clients look for.


class TargetVersion:
    """One generation of a model version, which requests are checked against and sent to."""

    def __init__(self, entry: VersionEntry) -> None:
        self.spec = entry.spec
        self.version = entry.version
        self.generation = entry.generation
        self.unavailable_reason = entry.unavailable_reason
        self.hashed = entry.hashed  # Whether its inputs need digests, for the response cache.
        self.checker = RequestChecker(entry.spec)
        self.takes_bytes = any(one.datatype == BYTES for one in entry.spec.inputs)

    @cached_property
    def signature(self) -> ModelSpec:
        """The spec without all that decoding a request has no use for, such as labels."""
        spec = self.spec
        return ModelSpec(
            spec.name,
            "",
            spec.max_batch_size,
            spec.inputs,
            tuple(structs.replace(one, labels=()) for one in spec.outputs),
            decoupled=spec.decoupled,
            sequences=spec.sequences,
            splits_oversized=spec.splits_oversized,
        )


class ServedModel:
    """A model's versions, and the rotation among them for requests that name no version."""

    def __init__(self, entry: ModelEntry) -> None:
        self.targets = {str(version.version): TargetVersion(version) for version in entry.versions}
        # Generations that a reload has replaced, but that still serve their open sequences.
        self.replaced_versions = [TargetVersion(version) for version in entry.replaced_versions]
        by_number = {target.version: target for target in self.targets.values()}
        shares = default_shares(by_number, entry.traffic)
        self.defaults = list(shares)  # The versions that get requests which name no version.
        self.rotation = take_turns(shares)


class FrontendCatalog:
    """Finds the version that serves a request. The scheduler keeps it up to date."""

    def __init__(
        self, on_too_early: Callable[[], None] = lambda: None, allow_regions: bool = False
    ) -> None:
        """`on_too_early` is called for each inference request whose model has not yet loaded."""
        self._on_too_early = on_too_early
        self.regions = Regions(allow_regions)
        self.ready = False
        self.accepting = False  # False once the server has begun to stop.
        self._starting = False
        self.secret = b""  # The key for the digests of inputs.
        self.tracing: TraceRules = {}
        self._models: dict[str, ServedModel] = {}

    def update(self, update: CatalogUpdate) -> None:
        self.ready, self.accepting = update.ready, update.accepting
        self._starting = update.starting
        self.secret = self.secret or update.secret
        self.tracing = update.tracing
        self.regions.update(update.regions)
        for name, entry in update.models.items():
            if entry.versions or entry.loading:
                self._models[name] = ServedModel(entry)
            else:
                self._models.pop(name, None)

    def choose(self, name: str, version: str) -> TargetVersion:
        """Choose the version for one inference. If it names none, `shoal.traffic` decides."""
        model = self._models.get(name)
        if version or model is None or not model.targets:
            is_loading = self._starting if model is None else not model.targets
            if is_loading:
                self._on_too_early()
            return self.find(name, version)
        return next(model.rotation)

    def find(self, name: str, version: str) -> TargetVersion:
        """Look up a version, or the default one, without advancing the traffic split."""
        model = self._model(name)
        if not version:
            return model.defaults[-1]
        if target := model.targets.get(version) or model.targets.get(_unpadded(version)):
            return target
        served = ", ".join(model.targets)
        message = (
            f"{_UNKNOWN}: {name!r} version {quote(version)[1:-1]} is not found: "
            f"the model has no version {quote(version)}; it serves {served}"
        )
        raise ShoalError(message, Code.NOT_FOUND)

    def replaced_versions(self, name: str, version: str) -> list[TargetVersion]:
        """Return the replaced generations that still serve open sequences."""
        model = self._models.get(name)
        targets = model.replaced_versions if model else []
        return [one for one in targets if not version or str(one.version) == _unpadded(version)]

    def candidates(self, name: str, version: str) -> list[TargetVersion]:
        """Return all that `choose` or `replaced_versions` might, without advancing the split."""
        if (model := self._models.get(name)) is None:
            return []
        found = model.defaults
        if version:
            target = model.targets.get(_unpadded(version))
            found = [target] if target else []
        return found + self.replaced_versions(name, version) if model.replaced_versions else found

    def names(self) -> list[str]:
        """Return the names of the models that have a version to serve."""
        return [name for name, model in self._models.items() if model.targets]

    def versions(self, name: str) -> list[str]:
        return list(self._model(name).targets)

    def _model(self, name: str) -> ServedModel:
        model = self._models.get(name)
        if model is None and self._starting:  # A 404 would tell a client not to try again.
            raise ShoalError("the server is still starting", Code.UNAVAILABLE)
        if model is None:
            message = f"{_UNKNOWN}: {quote(name)} is not found: it is not loaded"
            raise ShoalError(message, Code.NOT_FOUND)
        if not model.targets:
            raise ShoalError(f"model {name!r} is still loading", Code.UNAVAILABLE)
        return model


def _unpadded(version: str) -> str:
    return version.lstrip("0") or "0"
