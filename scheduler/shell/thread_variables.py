"""Gives a Python instance its share of the cores, through the variables that libraries read.

Left alone, each library in each instance starts a thread for every core of the machine. They read
the variables when they are imported, so these must be set before the worker starts.
"""

import os
from collections.abc import Mapping
from typing import Final

from shoal.config.server.capacity import share_of_cores
from shoal.scheduler.core.events import Spawn

_OPENMP: Final = "OMP_NUM_THREADS"
# Where one of these is unset, its library obeys OpenMP's.
_FOLLOWERS: Final = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")
_OTHERS: Final = ("NUMBA_NUM_THREADS", "RAYON_NUM_THREADS")


def thread_variables(spawn: Spawn, inherited: Mapping[str, str]) -> dict[str, str]:
    """Those to add. Call it with this thread on the cores that the worker will have."""
    source = spawn.source
    if source is None or source.backend != "python":
        return {}
    allowed = os.sched_getaffinity(0)
    share = share_of_cores(allowed, spawn.cores, [one.cores for one in source.instances])
    if share >= len(allowed):
        return {}  # The libraries know better: some count only physical cores.
    names = _OTHERS if inherited.get(_OPENMP) else (_OPENMP, *_FOLLOWERS, *_OTHERS)
    return {name: str(share) for name in names if not inherited.get(name)}
