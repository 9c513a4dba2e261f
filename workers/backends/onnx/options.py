"""Reads the backend's options from a model's configuration and from `--backend-config`."""

import logging
import re
from typing import Final

from msgspec import Struct

from shoal.config.model import Config
from shoal.workers.backends.interface import Context
from shoal.workers.backends.options import (
    OptionReader,
    boolean,
    integer,
    thread_count,
)

_log: Final = logging.getLogger(__name__)

_GRAPH_LEVELS: Final = {
    -1: "ORT_ENABLE_BASIC",
    0: "ORT_ENABLE_ALL",
    1: "ORT_ENABLE_EXTENDED",
    2: "ORT_DISABLE_ALL",
}
INTRA_OP_SPINNING: Final = "session.intra_op.allow_spinning"
# ONNX Runtime takes these switches under the same names. All are off unless a parameter says
# otherwise, because a thread that spins while it waits takes a whole core from other processes.
_SESSION_SWITCHES: Final = (
    INTRA_OP_SPINNING,
    "session.inter_op.allow_spinning",
    "session.use_device_allocator_for_initializers",
)
ARENA_SHRINKAGE: Final = "memory.enable_memory_arena_shrinkage"
# The module `accelerators` parses these, since a bad value matters only on a GPU.
CUDA_PARAMETERS: Final = (
    "arena_extend_strategy",
    "cudnn_conv_algo_search",
    "do_copy_in_default_stream",
    "gpu_mem_limit",
)


class OnnxOptions(Struct, frozen=True):
    """The settings for an ONNX Runtime session, apart from its GPU providers."""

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
    spins_briefly: bool  # Whether threads spin between operators: see `session._BRIEF_SPINS`.
    op_libraries: tuple[str, ...]


def read_options(context: Context, config: Config) -> OnnxOptions:
    reader = OptionReader(context, config)
    # A worker has only one session, so Triton's global thread pool just means that the server's
    # thread counts override the model's.
    is_pool_global = reader.setting("enable-global-threadpool", boolean, False)

    def threads(key: str) -> int:
        shared = reader.setting(key, thread_count, 0)
        own = reader.parameter(key, thread_count)
        return (shared if is_pool_global else own or shared) or context.cores

    shrunk = reader.parameter(ARENA_SHRINKAGE, _device_kinds) or []
    switches = {key: reader.parameter(key, boolean) for key in _SESSION_SWITCHES}
    options = OnnxOptions(
        default_max_batch_size=reader.default_max_batch_size(),
        intra_op_threads=threads("intra_op_thread_count"),
        inter_op_threads=threads("inter_op_thread_count"),
        parallel=bool(reader.parameter("execution_mode", _is_parallel)),
        graph_level=_graph_level(config),
        memory_arena=reader.parameter("enable_mem_arena", boolean) is not False,
        memory_pattern=reader.parameter("enable_mem_pattern", boolean) is not False,
        shrink_arena="cpu" in shrunk,
        shrink_gpu_arena="gpu" in shrunk,
        session_switches={key: bool(is_on) for key, is_on in switches.items()},
        spins_briefly=switches[INTRA_OP_SPINNING] is None and not context.instance.devices,
        op_libraries=tuple(config.get("model_operations", {}).get("op_library_filename", ())),
    )
    for key in CUDA_PARAMETERS:
        reader.parameter(key, str)
    reader.ignore_unread()
    return options


def _is_parallel(text: str) -> bool:
    if text.isalpha() or (mode := integer(text)) not in (0, 1):
        raise ValueError("write 0 (sequential) or 1 (parallel)")
    return mode == 1


def _device_kinds(text: str) -> list[str]:
    devices = [device for device in text.lower().split(";") if device]
    if not all(re.fullmatch(r"(cpu|gpu)(:[0-9]+)?", device) for device in devices):
        raise ValueError("write a list of devices, such as cpu:0 or cpu:0;gpu:0")
    return [device[:3] for device in devices]


def _graph_level(config: Config) -> str:
    level = config.get("optimization", {}).get("graph", {}).get("level", 0)
    if level not in _GRAPH_LEVELS:
        _log.warning(
            "graph optimisation level %d is read as 0 (all optimisations), as Triton reads it; "
            "the others are 1 (extended), -1 (basic) and 2 (none)",
            level,
        )
    return _GRAPH_LEVELS.get(level, _GRAPH_LEVELS[0])
