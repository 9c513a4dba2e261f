"""Reads Triton's parameters for PyTorch models."""

import json
from collections.abc import Callable
from typing import Any, Final, TypeVar

from msgspec import Struct

from shoal.config.model import Config
from shoal.config.sections.parameters import switch
from shoal.workers.backends.interface import Context
from shoal.workers.backends.options import Parameters, default_max_batch_size, thread_count

_T = TypeVar("_T")

COMPILE: Final = "TORCH_COMPILE_OPTIONAL_PARAMETERS"
TRAINING_MODE: Final = "shoal.training_mode"
_COMPILE_KEYS: Final = ("backend", "disable", "dynamic", "fullgraph", "mode", "options")


class Options(Struct, frozen=True):
    default_max_batch_size: int
    intra_op_threads: int
    inter_op_threads: int
    inference_mode: bool
    keeps_training_mode: bool
    optimized_execution: bool
    cudnn: bool
    cleans_cache: bool
    # None leaves PyTorch's own default.
    jit_executor: bool | None
    jit_profiling: bool | None
    tensor_fuser: bool | None
    compile_arguments: dict[str, Any] | None


def read_options(context: Context, config: Config) -> Options:
    parameters = Parameters(config)

    def take(parse: Callable[[str], _T], *keys: str) -> _T | None:
        """The value of the first of `keys` that is set."""
        values = [parameters.take(key, parse) for key in keys]
        return next((value for value in values if value is not None), None)

    def threads(*keys: str) -> int:
        return take(thread_count, *keys) or context.cores

    options = Options(
        default_max_batch_size=default_max_batch_size(context),
        intra_op_threads=threads("INTRA_OP_THREAD_COUNT", "NUM_THREADS"),
        inter_op_threads=threads("INTER_OP_THREAD_COUNT", "NUM_INTEROP_THREADS"),
        inference_mode=take(switch, "INFERENCE_MODE") is not False,
        keeps_training_mode=bool(take(switch, TRAINING_MODE)),
        optimized_execution=not take(switch, "DISABLE_OPTIMIZED_EXECUTION"),
        cudnn=not take(switch, "DISABLE_CUDNN"),
        cleans_cache=bool(take(switch, "ENABLE_CACHE_CLEANING", "CACHE_CLEANING_ENABLED")),
        jit_executor=take(switch, "ENABLE_JIT_EXECUTOR"),
        jit_profiling=take(switch, "ENABLE_JIT_PROFILING"),
        tensor_fuser=take(switch, "ENABLE_TENSOR_FUSER"),
        compile_arguments=take(_compile_arguments, COMPILE),
    )
    if take(switch, "ENABLE_WEIGHT_SHARING"):
        reason = "each instance is a process, with its own copy of the weights"
        parameters.ignore("ENABLE_WEIGHT_SHARING", reason)
    parameters.ignore_the_rest()
    return options


def _compile_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict) or arguments.keys() - set(_COMPILE_KEYS):
        raise ValueError(f"write a JSON object with any of these keys: {', '.join(_COMPILE_KEYS)}")
    return arguments
