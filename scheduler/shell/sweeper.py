"""Waits for the scheduler to end, however it ends, and kills what its children left behind.

The kernel kills each child's process group, but not a descendant that has left the group. This is
run as a script without `site`, to stay small, so it may import only the standard library.
"""

import os
import signal
import sys
from contextlib import ExitStack, suppress
from functools import partial


def sweep(mark: bytes) -> None:
    """Kill every process whose environment has `mark`, and any that they start meanwhile."""
    killed: set[str] = set()
    while found := {pid for pid in os.listdir("/proc") if pid not in killed and _kill(pid, mark)}:  # noqa: PTH208
        killed |= found


def _kill(pid: str, mark: bytes) -> bool:
    with suppress(OSError, ValueError), ExitStack() as stack:
        kill = partial(os.kill, int(pid))
        # First, so that the number cannot pass to another. conda's Python must take that chance.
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
