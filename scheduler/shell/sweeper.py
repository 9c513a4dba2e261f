"""Waits for the scheduler to end, however it ends, and kills what its children left behind.

The kernel kills each child's process group, but not a descendant that has left the group. This is
run as a script without `site`, to stay small, so it may import only the standard library.
"""

import os
import signal
import sys
from contextlib import suppress


def sweep(mark: bytes) -> None:
    """Kill every process whose environment has `mark`, and any that they start meanwhile."""
    killed: set[str] = set()
    while found := {pid for pid in os.listdir("/proc") if pid not in killed and _kill(pid, mark)}:  # noqa: PTH208
        killed |= found


def _kill(pid: str, mark: bytes) -> bool:
    with suppress(OSError, ValueError):
        pidfd = os.pidfd_open(int(pid))  # First, so that the number cannot pass to another.
        try:
            with open(f"/proc/{pid}/environ", "rb") as environment:  # noqa: PTH123
                if mark in environment.read():
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                    return True
        finally:
            os.close(pidfd)
    return False


if __name__ == "__main__":
    sys.stdin.read()
    sweep(os.fsencode(sys.argv[1]))
