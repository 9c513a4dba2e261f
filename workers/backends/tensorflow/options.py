"""Reads Triton's parameters and settings for TensorFlow models."""

from contextlib import suppress

from msgspec import Struct

from shoal.config.model import Config
from shoal.workers.backends.interface import Context
from shoal.workers.backends.options import (
    OptionReader,
    boolean,
    finite_number,
    one_of,
    thread_count,
    whole_number,
)


class TensorFlowOptions(Struct, frozen=True):
    """What a TensorFlow model's parameters and the backend's settings ask for."""

    default_max_batch_size: int
    tags: frozenset[str]
    signature: str | None
    init_ops_file: str | None
    intra_op_threads: int
    inter_op_threads: int
    per_session_threads: bool
    xla_level: int  # TensorFlow's `GlobalJitLevel`: -1 is off, and 0 its default.
    op_libraries: tuple[str, ...]
    soft_placement: bool
    gpu_memory_fraction: float  # With 0, memory is taken as it is needed.


def read_options(context: Context, config: Config) -> TensorFlowOptions:
    reader = OptionReader(context, config)
    tags = reader.parameter("TF_GRAPH_TAG", str) or "serve"
    level = config.get("optimization", {}).get("graph", {}).get("level", 0)
    reader.setting("version", one_of("2"), "2")  # This refuses a request for TensorFlow 1.
    options = TensorFlowOptions(
        default_max_batch_size=reader.default_max_batch_size(),
        tags=frozenset(tag.strip() for tag in tags.split(",")),
        signature=reader.parameter("TF_SIGNATURE_DEF", str),
        init_ops_file=reader.parameter("TF_INIT_OPS_FILE", str),
        intra_op_threads=reader.parameter("TF_NUM_INTRA_THREADS", thread_count) or context.cores,
        inter_op_threads=reader.parameter("TF_NUM_INTER_THREADS", thread_count) or context.cores,
        per_session_threads=bool(reader.parameter("TF_USE_PER_SESSION_THREADS", boolean)),
        xla_level=max(-1, min(level, 2)),
        op_libraries=tuple(config.get("model_operations", {}).get("op_library_filename", ())),
        soft_placement=reader.setting("allow-soft-placement", boolean, True),
        gpu_memory_fraction=reader.setting("gpu-memory-fraction", _fraction, 0.0),
    )
    if reader.parameter("MAX_SESSION_SHARE_COUNT", whole_number) != 1:
        reason = "each instance is a process, with its own copy of the weights"
        reader.ignore("MAX_SESSION_SHARE_COUNT", reason)
    reader.ignore_unread()
    return options


def _fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (fraction := finite_number(text)) <= 1:
            return fraction
    raise ValueError("write a number from 0 to 1")
