"""An engine's process, which shares its worker's fate.

It stays in the worker's process group, so whatever ends the worker ends it and its children too.
And when it is lost the worker resigns, so that the scheduler replaces both as it would any worker.
"""

import logging
import re
import select
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Final, NoReturn

import psutil

from shoal.errors import Code, ShoalError
from shoal.linux.stalls import RunningClock
from shoal.linux.syscalls import pidfd_open
from shoal.workers.backends.interface import Host
from shoal.workers.backends.llm.connection import health
from shoal.workers.backends.llm.description import Launch
from shoal.workers.backends.llm.output import Output
from shoal.workers.backends.llm.program import Program
from shoal.workers.backends.llm.semaphores import unlink_semaphores
from shoal.workers.startup import python_path, shoal_private_port

logger = logging.getLogger(__name__)

HEALTH_INTERVAL_S: Final = 2.0
SILENCE_LIMIT_S: Final = 120.0  # How long its health check may go unanswered.
STOP_LIMIT_S: Final = 10.0
_STARTING_INTERVAL_S: Final = 0.05
_CHECK_LIMIT_S: Final = 5.0
_DYING_S: Final = 1.0  # From its sockets' closing to its exit.
_PORT_HINT: Final = (
    "Shoal keeps an engine off its TCP port through PYTHONPATH; "
    "its program must not clear that variable, or run Python with -I, -E or -S"
)


class EngineProcess:
    def __init__(self, program: Program, launch: Launch, host: Host) -> None:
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
        self._output = Output(self._process.stdout)
        self._pidfd = pidfd_open(self._process.pid)
        self._stopping = self._stops_noisily = False
        self._leaving = threading.Lock()  # Taken for good, by the thread that finds it lost.

    def wait_until_healthy(self, deadline_s: float) -> None:
        while health(self.address, max(min(deadline_s - monotonic(), _CHECK_LIMIT_S), 0.1)) != 200:
            if self._exits_within(_STARTING_INTERVAL_S):
                self._fail_start(f"{self._how_it_ended()} while starting")
            if monotonic() > deadline_s:
                self._fail_start("was not ready within shoal.load_timeout_ms")
        threading.Thread(target=self._watch, name="engine watcher", daemon=True).start()

    def unlink_semaphores(self) -> None:
        unlink_semaphores(process.pid for process in self._family())
        self._stops_noisily = True  # With a traceback for each name that it cannot unlink.

    def leave_if_lost(self, suspect: bool = False) -> None:
        """Does not return if the engine has gone. `suspect` is for when it has just failed."""
        status = health(self.address, _CHECK_LIMIT_S) if suspect else 200
        self._judge(status, _DYING_S if status is None or self._is_doomed() else 0)
        with self._leaving:
            pass

    def stop(self) -> None:
        self._stopping = True
        self._output.muted = self._stops_noisily
        self._process.terminate()
        if not self._exits_within(STOP_LIMIT_S):
            self._process.kill()
        self._process.wait()
        self._output.wait_for_end()

    def _watch(self) -> None:
        clock = RunningClock(HEALTH_INTERVAL_S + _CHECK_LIMIT_S)  # A freeze is no silence.
        answered_s = 0.0
        while not self._stopping:
            self._judge(None, HEALTH_INTERVAL_S)
            status = health(self.address, _CHECK_LIMIT_S)
            self._judge(status, 0)
            if status is not None:
                answered_s = clock.elapsed_s()
            elif clock.elapsed_s() - answered_s > SILENCE_LIMIT_S:
                self._leave(f"has not answered its health check for {SILENCE_LIMIT_S:g} s")

    def _judge(self, status: int | None, patience_s: float) -> None:
        if self._exits_within(patience_s):
            self._leave(self._how_it_ended())
        elif status is not None and status >= 500:
            self._leave(f"fails its health check, with status {status}")

    def _leave(self, reason: str) -> None:
        if not self._stopping:
            self._leaving.acquire()
            self._process.kill()
            logger.error("the engine, %s, %s%s", self._name, reason, self._output.ending())
            self._host.resign(f"its engine {reason}")

    def _fail_start(self, reason: str) -> NoReturn:
        self._process.kill()
        message = f"the engine, {self._name}, {reason}{self._output.ending()}"
        if self.address.port and "address already in use" in message.lower():
            message += f"\n{_PORT_HINT}"
        raise ShoalError(message, Code.UNAVAILABLE)

    def _exits_within(self, limit_s: float) -> bool:
        exited = select.poll()
        exited.register(self._pidfd, select.POLLIN)
        return bool(exited.poll(limit_s * 1000))

    def _is_doomed(self) -> bool:
        """A large process takes a while to die of SIGKILL, which shows as pending meanwhile."""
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

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            engine = psutil.Process(self._process.pid)
            return [engine, *engine.children(recursive=True)]
        return []


def _variables(program: Program, launch: Launch) -> dict[str, str]:
    variables, address = program.variables | launch.variables, launch.address
    if address.port:
        variables[shoal_private_port.VARIABLE] = f"{address.port}:{address.path}"
        variables["PYTHONPATH"] = python_path(variables)
    return variables
