"""Turns Triton's accelerators and CUDA parameters into ONNX Runtime's provider options."""

import logging
from collections.abc import Callable, Iterator
from typing import Final

from msgspec import Struct

from shoal.config.model import Config
from shoal.errors import ConfigError, FieldPath, did_you_mean
from shoal.workers.backends.interface import Context
from shoal.workers.backends.onnx.options import CUDA_PARAMETERS
from shoal.workers.backends.options import (
    BOOLEANS,
    OptionReader,
    boolean,
    integer,
    one_of,
    parse_option,
)

_log: Final = logging.getLogger(__name__)

_Parser = Callable[[str], str]  # A parser as in `backends.options`. Providers take only text.


def _flag(text: str) -> str:
    return str(boolean(text))  # The TensorRT provider takes True and False, but not 1 and 0.


def _size(text: str) -> str:
    if not -1 <= (size := integer(text)) < 2**64:
        raise ValueError("write a whole number of bytes")
    return str(size % 2**64)  # As in Triton, -1 means the largest size.


def _integer(text: str) -> str:
    return str(integer(text))


def _choice(*names: str) -> _Parser:
    """Return a parser that accepts one of `names`, or its index as Triton writes it."""

    def parse(text: str) -> str:
        for number, name in enumerate(names):
            if text.lower() in (str(number), name.lower()):
                return name
        choices = (f"{number} ({name})" for number, name in enumerate(names))
        raise ValueError(f"write {' or '.join(choices)}")

    return parse


# The `cuda` accelerator's other keys go to ONNX Runtime as they are.
CUDA_OPTIONS: Final[dict[str, _Parser]] = {
    "arena_extend_strategy": _choice("kNextPowerOfTwo", "kSameAsRequested"),
    "cudnn_conv_algo_search": _choice("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "do_copy_in_default_stream": _flag,
    "gpu_mem_limit": _size,
    "use_ep_level_unified_stream": _flag,
}
TENSORRT_OPTIONS: Final[dict[str, _Parser]] = {
    "trt_auxiliary_streams": _integer,
    "trt_bf16_enable": _flag,
    "trt_build_heuristics_enable": _flag,
    "trt_builder_optimization_level": _integer,
    "trt_context_memory_sharing_enable": _flag,
    "trt_detailed_build_log": _flag,
    "trt_dla_core": _integer,
    "trt_dla_enable": _flag,
    "trt_dump_ep_context_model": _flag,
    "trt_dump_subgraphs": _flag,
    "trt_engine_cache_enable": _flag,
    "trt_engine_cache_path": str,
    "trt_engine_cache_prefix": str,
    "trt_ep_context_embed_mode": _integer,
    "trt_ep_context_file_path": str,
    "trt_extra_plugin_lib_paths": str,
    "trt_force_sequential_engine_build": _flag,
    "trt_force_timing_cache": _flag,
    "trt_fp16_enable": _flag,
    "trt_int8_calibration_table_name": str,
    "trt_int8_enable": _flag,
    "trt_int8_use_native_calibration_table": _flag,
    "trt_layer_norm_fp32_fallback": _flag,
    "trt_max_partition_iterations": _integer,
    "trt_max_workspace_size": _size,
    "trt_min_subgraph_size": _integer,
    "trt_profile_max_shapes": str,
    "trt_profile_min_shapes": str,
    "trt_profile_opt_shapes": str,
    "trt_sparsity_enable": _flag,
    "trt_tactic_sources": str,
    "trt_timing_cache_enable": _flag,
    "trt_timing_cache_path": str,
}
_TRITON_NAMES: Final = {
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
    "max_workspace_size_bytes": "trt_max_workspace_size",
}
_PRECISIONS: Final = ("FP32", "FP16", "BF16", "INT8")
_GRAPHS: Final = "a captured graph would replay one batch's shapes and addresses for every batch"
_IGNORED: Final = {
    "device_id": "the instance group chooses the GPU",
    "enable_cuda_graph": _GRAPHS,
    "trt_cuda_graph_enable": _GRAPHS,
    **dict.fromkeys(
        ("has_user_compute_stream", "user_compute_stream"), "the worker has its own stream"
    ),
    **dict.fromkeys(
        ("gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache"),
        "it is an address in a running process",
    ),
}
_SECTION: Final = ("optimization", "execution_accelerators")


class Accelerators(Struct, frozen=True):
    """The options for ONNX Runtime's GPU providers."""

    cuda: dict[str, str]
    tensorrt: dict[str, str] | None = None  # None unless the model asks for TensorRT.


def read_accelerators(context: Context, config: Config, on_gpu: bool) -> Accelerators | None:
    """Return the provider options for a GPU instance, or None for a CPU instance.

    A CPU instance checks the options too, but only warns of what would fail a GPU instance.
    """
    for path, name, _ in _listed(config, "cpu_execution_accelerator"):
        if name != "openvino":
            message = f"there is no CPU execution accelerator {name!r}"
            raise ConfigError(message, (*path, "name"), "remove it")
        _log.warning("the accelerator 'openvino' is ignored: ONNX Runtime's own CPU code runs")
    try:
        accelerators = _read_gpu_options(context, config)
    except ConfigError as error:
        if on_gpu:
            raise
        _log.warning("on a GPU, this model would not load: %s; %s", error.message, error.hint)
        return None
    if accelerators.tensorrt is not None and not on_gpu:
        _log.warning("the accelerator 'tensorrt' is ignored: this instance is on the CPU")
    return accelerators if on_gpu else None


def _read_gpu_options(context: Context, config: Config) -> Accelerators:
    cuda = {"cudnn_conv_algo_search": "EXHAUSTIVE"}
    tensorrt = None
    for path, name, parameters in _listed(config, "gpu_execution_accelerator"):
        if name not in ("cuda", "tensorrt"):
            message = f"ONNX models have no GPU execution accelerator {name!r}"
            raise ConfigError(message, (*path, "name"), 'write "tensorrt" or "cuda"')
        options: dict[str, str] = {}
        for key, text in parameters.items():
            field = (*path, "parameters", key)
            if not text.strip():
                continue
            if key in _IGNORED:
                if BOOLEANS.get(text.strip().lower()) is not False:
                    _log.warning("accelerator parameter %r is ignored: %s", key, _IGNORED[key])
            elif name == "tensorrt":
                options |= _tensorrt_option(key, text, field)
            elif value := parse_option(key, text, CUDA_OPTIONS.get(key, str), field):
                options[key] = value
        if name == "cuda":
            cuda |= options
        else:
            tensorrt = (tensorrt or {}) | options
    reader = OptionReader(context, config)
    for key in CUDA_PARAMETERS:
        if value := reader.parameter(key, CUDA_OPTIONS[key]):
            cuda[key] = value
    return Accelerators(cuda, tensorrt)


def _listed(config: Config, kind: str) -> Iterator[tuple[FieldPath, str, dict[str, str]]]:
    """Yield the path, name and parameters of each accelerator of this kind in the configuration."""
    section = config.get("optimization", {}).get("execution_accelerators", {})
    for index, entry in enumerate(section.get(kind, ())):
        yield (*_SECTION, kind, index), entry.get("name", ""), entry.get("parameters", {})


def _tensorrt_option(key: str, text: str, field: FieldPath) -> dict[str, str]:
    if key == "precision_mode":
        precision = parse_option(key, text, one_of(*_PRECISIONS), field) or "FP32"
        return {} if precision == "FP32" else {f"trt_{precision.lower()}_enable": "True"}
    option = _TRITON_NAMES.get(key, key)
    if option not in TENSORRT_OPTIONS:
        hint = did_you_mean(key, ["precision_mode", *_TRITON_NAMES, *TENSORRT_OPTIONS])
        message = f"the accelerator 'tensorrt' has no parameter {key!r}"
        raise ConfigError(message, field, hint or "remove it")
    value = parse_option(key, text, TENSORRT_OPTIONS[option], field)
    return {option: value} if value else {}
