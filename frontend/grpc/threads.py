"""Keeps gRPC's own threads from preempting the thread that wakes them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def starting_sched_batch_threads() -> Iterator[None]:
    """Threads that are started within this, and any that they start, run under SCHED_BATCH.

    They get the same share of the CPU, but on a busy core they wait for their turn. Such a thread
    then finds a whole message to read, instead of being woken for every few kilobytes, which halves
    the context switches of a call. A policy that the operator has chosen is left alone.
    """
    usual = os.sched_getscheduler(0) == os.SCHED_OTHER
    if usual:
        _set_policy(os.SCHED_BATCH)
    try:
        yield
    finally:
        if usual:
            _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with suppress(OSError):  # A sandbox may refuse, which costs only speed.
        os.sched_setscheduler(0, policy, os.sched_param(0))
