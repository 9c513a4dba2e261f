"""Reads Triton's parameters and settings for TensorFlow models."""

from msgspec import Struct

from shoal.config.model import Config
from shoal.workers.backends.interface import Context
from shoal.workers.backends.options import (
    Parameters,
    default_max_batch_size,
    one_of,
    read_setting,
    thread_count,
    whole_number,
    yes_or_no,
)


class Options(Struct, frozen=True):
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
    gpu_memory_fraction: float  # 0 takes memory as it is needed.


def read_options(context: Context, config: Config) -> Options:
    parameters = Parameters(config)
    tags = parameters.take("TF_GRAPH_TAG", str) or "serve"
    level = config.get("optimization", {}).get("graph", {}).get("level", 0)
    read_setting(context, "version", one_of("2"), "2")
    options = Options(
        default_max_batch_size=default_max_batch_size(context),
        tags=frozenset(tag.strip() for tag in tags.split(",")),
        signature=parameters.take("TF_SIGNATURE_DEF", str),
        init_ops_file=parameters.take("TF_INIT_OPS_FILE", str),
        intra_op_threads=parameters.take("TF_NUM_INTRA_THREADS", thread_count) or context.cores,
        inter_op_threads=parameters.take("TF_NUM_INTER_THREADS", thread_count) or context.cores,
        per_session_threads=bool(parameters.take("TF_USE_PER_SESSION_THREADS", yes_or_no)),
        xla_level=max(-1, min(level, 2)),
        op_libraries=tuple(config.get("model_operations", {}).get("op_library_filename", ())),
        soft_placement=read_setting(context, "allow-soft-placement", yes_or_no, True),
        gpu_memory_fraction=read_setting(context, "gpu-memory-fraction", _fraction, 0.0),
    )
    if parameters.take("MAX_SESSION_SHARE_COUNT", whole_number) != 1:
        reason = "each instance is a process, with its own copy of the weights"
        parameters.ignore("MAX_SESSION_SHARE_COUNT", reason)
    parameters.ignore_the_rest()
    return options


def _fraction(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise ValueError("write a number from 0 to 1")
