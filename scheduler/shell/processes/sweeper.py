"""A small process that waits for the scheduler to exit, and then kills any stray descendants.

The scheduler holds this process's standard input, which therefore closes however the scheduler
ends. The kernel then kills each child's process group, but not a descendant that has left its
group. The sweeper finds those by the mark in their environment: see `children`.

This file is run as a script without `site`, to stay small, so it may import only the standard
library.
"""

import os
import signal
import sys
from contextlib import ExitStack, suppress
from functools import partial


def sweep(mark: bytes) -> None:
    """Kill every process whose environment has `mark`, and any that they start meanwhile."""
    killed: set[str] = set()
    while True:
        pids = os.listdir("/proc")  # noqa: PTH208
        found = {pid for pid in pids if pid not in killed and _kill_if_marked(pid, mark)}
        if not found:
            return
        killed |= found


def _kill_if_marked(pid: str, mark: bytes) -> bool:
    with suppress(OSError, ValueError), ExitStack() as stack:
        kill = partial(os.kill, int(pid))
        # Open a pidfd before reading the environment, so that the signal cannot reach a new process
        # with the same pid. conda's Python has no pidfds, and must take that risk.
        if hasattr(os, "pidfd_open"):
            pidfd = os.pidfd_open(int(pid))  # noqa: TID251
            stack.callback(os.close, pidfd)
            kill = partial(signal.pidfd_send_signal, pidfd)  # noqa: TID251
        with open(f"/proc/{pid}/environ", "rb") as environment:  # noqa: PTH123
            if mark in environment.read():
                kill(signal.SIGKILL)
                return True
    return False


if __name__ == "__main__":
    sys.stdin.read()
    sweep(os.fsencode(sys.argv[1]))
