"""Decides, after a model's error, whether the worker must be replaced by a new process.

It must if its CUDA context is lost, or if it has run out of descriptors, threads or memory.
"""

import re
from collections.abc import Sequence
from typing import Final

from shoal.config.model import InstanceSpec
from shoal.ipc.messages.workers import CudaContextLost, RestartRequested
from shoal.workers.process.exhaustion import ExhaustionCheck

# After a "sticky" error, every later CUDA call in the process fails. These are the descriptions of
# those errors, and their names in CUDA's runtime and driver.
_STICKY_TEXT: Final = (
    r"an illegal (memory access|instruction) was encountered|device-side assert triggered"
    r"|unspecified launch failure|the launch timed out and was terminated|misaligned address"
    r"|hardware stack error|invalid program counter|uncorrectable (ECC|NVLink) error"
    r"|operation not supported on global/shared address space"
    r"|cuda_?error_?(illegal_?(address|instruction)|assert|launch_?(fail|timeout)|contained"
    r"|misaligned_?address|hardware_?stack|invalid_?(pc|address_?space)|(ecc|nvlink)_?uncorrectable)"
)

_exhaustion: ExhaustionCheck | None = None  # Set once the model has loaded.


def watch_for_exhaustion(check: ExhaustionCheck) -> None:
    global _exhaustion
    _exhaustion = check


def diagnose_fatal_error(
    errors: Sequence[str], instance: InstanceSpec
) -> CudaContextLost | RestartRequested | None:
    """Return the message that tells the scheduler to replace this worker, or None if it is fine.

    This may wait for the GPU, so call it without the link's lock.
    """
    # This check comes first, because the import below needs a free descriptor.
    if _exhaustion is not None and (reason := _exhaustion.reason(errors)):
        return RestartRequested(reason)

    from shoal.workers.cuda.driver import Driver  # Most workers never get here.

    driver = Driver.load(only_if_loaded=True)
    has_context, sticky = driver.check_contexts() if driver else (False, None)
    matching = [error for error in errors if re.search(_STICKY_TEXT, error, re.IGNORECASE)]
    # A client can get its own words into an error. So the text counts only if the driver cannot be
    # asked, which is when `has_context` is false.
    if sticky or (not has_context and matching and instance.kind != "CPU"):
        name = f" ({sticky})" if sticky else ""
        return CudaContextLost(f"its CUDA context is lost{name}: {(matching or errors)[0]}")
    return None
