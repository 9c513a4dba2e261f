"""The fields of a configuration that Shoal does not honour. None is ignored silently.

A field that would change results stops the model from loading. One that only tunes speed gives a
warning.
"""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from shoal.config.model import Config
from shoal.config.sections.platforms import PYTHON_RUNTIME, effective_backend
from shoal.errors import ConfigError, FieldPath


class UnsupportedField(Struct, frozen=True):
    """A field that Shoal honours for no backend, or only for some."""

    field: str  # A dotted path, in which * is every item of a list.
    message: str
    hint: str = ""
    when: Callable[[Any], object] = bool  # Whether this value of the field asks for the feature.
    honoured_by: tuple[str, ...] = ()  # The backends that have the feature.


def _not_yet(feature: str) -> str:
    return f"Shoal does not support {feature} yet"


def _anything_set(block: Config) -> bool:
    return any(block.values())


_BUILT_IN_RUNTIMES = [
    f"libtriton_{name}.so"
    for name in (
        "fil",
        "identity",
        "onnxruntime",
        "openvino",
        "python",
        "pytorch",
        "tensorflow",
        "tensorrt",
    )
]
_TENSORRT = ("tensorrt",)

REFUSED = (
    UnsupportedField(
        "input.*.is_shape_tensor", "only TensorRT has shape tensors", honoured_by=_TENSORRT
    ),
    UnsupportedField(
        "output.*.is_shape_tensor", "only TensorRT has shape tensors", honoured_by=_TENSORRT
    ),
    UnsupportedField("input.*.is_non_linear_format_io", _not_yet("non-linear tensor formats")),
    UnsupportedField("output.*.is_non_linear_format_io", _not_yet("non-linear tensor formats")),
    UnsupportedField("model_repository_agents.agents", _not_yet("repository agents")),
    UnsupportedField(
        "runtime",
        "Shoal cannot load a backend from a shared library",
        f"remove 'runtime', or set it to {PYTHON_RUNTIME!r} for a backend written in Python",
        when=lambda runtime: runtime not in ("", PYTHON_RUNTIME, *_BUILT_IN_RUNTIMES),
    ),
)

IGNORED = (
    UnsupportedField(
        "sequence_batching.state.*.use_same_buffer_for_input_output",
        _not_yet("reusing a state's buffer"),
    ),
    UnsupportedField(
        "sequence_batching.state.*.use_growable_memory", _not_yet("growable memory for a state")
    ),
    UnsupportedField(
        "ensemble_scheduling.step.*.model_namespace",
        _not_yet("namespaces"),
        "the step's model is found by its name alone",
    ),
    UnsupportedField(
        "instance_group.*.passive", "passive instances take no requests, so they are not started"
    ),
    UnsupportedField("instance_group.*.secondary_devices", _not_yet("secondary devices")),
    UnsupportedField(
        "optimization.execution_accelerators",
        "only ONNX models have execution accelerators",
        "the model runs without them",
        when=_anything_set,
        honoured_by=("onnxruntime",),
    ),
    UnsupportedField(
        "optimization.cuda",
        "only TensorRT models have CUDA settings",
        when=_anything_set,
        honoured_by=_TENSORRT,
    ),
    UnsupportedField(
        "optimization.priority",
        "only TensorRT models have a priority",
        when=lambda priority: priority != "PRIORITY_DEFAULT",
        honoured_by=_TENSORRT,
    ),
    UnsupportedField("optimization.gather_kernel_buffer_threshold", _not_yet("the gather kernel")),
    UnsupportedField("optimization.eager_batching", _not_yet("'eager_batching'")),
    UnsupportedField(
        "optimization.graph.level",
        "only ONNX and TensorFlow models have a level of graph optimisation",
        honoured_by=("onnxruntime", "tensorflow"),
    ),
    UnsupportedField(
        "model_operations.op_library_filename",
        "only ONNX and TensorFlow models load libraries of operations",
        honoured_by=("onnxruntime", "tensorflow"),
    ),
)


def refuse_unsupported(config: Config) -> None:
    for error in _find(REFUSED, config):
        raise error


def ignored_fields(config: Config) -> Iterator[ConfigError]:
    return _find(IGNORED, config)


def _find(table: tuple[UnsupportedField, ...], config: Config) -> Iterator[ConfigError]:
    backend = effective_backend(config)
    for entry in table:
        if backend not in entry.honoured_by:
            for path, value in _values(config, entry.field.split("."), ()):
                if entry.when(value):
                    yield ConfigError(entry.message, path, entry.hint)


def _values(value: Any, steps: list[str], path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    if not steps:
        yield path, value
    elif steps[0] == "*":
        for index, item in enumerate(value):
            yield from _values(item, steps[1:], (*path, index))
    elif steps[0] in value:
        yield from _values(value[steps[0]], steps[1:], (*path, steps[0]))
