"""The part of `shoal check` that compares each ensemble with the models that its steps name."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from msgspec import Struct

from shoal.config.model import ModelSpec
from shoal.config.sections.ensemble import check_links, missing_version, unknown_model
from shoal.config.sections.steps import step_field
from shoal.errors import ConfigError


class Checked(Struct, frozen=True):
    """A model that has no fault of its own."""

    # For each served version. None where only the model's code could say what its tensors are.
    specs: dict[int, ModelSpec | None]

    @property
    def newest(self) -> ModelSpec | None:
        return self.specs[max(self.specs)]


def ensemble_faults(models: Mapping[str, Checked | None]) -> Iterator[tuple[str, ConfigError]]:
    """The ensembles that would not load, each with its reason. `None` is a model with a fault."""
    models = dict(models)
    ensembles = {
        name: spec
        for name, model in models.items()
        if model and (spec := model.newest) and spec.steps
    }
    while cycle := _cycle(ensembles):
        for position, name in enumerate(cycle):
            route = [*cycle[position:], *cycle[:position], name]
            yield name, _cycle_error(ensembles.pop(name), route)
            models[name] = None

    for name in _inner_first(ensembles).static_order():
        if spec := ensembles.get(name):
            try:
                check_links(spec, [_step(spec, index, models) for index in range(len(spec.steps))])
            except ConfigError as error:
                yield name, error
                models[name] = None


def _step(spec: ModelSpec, index: int, models: Mapping[str, Checked | None]) -> ModelSpec | None:
    step = spec.steps[index]
    if step.model not in models:
        raise unknown_model(spec, index, list(models))
    if (model := models[step.model]) is None:
        message = f"the step {step.model!r} would not load"
        raise ConfigError(message, step_field(index, "model_name"), "mend that model first")
    if step.version is None:
        return model.newest
    if step.version not in model.specs:
        raise missing_version(spec, index, list(model.specs))
    return model.specs[step.version]


def _inner_first(ensembles: Mapping[str, ModelSpec]) -> TopologicalSorter[str]:
    uses = {name: [step.model for step in spec.steps] for name, spec in ensembles.items()}
    return TopologicalSorter(uses)


def _cycle(ensembles: Mapping[str, ModelSpec]) -> list[str]:
    """Ensembles of which each has the next as a step, and the last the first, if there are any."""
    try:
        _inner_first(ensembles).prepare()
    except CycleError as error:
        return list(reversed(error.args[1][1:]))
    return []


def _cycle_error(spec: ModelSpec, route: list[str]) -> ConfigError:
    index = [step.model for step in spec.steps].index(route[1])
    message = f"the ensemble contains itself: {' -> '.join(route)}"
    return ConfigError(message, step_field(index, "model_name"), "remove one of these steps")
