"""Starts an engine and watches it. The engine and its worker always end together.

The engine stays in the worker's process group, so whatever ends the worker ends the engine and its
children too. If the engine exits or becomes unhealthy, the worker *resigns*: it asks the scheduler
to replace it (`Host.resign`).
"""

import logging
import re
import select
import signal
import subprocess
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Final, NoReturn

import psutil

from shoal.errors import Code, ShoalError
from shoal.linux.stalls import RunningClock
from shoal.linux.syscalls import pidfd_open
from shoal.workers.backends.interface import Host
from shoal.workers.backends.llm.process.connection import health
from shoal.workers.backends.llm.process.log import EngineLog
from shoal.workers.backends.llm.process.program import EngineLaunch, EngineProgram
from shoal.workers.startup import python_path, shoal_private_port

_log: Final = logging.getLogger(__name__)

HEALTH_INTERVAL_S: Final = 2.0
SILENCE_LIMIT_S: Final = 120.0  # How long the engine's health check may go unanswered.
STOP_LIMIT_S: Final = 10.0
_STARTING_INTERVAL_S: Final = 0.05
_CHECK_LIMIT_S: Final = 5.0
_EXIT_WAIT_S: Final = 1.0  # How long a dying engine may take to exit after its sockets close.
_PORT_HINT: Final = (
    "Shoal keeps an engine off its TCP port through PYTHONPATH; "
    "its program must not clear that variable, or run Python with -I, -E or -S"
)
_SEMAPHORE_FOLDER: Final = Path("/dev/shm")
# The process that made a semaphore has it mapped under a temporary name, so only the inode
# identifies it.
_MAPPED_INODE: Final = re.compile(rb" (\d+) +/dev/shm/sem\.")


class EngineProcess:
    """A running engine. Once it is healthy, a thread keeps checking that it stays so."""

    def __init__(self, program: EngineProgram, launch: EngineLaunch, host: Host) -> None:
        self._host = host
        self.address = launch.address
        self._name = program.path.name
        try:
            self._process = subprocess.Popen(
                program.command(launch.arguments),
                env=_variables(program, launch),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except (OSError, ValueError) as error:
            raise ShoalError(f"cannot start {program.path}: {error}", Code.INTERNAL) from None
        assert self._process.stdout is not None
        self._engine_log = EngineLog(self._process.stdout)
        self._pidfd = pidfd_open(self._process.pid)
        self._stopping = self._stops_noisily = False
        # The thread that finds the engine lost takes this lock, and never releases it.
        self._resigning = threading.Lock()

    def wait_until_healthy(self, deadline_s: float) -> None:
        """Wait for the engine to load its model, and then start watching it.

        Raises `ShoalError`.
        """
        while health(self.address, max(min(deadline_s - monotonic(), _CHECK_LIMIT_S), 0.1)) != 200:
            if self._exits_within(_STARTING_INTERVAL_S):
                self._fail_start(f"{self._how_it_ended()} while starting")
            if monotonic() > deadline_s:
                self._fail_start("was not ready within shoal.load_timeout_ms")
        threading.Thread(target=self._watch, name="engine watcher", daemon=True).start()

    def unlink_semaphores(self) -> None:
        _unlink_semaphores(process.pid for process in self._process_tree())
        # At exit, the engine will now print a traceback for each name that it cannot unlink.
        self._stops_noisily = True

    def resign_if_lost(self, after_failure: bool = False) -> None:
        """Return only if the engine is still there. Otherwise the worker resigns.

        Set `after_failure` if a request has just failed, to run the health check as well.
        """
        status = health(self.address, _CHECK_LIMIT_S) if after_failure else 200
        self._resign_if_failed(
            status, _EXIT_WAIT_S if status is None or self._has_pending_sigkill() else 0
        )
        with self._resigning:  # This blocks for good if another thread is already resigning.
            pass

    def stop(self) -> None:
        self._stopping = True
        self._engine_log.muted = self._stops_noisily
        self._process.terminate()
        if not self._exits_within(STOP_LIMIT_S):
            self._process.kill()
        self._process.wait()
        self._engine_log.wait_for_end()

    def _watch(self) -> None:
        # This clock leaves out time in which the worker was frozen, which is not the engine's
        # fault.
        clock = RunningClock(HEALTH_INTERVAL_S + _CHECK_LIMIT_S)
        answered_s = 0.0
        while not self._stopping:
            self._resign_if_failed(None, HEALTH_INTERVAL_S)
            status = health(self.address, _CHECK_LIMIT_S)
            self._resign_if_failed(status, 0)
            if status is not None:
                answered_s = clock.elapsed_s()
            elif clock.elapsed_s() - answered_s > SILENCE_LIMIT_S:
                self._resign(f"has not answered its health check for {SILENCE_LIMIT_S:g} s")

    def _resign_if_failed(self, status: int | None, wait_s: float) -> None:
        """Resign if the engine exits within `wait_s`, or if its health check gave an error."""
        if self._exits_within(wait_s):
            self._resign(self._how_it_ended())
        elif status is not None and status >= 500:
            self._resign(f"fails its health check, with status {status}")

    def _resign(self, reason: str) -> None:
        if not self._stopping:
            self._resigning.acquire()
            self._process.kill()
            _log.error(
                "the engine, %s, %s%s", self._name, reason, self._engine_log.quote_last_lines()
            )
            self._host.resign(f"its engine {reason}")

    def _fail_start(self, reason: str) -> NoReturn:
        self._process.kill()
        message = f"the engine, {self._name}, {reason}{self._engine_log.quote_last_lines()}"
        if self.address.port and "address already in use" in message.lower():
            message += f"\n{_PORT_HINT}"
        raise ShoalError(message, Code.UNAVAILABLE)

    def _exits_within(self, limit_s: float) -> bool:
        exited = select.poll()
        exited.register(self._pidfd, select.POLLIN)
        return bool(exited.poll(limit_s * 1000))

    def _has_pending_sigkill(self) -> bool:
        """Return whether the engine has been killed. A large process takes a while to exit."""
        with suppress(OSError):
            status = Path(f"/proc/{self._process.pid}/status").read_bytes()
            masks = re.findall(rb"(?m)^(?:Sig|Shd)Pnd:\s*(\w+)", status)
            return any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in masks)
        return False

    def _how_it_ended(self) -> str:
        status = self._process.wait()
        names = {number.value: number.name for number in signal.Signals}
        killed = f"was killed by {names.get(-status, f'signal {-status}')}"
        return killed if status < 0 else f"exited with status {status}"

    def _process_tree(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            engine = psutil.Process(self._process.pid)
            return [engine, *engine.children(recursive=True)]
        return []


def _variables(program: EngineProgram, launch: EngineLaunch) -> dict[str, str]:
    variables, address = program.variables | launch.variables, launch.address
    if address.port:
        variables[shoal_private_port.VARIABLE] = f"{address.port}:{address.path}"
        variables["PYTHONPATH"] = python_path(variables)
    return variables


def _unlink_semaphores(pids: Iterable[int]) -> None:
    """Unlink the semaphores that these processes have open, so that they go with their last user.

    Python's `multiprocessing` leaves the unlinking to a helper process. That is killed along with
    the engine, and the semaphores would then stay in /dev/shm.
    """
    inodes: set[int] = set()
    for pid in pids:
        with suppress(OSError):
            inodes.update(map(int, _MAPPED_INODE.findall(Path(f"/proc/{pid}/maps").read_bytes())))
    for path in _SEMAPHORE_FOLDER.glob("sem.mp-*"):
        with suppress(OSError):
            if path.lstat().st_ino in inodes:
                path.unlink()
