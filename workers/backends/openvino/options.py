"""Reads Triton's parameters for OpenVINO models."""

from typing import Final

from msgspec import Struct

from shoal.config.model import Config
from shoal.workers.backends.interface import Context
from shoal.workers.backends.options import (
    OptionReader,
    boolean,
    integer,
    one_of,
    thread_count,
)

_ONE_AT_A_TIME: Final = "an instance runs one batch at a time; raise the instance group's count"
FP64_AS_FP32: Final = "shoal.fp64_as_fp32"
_HINTS: Final = ("LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT")


class OpenVinoOptions(Struct, frozen=True):
    """What an OpenVINO model's parameters ask for."""

    default_max_batch_size: int
    device: str
    properties: dict[str, str | int]  # As `compile_model` takes them.
    extension: str | None
    reshapes: bool  # Whether to reshape the model's inputs to the configured dims.
    fixes_batch: bool  # Whether to compile for the largest batch, and pad the smaller ones.
    allows_fp64: bool


def read_options(context: Context, config: Config) -> OpenVinoOptions:
    reader = OptionReader(context, config)
    device = reader.parameter("TARGET_DEVICE", str.upper) or "CPU"
    # In its default mode, OpenVINO computes in whichever narrower type a device is quick in.
    properties: dict[str, str | int] = {
        "PERFORMANCE_HINT": "LATENCY",
        "EXECUTION_MODE_HINT": "ACCURACY",
    }
    if device == "CPU":
        threads = reader.parameter("INFERENCE_NUM_THREADS", thread_count)
        properties |= {
            "INFERENCE_NUM_THREADS": threads or context.cores,
            "ENABLE_CPU_PINNING": "NO",  # With pinning, every worker would pick the same cores.
            # Otherwise the answers would depend on the processor.
            "INFERENCE_PRECISION_HINT": "f32",
            # Otherwise activations would be rounded to 8 bits.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        reader.ignore("COMPILATION_NUM_THREADS", "OpenVINO has no such setting for the CPU")
    elif threads := reader.parameter("COMPILATION_NUM_THREADS", thread_count):
        properties["COMPILATION_NUM_THREADS"] = threads
    if reader.parameter("HINT_BF16", boolean):
        properties |= {"INFERENCE_PRECISION_HINT": "bf16", "EXECUTION_MODE_HINT": "PERFORMANCE"}
    # An instance runs one batch at a time, so more streams would only take threads from that batch.
    if reader.parameter("PERFORMANCE_HINT", one_of(*_HINTS)) not in (None, "LATENCY"):
        reader.ignore("PERFORMANCE_HINT", _ONE_AT_A_TIME)
    if reader.parameter("NUM_STREAMS", _streams) not in (None, 1):
        reader.ignore("NUM_STREAMS", _ONE_AT_A_TIME)
    reader.parameter("ENABLE_BATCH_PADDING", boolean)  # A batch is padded whenever it must be.
    options = OpenVinoOptions(
        default_max_batch_size=reader.default_max_batch_size(),
        device=device,
        properties=properties,
        extension=reader.parameter("CPU_EXTENSION_PATH", str),
        reshapes=bool(reader.parameter("RESHAPE_IO_LAYERS", boolean)),
        fixes_batch=bool(reader.parameter("SKIP_OV_DYNAMIC_BATCHSIZE", boolean))
        or device.startswith("NPU"),  # An NPU compiles only fixed shapes.
        allows_fp64=bool(reader.parameter(FP64_AS_FP32, boolean)),
    )
    reader.ignore_unread()
    return options


def _streams(text: str) -> int | str:
    try:
        return text if text.upper() in ("AUTO", "NUMA") else integer(text)
    except ValueError:
        raise ValueError("write a whole number, AUTO or NUMA") from None
