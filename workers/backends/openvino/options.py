"""Reads Triton's parameters for OpenVINO models."""

from typing import Final

from msgspec import Struct

from shoal.config.model import Config
from shoal.workers.backends.interface import Context
from shoal.workers.backends.options import (
    Parameters,
    default_max_batch_size,
    one_of,
    thread_count,
    yes_or_no,
)

_ONE_AT_A_TIME: Final = "an instance runs one batch at a time; raise the instance group's count"
FP64_AS_FP32: Final = "shoal.fp64_as_fp32"
_HINTS: Final = ("LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT")


class Options(Struct, frozen=True):
    default_max_batch_size: int
    device: str
    properties: dict[str, str | int]  # As `compile_model` takes them.
    extension: str | None
    reshapes: bool
    fixes_batch: bool
    allows_fp64: bool


def read_options(context: Context, config: Config) -> Options:
    parameters = Parameters(config)
    device = parameters.take("TARGET_DEVICE", str.upper) or "CPU"
    # In its default mode, OpenVINO computes in whichever narrower type a device is quick in.
    properties: dict[str, str | int] = {
        "PERFORMANCE_HINT": "LATENCY",
        "EXECUTION_MODE_HINT": "ACCURACY",
    }
    if device == "CPU":
        threads = parameters.take("INFERENCE_NUM_THREADS", thread_count)
        properties |= {
            "INFERENCE_NUM_THREADS": threads or context.cores,
            "ENABLE_CPU_PINNING": "NO",  # Every worker would pick the same cores.
            "INFERENCE_PRECISION_HINT": "f32",  # Or the answers would depend on the processor.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # Or activations would be rounded to 8 bits.
        }
        parameters.ignore("COMPILATION_NUM_THREADS", "OpenVINO has no such setting for the CPU")
    elif threads := parameters.take("COMPILATION_NUM_THREADS", thread_count):
        properties["COMPILATION_NUM_THREADS"] = threads
    if parameters.take("HINT_BF16", yes_or_no):
        properties |= {"INFERENCE_PRECISION_HINT": "bf16", "EXECUTION_MODE_HINT": "PERFORMANCE"}
    # Further streams would stand idle, and keep their share of the threads from the one that runs.
    if parameters.take("PERFORMANCE_HINT", one_of(*_HINTS)) not in (None, "LATENCY"):
        parameters.ignore("PERFORMANCE_HINT", _ONE_AT_A_TIME)
    if parameters.take("NUM_STREAMS", _streams) not in (None, "1"):
        parameters.ignore("NUM_STREAMS", _ONE_AT_A_TIME)
    parameters.take("ENABLE_BATCH_PADDING", yes_or_no)  # A batch is padded whenever it must be.
    options = Options(
        default_max_batch_size=default_max_batch_size(context),
        device=device,
        properties=properties,
        extension=parameters.take("CPU_EXTENSION_PATH", str),
        reshapes=bool(parameters.take("RESHAPE_IO_LAYERS", yes_or_no)),
        fixes_batch=bool(parameters.take("SKIP_OV_DYNAMIC_BATCHSIZE", yes_or_no))
        or device.startswith("NPU"),  # Which compiles only fixed shapes.
        allows_fp64=bool(parameters.take(FP64_AS_FP32, yes_or_no)),
    )
    parameters.ignore_the_rest()
    return options


def _streams(text: str) -> str:
    if not (text.removeprefix("-").isdecimal() or text.upper() in ("AUTO", "NUMA")):
        raise ValueError("write a whole number, AUTO or NUMA")
    return text
