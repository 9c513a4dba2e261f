"""Gives a new worker its share of the CPU: the cores that it runs on, and its number of threads."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Final

from shoal.config.server.capacity import share_of_cores
from shoal.scheduler.core.events import Spawn

_OPENMP: Final = "OMP_NUM_THREADS"
# If one of these variables is unset, its library follows OMP_NUM_THREADS.
_DEFAULT_TO_OPENMP: Final = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")
_INDEPENDENT: Final = ("NUMBA_NUM_THREADS", "RAYON_NUM_THREADS")


@contextmanager
def pinned_to(cores: Collection[int]) -> Iterator[None]:
    """Pin this thread to `cores` for a moment, leaving out any that the server may not use.

    A child that is started meanwhile inherits the affinity, so even its first thread and its first
    page of memory are on those cores.
    """
    allowed = os.sched_getaffinity(0)
    chosen = allowed.intersection(cores)
    if not chosen:
        yield
        return
    os.sched_setaffinity(0, chosen)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def thread_variables(spawn: Spawn, inherited: Mapping[str, str]) -> dict[str, str]:
    """The environment variables that limit a Python model's libraries to its share of the cores.

    Without them, each library in each instance starts a thread for every core of the machine.
    Libraries read them on import, so they must be set before the worker starts. A variable that is
    already in `inherited` is left alone. Call this inside `pinned_to`.
    """
    source = spawn.source
    if source is None or source.backend != "python":
        return {}
    allowed = os.sched_getaffinity(0)
    share = share_of_cores(allowed, spawn.cores, [one.cores for one in source.instances])
    if share >= len(allowed):
        return {}  # The libraries' own defaults are better: some count only physical cores.
    names = (
        _INDEPENDENT if inherited.get(_OPENMP) else (_OPENMP, *_DEFAULT_TO_OPENMP, *_INDEPENDENT)
    )
    return {name: str(share) for name in names if not inherited.get(name)}
