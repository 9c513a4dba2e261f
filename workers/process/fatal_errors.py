"""After a model's error: whether only a new process can serve.

That is so if its CUDA context is lost, or it has run out of descriptors, threads or memory.
"""

import re
from collections.abc import Sequence
from typing import Final

from shoal.config.model import InstanceSpec
from shoal.ipc.messages.workers import CudaContextLost, RestartRequested
from shoal.workers.process.exhaustion import ExhaustionCheck

# As CUDA words the sticky errors, and as its runtime and its driver name them.
_STICKY_TEXT: Final = (
    r"an illegal (memory access|instruction) was encountered|device-side assert triggered"
    r"|unspecified launch failure|the launch timed out and was terminated|misaligned address"
    r"|hardware stack error|invalid program counter|uncorrectable (ECC|NVLink) error"
    r"|operation not supported on global/shared address space"
    r"|cuda_?error_?(illegal_?(address|instruction)|assert|launch_?(fail|timeout)|contained"
    r"|misaligned_?address|hardware_?stack|invalid_?(pc|address_?space)|(ecc|nvlink)_?uncorrectable)"
)

_exhaustion: ExhaustionCheck | None = None  # There is one for the process, once it has loaded.


def watch_for_exhaustion(check: ExhaustionCheck) -> None:
    global _exhaustion
    _exhaustion = check


def poisoning(
    errors: Sequence[str], instance: InstanceSpec
) -> CudaContextLost | RestartRequested | None:
    """It may wait for the GPU, so call it without the link's lock."""
    # First, for the import needs a descriptor.
    if _exhaustion is not None and (reason := _exhaustion.reason(errors)):
        return RestartRequested(reason)

    from shoal.workers.cuda.driver import Driver  # Most workers never get here.

    driver = Driver.load(only_if_loaded=True)
    sticky = driver.sticky_error() if driver else None
    telling = [error for error in errors if re.search(_STICKY_TEXT, error, re.IGNORECASE)]
    # A client can get its words into an error, so they count only where there is nothing better.
    if sticky or (sticky is None and telling and instance.kind != "CPU"):
        name = f" ({sticky})" if sticky else ""
        return CudaContextLost(f"its CUDA context is lost{name}: {(telling or errors)[0]}")
    return None
