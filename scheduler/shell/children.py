"""Starts the scheduler's child processes, and sees that nothing which they start outlives them.

Each child leads a process group of its own, which is killed when it exits. A descendant that has
left the group is adopted by the scheduler once orphaned, and known by a mark in its environment.
If the scheduler itself is killed, the sweeper looks for that mark.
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
from shoal.scheduler.shell import sweeper

_MARK_VARIABLE: Final = "_SHOAL_CHILD"
_PR_SET_CHILD_SUBREAPER: Final = 36
_LAST_WAIT_S: Final = 0.5


class Child(msgspec.Struct):
    process: "subprocess.Popen[bytes]"
    lifeline: int
    mark: str


class Children:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._children: dict[int, Child] = {}
        self._family = f"{secrets.token_hex(8)}."  # Begins every mark of this scheduler's.
        self._marks = count(1)
        self._sweeper: subprocess.Popen[bytes] | None = None
        # A program that was started before `exec shoal ...` is a child too, but not ours to end.
        self._foreign = {process.pid for process in psutil.Process().children()}
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    def change_logging(self, change: LogChange) -> None:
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
        self._keep_sweeper()
        reading, writing = os.pipe()
        mark = f"{self._family}{next(self._marks)}"
        settings = self._settings
        if module != "shoal.frontend":  # No other child has a use for the secrets.
            settings = msgspec.structs.replace(
                settings, http_restricted_api=(), grpc_restricted_protocol=()
            )
        bequest = Inheritance(settings, reading, sockets, environment, environment_digest)
        inheritance = msgspec.json.encode(bequest).decode()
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
        _kill_group(child.process.pid)  # Before the wait, while the number cannot be reused.
        status = child.process.wait()
        os.close(child.lifeline)
        del self._children[child.process.pid]
        self.reap_orphans()
        if status >= 0:
            return f"exited with status {status}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"

    def reap_orphans(self) -> bool:
        """Kill the adopted processes whose ancestor has gone. True if any is still there."""
        living = {child.mark for child in self._children.values()}
        remaining = False
        for pid in _child_pids():
            if pid in self._children or self._is_living_sweeper(pid):
                continue
            with suppress(psutil.Error, OSError):
                if os.waitpid(pid, os.WNOHANG)[0] or pid in self._foreign:
                    continue
                mark = psutil.Process(pid).environ().get(_MARK_VARIABLE, "")
                ours = mark.startswith(self._family) or (not living and not self._foreign)
                if ours and mark not in living:
                    os.kill(pid, signal.SIGKILL)
                    remaining = True
        return remaining

    def kill_all(self) -> None:
        children = list(self._children.values())
        for child in children:
            _kill_group(child.process.pid)
        deadline_s = time.monotonic() + _LAST_WAIT_S
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(deadline_s - time.monotonic(), 0))
        self._children.clear()
        while self.reap_orphans() and time.monotonic() < deadline_s:
            time.sleep(0.005)
        if self._sweeper is not None:
            with suppress(subprocess.TimeoutExpired):
                self._sweeper.communicate(timeout=_LAST_WAIT_S)

    def _keep_sweeper(self) -> None:
        if self._sweeper is None or self._sweeper.poll() is not None:
            self._sweeper = subprocess.Popen(
                [sys.executable, "-I", "-S", sweeper.__file__, f"{_MARK_VARIABLE}={self._family}"],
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
    try:  # One read, where psutil would look at every process on the machine.
        with open(f"/proc/self/task/{os.getpid()}/children", "rb") as listing:  # noqa: PTH123
            return [int(pid) for pid in listing.read().split()]
    except FileNotFoundError:
        return [process.pid for process in psutil.Process().children()]
    except OSError:  # Out of descriptors. The next exit brings another look.
        return []
