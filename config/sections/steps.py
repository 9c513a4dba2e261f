"""Reads an ensemble's steps, and makes the checks that need none of the models that they call."""

from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from shoal.config.model import ENSEMBLE, Config, StepSpec
from shoal.errors import ConfigError, FieldPath, did_you_mean

MAX_STEPS = 1000

_SECTION = "ensemble_scheduling"
_DEFAULT_VERSION = -1
_FOR_STEPS_ONLY = ("instance_group", "optimization", "model_warmup")


def is_ensemble(config: Config) -> bool:
    return _SECTION in config or ENSEMBLE in (config.get("platform"), config.get("backend"))


def step_field(index: int, *rest: str) -> FieldPath:
    return (_SECTION, "step", index, *rest)


def step_specs(config: Config) -> tuple[StepSpec, ...]:
    """The ensemble's steps. As in Triton, a step's output named like an input is dropped."""
    inputs = _names(config, "input")
    return tuple(
        StepSpec(
            model=step["model_name"],
            version=None if step["model_version"] == _DEFAULT_VERSION else step["model_version"],
            inputs=step["input_map"],
            outputs={key: name for key, name in step["output_map"].items() if name not in inputs},
        )
        for step in _written_steps(config)
    )


def check_steps(config: Config) -> None:
    """Raise `ConfigError` unless this ensemble's steps lead from its inputs to its outputs."""
    _check_sections(config)
    for index, step in enumerate(_written_steps(config)):
        _check_fields(config["name"], index, step)

    steps = step_specs(config)
    producers = _producers(steps)
    _check_produced(config, steps, {*_names(config, "input"), *producers})
    _check_acyclic(steps, producers)


def unused_tensor_warnings(config: Config) -> Iterator[ConfigError]:
    """Yield the tensors that nothing reads. They are allowed, but often come from a misspelling."""
    steps = step_specs(config)
    inputs, read = _names(config, "input"), _read_tensors(config, steps)
    for index, tensor in enumerate(config["input"] if steps else ()):
        if tensor["name"] not in read:
            yield ConfigError(f"no step reads the input {tensor['name']!r}", ("input", index))
    for index, step in enumerate(_written_steps(config)):
        for key, name in step["output_map"].items():
            field = step_field(index, "output_map", key, "value")
            if name in inputs:
                message = f"{name!r} is an input of the ensemble, so this step's {key!r} is dropped"
                yield ConfigError(message, field, "give each of the two tensors its own name")
            elif name not in read:
                yield ConfigError(f"no step reads {name!r}, and it is not an output", field)


def _written_steps(config: Config) -> Sequence[Config]:
    steps: Sequence[Config] = config.get(_SECTION, {}).get("step", ())
    return steps


def _names(config: Config, side: str) -> set[str]:
    return {tensor["name"] for tensor in config[side]}


def _check_sections(config: Config) -> None:
    count = len(_written_steps(config))
    if not count:
        hint = 'add ensemble_scheduling { step { model_name: "..." ... } }'
        field = next(name for name in (_SECTION, "platform", "backend") if config.get(name))
        raise ConfigError("the ensemble has no steps", (field,), hint)
    if count > MAX_STEPS:
        message = f"an ensemble can have at most {MAX_STEPS} steps"
        raise ConfigError(message, step_field(MAX_STEPS), "move some into a nested ensemble")
    if config["backend"]:
        hint = f'remove it, and write platform: "{ENSEMBLE}"'
        raise ConfigError("an ensemble has no backend", ("backend",), hint)
    if config["platform"] not in (ENSEMBLE, ""):
        message = f"a model with steps cannot have the platform {config['platform']!r}"
        raise ConfigError(message, ("platform",), f'write platform: "{ENSEMBLE}"')
    for section in _FOR_STEPS_ONLY:
        if config.get(section):
            message = f"an ensemble runs nothing itself, so it cannot have {section!r}"
            raise ConfigError(message, (section,), "move it to the models that its steps name")


def _check_fields(ensemble: str, index: int, step: Config) -> None:
    model, version = step["model_name"], step["model_version"]
    if not model:
        raise ConfigError("this step names no model", step_field(index), 'add model_name: "..."')
    if model == ensemble:
        message = f"the ensemble {ensemble!r} has itself as a step"
        raise ConfigError(message, step_field(index, "model_name"), "name another model")
    if version < _DEFAULT_VERSION:
        hint = "give a version's number, or -1 for the model's default"
        raise ConfigError(f"model_version is {version}", step_field(index, "model_version"), hint)
    for side in ("input_map", "output_map"):
        if not step[side]:
            message = f"the step for {model!r} has no {side}"
            hint = f'add {side} {{ key: "NAME_IN_THE_MODEL" value: "NAME_IN_THE_ENSEMBLE" }}'
            raise ConfigError(message, step_field(index), hint)


def _producers(steps: Sequence[StepSpec]) -> dict[str, int]:
    """For each tensor that a step produces, that step's index."""
    producers: dict[str, int] = {}
    for index, step in enumerate(steps):
        for output, name in step.outputs.items():
            if name in producers:
                other_model = steps[producers[name]].model
                message = f"{name!r} is produced twice, by {other_model!r} and by {step.model!r}"
                field = step_field(index, "output_map", output, "value")
                raise ConfigError(message, field, "give each of the two tensors its own name")
            producers[name] = index
    return producers


def _check_produced(config: Config, steps: Sequence[StepSpec], available: set[str]) -> None:
    unread = available - _read_tensors(config, steps)

    def near(name: str) -> str:
        return did_you_mean(name, sorted(unread)) or did_you_mean(name, sorted(available))

    for index, step in enumerate(steps):
        for key, name in step.inputs.items():
            if name not in available:
                message = f"{step.model!r} reads {name!r}, which nothing produces"
                hint = near(name) or "name an input of the ensemble, or a value of an output_map"
                if key in available and not near(name):
                    hint = "in input_map, the key is the model's name and the value the ensemble's"
                raise ConfigError(message, step_field(index, "input_map", key, "value"), hint)
    for index, tensor in enumerate(config["output"]):
        if (name := tensor["name"]) not in available:
            hint = near(name) or "make it a value of a step's output_map, or remove it"
            field = ("output", index, "name")
            raise ConfigError(f"no step produces the output {name!r}", field, hint)


def _check_acyclic(steps: Sequence[StepSpec], producers: Mapping[str, int]) -> None:
    feeders = {
        index: [producers[name] for name in step.inputs.values() if name in producers]
        for index, step in enumerate(steps)
    }
    try:
        TopologicalSorter(feeders).prepare()
    except CycleError as error:
        cycle: list[int] = error.args[1]  # Each step feeds the next, and the last is the first.
        route = " -> ".join(steps[index].model for index in cycle)
        inputs = steps[cycle[0]].inputs
        key = next(key for key, name in inputs.items() if producers.get(name) == cycle[-2])
        raise ConfigError(
            f"the steps wait for each other in a cycle: {route}",
            step_field(cycle[0], "input_map", key, "value"),
            "an ensemble cannot loop; a Python model that calls the others can",
        ) from None


def _read_tensors(config: Config, steps: Sequence[StepSpec]) -> set[str]:
    return _names(config, "output").union(*(step.inputs.values() for step in steps))
