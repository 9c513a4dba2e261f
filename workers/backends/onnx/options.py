"""Reads the backend's options from a model's configuration and from `--backend-config`."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Final, TypeVar

from msgspec import Struct

from shoal.config.errors import ConfigError, ShoalError
from shoal.config.model import Config
from shoal.config.parameters import SWITCHES
from shoal.workers.backends.interface import Context

_T = TypeVar("_T")

_log: Final = logging.getLogger(__name__)

_DEFAULT_MAX_BATCH_SIZE: Final = 4
_MAX_THREADS: Final = 4096
_MAX_INT32: Final = 2**31 - 1
_GRAPH_LEVELS: Final = {
    -1: "ORT_ENABLE_BASIC",
    0: "ORT_ENABLE_ALL",
    1: "ORT_ENABLE_EXTENDED",
    2: "ORT_DISABLE_ALL",
}
INTRA_OP_SPINNING: Final = "session.intra_op.allow_spinning"
# Switches that ONNX Runtime takes under the same name. All are off unless a parameter says
# otherwise: a thread that spins while it waits takes a whole core from the other processes.
_SESSION_SWITCHES: Final = (
    INTRA_OP_SPINNING,
    "session.inter_op.allow_spinning",
    "session.use_device_allocator_for_initializers",
)
ARENA_SHRINKAGE: Final = "memory.enable_memory_arena_shrinkage"
# `accelerators` reads these.
CUDA_PARAMETERS: Final = (
    "arena_extend_strategy",
    "cudnn_conv_algo_search",
    "do_copy_in_default_stream",
    "gpu_mem_limit",
)


class Options(Struct, frozen=True):
    default_max_batch_size: int
    intra_op_threads: int
    inter_op_threads: int
    parallel: bool
    graph_level: str  # A member of `onnxruntime.GraphOptimizationLevel`.
    memory_arena: bool
    memory_pattern: bool
    shrink_arena: bool
    shrink_gpu_arena: bool
    session_switches: dict[str, bool]
    spins_briefly: bool
    op_libraries: tuple[str, ...]


def read_options(context: Context, config: Config) -> Options:
    settings = _Reader(context.settings, _setting_error)
    parameters = _Reader(
        {key: value.get("string_value", "") for key, value in config.get("parameters", {}).items()},
        _parameter_error,
    )
    # A worker holds one session, so a global pool is just one whose size the server dictates.
    is_pool_global = settings.take("enable-global-threadpool", switch, False)

    def threads(key: str) -> int:
        shared, own = settings.take(key, _thread_count, 0), parameters.take(key, _thread_count, 0)
        return (shared if is_pool_global else own or shared) or context.cores

    shrunk: list[str] = parameters.take(ARENA_SHRINKAGE, _device_kinds, [])
    spins_briefly = INTRA_OP_SPINNING not in parameters.unread and not context.instance.devices
    options = Options(
        default_max_batch_size=settings.take(
            "default-max-batch-size", count, _DEFAULT_MAX_BATCH_SIZE
        ),
        intra_op_threads=threads("intra_op_thread_count"),
        inter_op_threads=threads("inter_op_thread_count"),
        parallel=parameters.take("execution_mode", _is_parallel, False),
        graph_level=_graph_level(config),
        memory_arena=parameters.take("enable_mem_arena", switch, True),
        memory_pattern=parameters.take("enable_mem_pattern", switch, True),
        shrink_arena="cpu" in shrunk,
        shrink_gpu_arena="gpu" in shrunk,
        session_switches={key: parameters.take(key, switch, False) for key in _SESSION_SWITCHES},
        spins_briefly=spins_briefly,
        op_libraries=tuple(config.get("model_operations", {}).get("op_library_filename", ())),
    )
    for key in parameters.unread:
        if not key.startswith("shoal.") and key not in CUDA_PARAMETERS:
            _log.warning("parameter %r is ignored: the ONNX backend has no use for it", key)
    return options


class _Reader:
    """Parses named strings, and remembers which of them nobody asked for."""

    def __init__(
        self, values: Mapping[str, str], error: Callable[[str, str, str], ShoalError]
    ) -> None:
        self.unread = dict(values)
        self._error = error

    def take(self, key: str, parse: Callable[[str], _T], default: _T) -> _T:
        """`parse` raises a ValueError whose message is what it expected."""
        if (text := self.unread.pop(key, None)) is None:
            return default
        try:
            return parse(text.strip().lower())
        except ValueError as expected:
            raise self._error(key, text, str(expected)) from None


def _parameter_error(key: str, text: str, expected: str) -> ShoalError:
    message = f"parameter {key!r} cannot be {text!r}"
    return ConfigError(message, ("parameters", key), f"write {expected}")


def _setting_error(key: str, text: str, expected: str) -> ShoalError:
    return ShoalError(f"--backend-config: {key} cannot be {text!r}; write {expected}")


def switch(text: str) -> bool:
    if text not in SWITCHES:
        raise ValueError("1 or 0")
    return SWITCHES[text]


def count(text: str, limit: int = _MAX_INT32) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text) or int(text) > limit:
        raise ValueError(f"a whole number from 0 to {limit}")
    return int(text)


def _thread_count(text: str) -> int:
    return count(text, _MAX_THREADS)


def _is_parallel(text: str) -> bool:
    if text not in ("0", "1"):
        raise ValueError("0 (sequential) or 1 (parallel)")
    return text == "1"


def _device_kinds(text: str) -> list[str]:
    devices = [device for device in text.split(";") if device]
    if not all(re.fullmatch(r"(cpu|gpu)(:[0-9]+)?", device) for device in devices):
        raise ValueError("a list of devices, such as cpu:0 or cpu:0;gpu:0")
    return [device[:3] for device in devices]


def _graph_level(config: Config) -> str:
    level = config.get("optimization", {}).get("graph", {}).get("level", 0)
    if level not in _GRAPH_LEVELS:
        raise ConfigError(
            f"there is no graph optimisation level {level}",
            ("optimization", "graph", "level"),
            "write 0 (all optimisations), 1 (extended), -1 (basic) or 2 (none)",
        )
    return _GRAPH_LEVELS[level]
