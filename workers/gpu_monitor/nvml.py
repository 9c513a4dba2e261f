"""What NVML's errors mean to the monitor."""

from collections.abc import Callable
from typing import Any, Final

import pynvml

Handle = Any  # Good for one survey only. Two for the same device are not equal.

WHOLE: Final = 0xFFFFFFFF  # In place of the id of a GPU instance or a compute instance.
LOST: Final = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# Asking again would not help.
UNAVAILABLE: Final = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)


def optional(function: Callable[..., Any], *arguments: object) -> Any:
    """None if NVML has no value at present. Only the loss of the GPU is raised."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in LOST:
            raise
        return None


def if_available(function: Callable[..., Any], *arguments: object) -> Any:
    """None if NVML will never have a value. Any error that may pass is raised."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in UNAVAILABLE:
            raise
        return None
