"""Compares each ensemble with the models that its steps name, without loading any of them."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from msgspec import Struct

from shoal.config.model import ModelSpec
from shoal.config.sections.ensemble import check_links, missing_version, unknown_model
from shoal.config.sections.steps import step_field
from shoal.errors import ConfigError


class CheckedModel(Struct, frozen=True):
    """A model in which the checks on its own files found no error."""

    # The spec of each served version. None if only running the model's code would reveal its
    # tensors.
    specs: dict[int, ModelSpec | None]

    @property
    def newest(self) -> ModelSpec | None:
        return self.specs[max(self.specs)]


def ensemble_errors(models: Mapping[str, CheckedModel | None]) -> Iterator[tuple[str, ConfigError]]:
    """Yield the name and the error of each ensemble that would not load.

    In `models`, None stands for a model that already has an error.
    """
    models = dict(models)
    ensembles = {
        name: spec
        for name, model in models.items()
        if model and (spec := model.newest) and spec.steps
    }
    while cycle := _find_cycle(ensembles):
        for position, name in enumerate(cycle):
            route = [*cycle[position:], *cycle[:position], name]
            yield name, _cycle_error(ensembles.pop(name), route)
            models[name] = None

    for name in _steps_first(ensembles).static_order():
        if spec := ensembles.get(name):
            try:
                check_links(
                    spec, [_step_spec(spec, index, models) for index in range(len(spec.steps))]
                )
            except ConfigError as error:
                yield name, error
                models[name] = None


def _step_spec(
    spec: ModelSpec, index: int, models: Mapping[str, CheckedModel | None]
) -> ModelSpec | None:
    """The spec of the version that a step runs, if known. Raises if the step cannot run."""
    step = spec.steps[index]
    if step.model not in models:
        raise unknown_model(spec, index, list(models))
    if (model := models[step.model]) is None:
        message = f"the step {step.model!r} would not load"
        raise ConfigError(message, step_field(index, "model_name"), "fix that model first")
    if step.version is None:
        return model.newest
    if step.version not in model.specs:
        raise missing_version(spec, index, list(model.specs))
    return model.specs[step.version]


def _steps_first(ensembles: Mapping[str, ModelSpec]) -> TopologicalSorter[str]:
    """Sort the ensembles so that each comes after the models that it runs."""
    uses = {name: [step.model for step in spec.steps] for name, spec in ensembles.items()}
    return TopologicalSorter(uses)


def _find_cycle(ensembles: Mapping[str, ModelSpec]) -> list[str]:
    """Find ensembles that each run the next, with the last running the first. Empty if none do."""
    try:
        _steps_first(ensembles).prepare()
    except CycleError as error:
        return list(reversed(error.args[1][1:]))
    return []


def _cycle_error(spec: ModelSpec, route: list[str]) -> ConfigError:
    index = [step.model for step in spec.steps].index(route[1])
    message = f"the ensemble contains itself: {' -> '.join(route)}"
    return ConfigError(message, step_field(index, "model_name"), "remove one of these steps")
