"""Keeps gRPC's own threads from interrupting whatever wakes them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def starting_patient_threads() -> Iterator[None]:
    """Threads that are started within this, and any that they start, run under SCHED_BATCH.

    They get the same share of the processor, but on a busy core wait for their turn. A thread then
    finds a whole message to read, where it was woken for every few kilobytes: that halves the
    context switches of a call. A policy that the operator has chosen is left alone.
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
