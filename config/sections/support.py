"""The fields of a configuration that Shoal does not honour. None is ignored silently.

One that would change results stops the model from loading; one that tunes speed gives a warning.
"""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from shoal.config.model import Config
from shoal.config.pbtxt.outline import FieldPath
from shoal.config.sections.platforms import PYTHON_RUNTIME, backend_of, runs_python
from shoal.errors import ConfigError


class Gap(Struct, frozen=True):
    field: str  # A dotted path, in which * is every item of a list.
    message: str
    hint: str = ""
    when: Callable[[Any], object] = bool  # Whether this value of the field asks for the feature.
    honoured_by: tuple[str, ...] = ()  # The backends that have the feature.


def _no(feature: str) -> str:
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
    Gap("input.*.is_shape_tensor", "only TensorRT has shape tensors", honoured_by=_TENSORRT),
    Gap("output.*.is_shape_tensor", "only TensorRT has shape tensors", honoured_by=_TENSORRT),
    Gap("input.*.is_non_linear_format_io", _no("non-linear tensor formats")),
    Gap("output.*.is_non_linear_format_io", _no("non-linear tensor formats")),
    Gap("model_repository_agents.agents", _no("repository agents")),
    Gap(
        "runtime",
        "Shoal cannot load a backend from a shared library",
        f"remove 'runtime', or set it to {PYTHON_RUNTIME!r} for a backend written in Python",
        when=lambda runtime: runtime not in ("", PYTHON_RUNTIME, *_BUILT_IN_RUNTIMES),
    ),
)

IGNORED = (
    Gap(
        "sequence_batching.state.*.use_same_buffer_for_input_output",
        _no("reusing a state's buffer"),
    ),
    Gap("sequence_batching.state.*.use_growable_memory", _no("growable memory for a state")),
    Gap(
        "ensemble_scheduling.step.*.model_namespace",
        _no("namespaces"),
        "the step's model is found by its name alone",
    ),
    Gap("instance_group.*.passive", "passive instances take no requests, so they are not started"),
    Gap("instance_group.*.secondary_devices", _no("secondary devices")),
    Gap(
        "optimization.execution_accelerators",
        "only ONNX models have execution accelerators",
        "the model runs without them",
        when=_anything_set,
        honoured_by=("onnxruntime",),
    ),
    Gap(
        "optimization.cuda",
        "only TensorRT models have CUDA settings",
        when=_anything_set,
        honoured_by=_TENSORRT,
    ),
    Gap(
        "optimization.priority",
        "only TensorRT models have a priority",
        when=lambda priority: priority != "PRIORITY_DEFAULT",
        honoured_by=_TENSORRT,
    ),
    Gap("optimization.gather_kernel_buffer_threshold", _no("the gather kernel")),
    Gap("optimization.eager_batching", _no("'eager_batching'")),
    Gap(
        "optimization.graph.level",
        "only ONNX and TensorFlow models have a level of graph optimisation",
        honoured_by=("onnxruntime", "tensorflow"),
    ),
    Gap(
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


def _find(gaps: tuple[Gap, ...], config: Config) -> Iterator[ConfigError]:
    backend = "python" if runs_python(config) else backend_of(config)
    for gap in gaps:
        if backend not in gap.honoured_by:
            for path, value in _values(config, gap.field.split("."), ()):
                if gap.when(value):
                    yield ConfigError(gap.message, path, gap.hint)


def _values(value: Any, steps: list[str], path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    if not steps:
        yield path, value
    elif steps[0] == "*":
        for index, item in enumerate(value):
            yield from _values(item, steps[1:], (*path, index))
    elif steps[0] in value:
        yield from _values(value[steps[0]], steps[1:], (*path, steps[0]))
