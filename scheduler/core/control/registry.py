"""Creates and forgets the `ModelLifecycle` of each model, and answers questions about them all."""

from collections.abc import Callable, Collection, Iterable
from typing import Final

from shoal.config.model import Override
from shoal.scheduler.core.models.lifecycle import ModelLifecycle

ModelWatcher = Callable[[ModelLifecycle], None]
ModelFactory = Callable[[str, ModelWatcher], ModelLifecycle]

# Beyond this many models, the ones that are neither loaded nor in the repository are forgotten.
_MAX_REMEMBERED_MODELS: Final = 1024


class ModelRegistry:
    """The only writer of the dictionary of models, which many other parts read.

    A model stays in it after it is unloaded, so that the repository index can still list it.
    """

    def __init__(self, models: dict[str, ModelLifecycle], create_model: ModelFactory) -> None:
        self._models = models
        self._create_model = create_model
        self._watchers: list[ModelWatcher] = []

    def watch(self, watcher: ModelWatcher) -> None:
        """Call `watcher` whenever anything about a model has changed."""
        self._watchers.append(watcher)

    def get_or_create(self, name: str) -> ModelLifecycle:
        if name not in self._models:
            self._models[name] = self._create_model(name, self._model_changed)
        return self._models[name]

    def wanted(self) -> list[str]:
        """Return the names of the models that are loaded, or are meant to be."""
        return [name for name, model in self._models.items() if model.wanted]

    def overrides(self, without: Collection[str] = ()) -> dict[str, Override]:
        """Return what load requests have put in place of the repository's files, by model."""
        models = (model for model in self._models.values() if model.name not in without)
        return {model.name: model.override for model in models if model.override}

    def with_unshared_steps(self, names: list[str]) -> list[str]:
        """Add the models that were loaded only as steps of these, and that nothing else needs."""
        while True:
            staying = [self._models[name] for name in self.wanted() if name not in names]
            needed = {used for model in staying for used in model.uses}
            freed = {used for name in names for used in self._models[name].uses} - needed
            more = [one.name for one in staying if one.name in freed and not one.requested_by_name]
            if not more:
                return names
            names = names + more

    def forget_unused(self, listing: Iterable[str]) -> None:
        """If there are too many models, forget the unused ones that the repository lacks."""
        if len(self._models) <= _MAX_REMEMBERED_MODELS:
            return
        for name in sorted(self._models.keys() - listing):
            model = self._models[name]
            if not (model.wanted or model.staged_orders or model.switch or model.generations()):
                del self._models[name]

    def _model_changed(self, model: ModelLifecycle) -> None:
        for watcher in self._watchers:
            watcher(model)
