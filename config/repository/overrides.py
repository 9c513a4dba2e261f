"""Restricts a configuration that comes in a load request, unless model uploads are allowed.

Such a configuration comes over the network, so it must not name code to run or a place to write.
"""

from collections.abc import Callable, Iterator
from typing import Final

from shoal.config.model import BrokenModel, ModelSource
from shoal.config.repository.runtimes import ENVIRONMENT_KEY
from shoal.config.sections.platforms import runs_engine

_ENGINE_PARAMETERS: Final = (ENVIRONMENT_KEY, "gpt_model_path", "tokenizer_dir")
_BACKEND_PARAMETERS: Final = {"openvino": ("CPU_EXTENSION_PATH",)}
# Parameters of ONNX Runtime's TensorRT provider. A cached engine counts as code.
_ACCELERATOR_PARAMETERS: Final = (
    "trt_engine_cache_path",
    "trt_engine_cache_prefix",
    "trt_ep_context_file_path",
    "trt_extra_plugin_lib_paths",
    "trt_timing_cache_path",
)


def restrict_override(
    model: ModelSource, read_from_disk: Callable[[str], ModelSource | BrokenModel]
) -> ModelSource | BrokenModel:
    """Refuse `model` if it names a path that the repository's own configuration does not."""
    if model.config.get("model_operations", {}).get("op_library_filename"):
        return _refused(model, "names an op library")
    if named := list(_paths(model)):
        own = read_from_disk(model.name)
        kept = set() if isinstance(own, BrokenModel) else set(_paths(own))
        for key, path in named:
            if (key, path) not in kept:
                return _refused(model, f"changes {key}")
    return model


def _paths(model: ModelSource) -> Iterator[tuple[str, str]]:
    """Yield (parameter, path) for each path through which the model could run code or write."""
    config = model.config
    if model.environment:
        yield ENVIRONMENT_KEY, model.environment
    keys = _ENGINE_PARAMETERS if runs_engine(config) else _BACKEND_PARAMETERS.get(model.backend, ())
    for key in keys:
        if path := config["parameters"].get(key, {}).get("string_value"):
            yield key, path
    accelerators = config.get("optimization", {}).get("execution_accelerators", {})
    for accelerator in accelerators.get("gpu_execution_accelerator", ()):
        for key in _ACCELERATOR_PARAMETERS:
            if path := accelerator["parameters"].get(key):
                yield key, path


def _refused(model: ModelSource, action: str) -> BrokenModel:
    return BrokenModel(model.name, f"an override that {action} needs --allow-model-upload=true")
