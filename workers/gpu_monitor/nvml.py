"""What NVML's errors mean to the monitor."""

from collections.abc import Callable
from typing import Any, Final

import pynvml

# NVML's handle for a device. It is fetched anew each time that the devices are listed, and two
# handles for the same device are not equal.
Handle = Any

# As the id of a GPU instance or a compute instance, this means all of them.
WHOLE: Final = 0xFFFFFFFF
LOST: Final = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# These errors are permanent, so asking again would not help.
UNAVAILABLE: Final = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)


def optional(function: Callable[..., Any], *arguments: object) -> Any:
    """Call NVML, and return None on any error, except that the loss of the GPU is raised."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in LOST:
            raise
        return None


def if_available(function: Callable[..., Any], *arguments: object) -> Any:
    """Call NVML, and return None if it will never have the value. A temporary error is raised."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in UNAVAILABLE:
            raise
        return None
