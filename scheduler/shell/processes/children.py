"""Starts the scheduler's child processes, and makes sure that no descendant outlives them.

Each child leads a process group of its own, which is killed when the child exits. A descendant can
leave that group, so every child also gets a unique *mark* in an environment variable, which its
descendants inherit. The scheduler is a subreaper: it adopts orphaned descendants, and kills those
whose mark belongs to a child that has exited. If the scheduler itself is killed, the `sweeper`
process finds them by their marks instead.
"""

import ctypes
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Final

import msgspec
import psutil

from shoal.config.server.settings import Settings
from shoal.ipc.lifeline import INHERITANCE_VARIABLE, Inheritance
from shoal.log.settings import LogChange
from shoal.scheduler.shell.processes import sweeper

_MARK_VARIABLE: Final = "_SHOAL_CHILD"
_PR_SET_CHILD_SUBREAPER: Final = 36
_EXIT_WAIT_S: Final = 0.5


class Child(msgspec.Struct):
    process: "subprocess.Popen[bytes]"
    lifeline: int  # The write end of a pipe. When it closes, the kernel kills the child.
    mark: str


class ChildProcesses:
    """The child processes that have been started and not yet reaped."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._children: dict[int, Child] = {}
        # Every mark of this scheduler's children begins with this.
        self._mark_prefix = f"{secrets.token_hex(8)}."
        self._marks = count(1)
        self._sweeper: subprocess.Popen[bytes] | None = None
        # A program that a script started before `exec shoal ...` is our child too, but must not be
        # killed.
        self._foreign = {process.pid for process in psutil.Process().children()}
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    def change_logging(self, change: LogChange) -> None:
        """Apply a change of the log settings to the children that are started from now on."""
        self._settings = change.applied_to(self._settings)

    def spawn(
        self,
        module: str,
        sockets: dict[str, int],
        arguments: Sequence[str] = (),
        environment: str = "",
        devices: Sequence[str] = (),
        output: tuple[int, int] | tuple[None, None] = (None, None),
        environment_digest: str = "",
        more_variables: Mapping[str, str] | None = None,
    ) -> Child:
        """Run `python -m module`. Raises `OSError`.

        The child inherits the descriptors in `sockets`, and finds them there by name. `environment`
        is the Python environment that a worker is to run in, and `devices` are the GPUs that it may
        see.
        """
        self._ensure_sweeper()
        reading, writing = os.pipe()
        mark = f"{self._mark_prefix}{next(self._marks)}"
        settings = self._settings
        if module != "shoal.frontend":  # Only the frontends need the secrets.
            settings = msgspec.structs.replace(
                settings, http_restricted_api=(), grpc_restricted_protocol=()
            )
        inherited = Inheritance(settings, reading, sockets, environment, environment_digest)
        inheritance = msgspec.json.encode(inherited).decode()
        variables = {**os.environ, INHERITANCE_VARIABLE: inheritance, _MARK_VARIABLE: mark}
        variables |= more_variables or {}
        if devices:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        try:
            process = subprocess.Popen(
                # -P keeps the working directory off the path, where it could shadow a module.
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output[0],
                stderr=output[1],
                env=variables,
                pass_fds=[reading, *sockets.values()],
                start_new_session=True,
            )
        except OSError:
            os.close(writing)
            raise
        finally:
            os.close(reading)
        child = self._children[process.pid] = Child(process, writing, mark)
        return child

    def reap(self, child: Child) -> str:
        """Kill the child's group, collect the child, and say how it ended."""
        # Kill before waiting: until the child is reaped, its pid cannot pass to another process.
        _kill_group(child.process.pid)
        status = child.process.wait()
        os.close(child.lifeline)
        del self._children[child.process.pid]
        self.reap_orphans()
        if status >= 0:
            return f"exited with status {status}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"

    def reap_orphans(self) -> bool:
        """Reap adopted processes, and kill those that descend from a child that has exited.

        Returns whether it killed any. Those must be reaped by a later call.
        """
        live_marks = {child.mark for child in self._children.values()}
        remaining = False
        for pid in _child_pids():
            if pid in self._children or self._is_living_sweeper(pid):
                continue
            with suppress(psutil.Error, OSError):
                if os.waitpid(pid, os.WNOHANG)[0] or pid in self._foreign:
                    continue
                mark = psutil.Process(pid).environ().get(_MARK_VARIABLE, "")
                ours = mark.startswith(self._mark_prefix) or (not live_marks and not self._foreign)
                if ours and mark not in live_marks:
                    os.kill(pid, signal.SIGKILL)
                    remaining = True
        return remaining

    def kill_all(self) -> None:
        """At exit, kill every child and descendant, and wait briefly for them to go."""
        children = list(self._children.values())
        for child in children:
            _kill_group(child.process.pid)
        deadline_s = time.monotonic() + _EXIT_WAIT_S
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(deadline_s - time.monotonic(), 0))
        self._children.clear()
        while self.reap_orphans() and time.monotonic() < deadline_s:
            time.sleep(0.005)
        if self._sweeper is not None:
            with suppress(subprocess.TimeoutExpired):
                self._sweeper.communicate(timeout=_EXIT_WAIT_S)

    def _ensure_sweeper(self) -> None:
        if self._sweeper is None or self._sweeper.poll() is not None:
            self._sweeper = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    sweeper.__file__,
                    f"{_MARK_VARIABLE}={self._mark_prefix}",
                ],
                stdin=subprocess.PIPE,
                start_new_session=True,
            )

    def _is_living_sweeper(self, pid: int) -> bool:
        process = self._sweeper
        return process is not None and process.pid == pid and process.poll() is None


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _child_pids() -> list[int]:
    try:  # This takes one read, whereas psutil looks at every process on the machine.
        with open(f"/proc/self/task/{os.getpid()}/children", "rb") as listing:  # noqa: PTH123
            return [int(pid) for pid in listing.read().split()]
    except FileNotFoundError:
        return [process.pid for process in psutil.Process().children()]
    except OSError:  # No descriptor is free. The next exit of a child tries again.
        return []
