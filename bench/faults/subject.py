"""The server that is broken, and what it leaves behind."""

import asyncio
import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from time import monotonic

import psutil

from bench.processes import alive
from bench.server import BenchmarkError, start_server

MODELS = Path(__file__).resolve().parent / "models"
SHM = Path("/dev/shm")
EXIT_TIMEOUT_S = 4  # Passed as --exit-timeout-secs.
STOP_LIMIT_S = 7  # From SIGTERM to SIGKILL.


class Subject:
    """The process started here, the descendants seen since, and their /dev/shm files."""

    def __init__(self, command: str, model: str, ports: Iterator[int], folder: Path) -> None:
        self.repository = Path(shutil.copytree(MODELS, folder / "models"))
        self.shm_before = set(SHM.iterdir())
        self.shm: set[Path] = set()
        command += f" --exit-timeout-secs={EXIT_TIMEOUT_S}"
        server = start_server(command, self.repository, model, ports, {})
        self.main, self.port, self.log = server.process, server.port, server.log
        self.processes = {psutil.Process(self.main.pid)}

    def living(self) -> list[psutil.Process]:
        return [process for process in self.processes if alive(process)]

    def survey(self) -> None:
        """Note new descendants, and new /dev/shm files that one of them has open or mapped."""
        for process in self.living():
            with suppress(psutil.NoSuchProcess):
                self.processes.update(process.children())
        if unclaimed := set(SHM.iterdir()) - self.shm_before - self.shm:
            for process in self.living():
                with suppress(psutil.Error, OSError):
                    maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
                    held = {line.split(maxsplit=5)[-1] for line in maps if str(SHM) in line}
                    held.update(file.path for file in process.open_files())
                    self.shm.update(path for path in unclaimed if str(path) in held)

    async def watch(self) -> None:
        while True:
            self.main.poll()  # Reap it: to its workers, a zombie parent still looks alive.
            self.survey()
            await asyncio.sleep(0.2)

    def send_signal(self, pid: int, number: signal.Signals) -> None:
        self.survey()
        for process in self.living():
            if process.pid == pid:
                process.send_signal(number)
                return
        raise BenchmarkError(f"process {pid} does not belong to the server")

    def signal_unless_exited(self, number: signal.Signals) -> None:
        if not self.exited():
            self.main.send_signal(number)

    def pss_mib(self) -> float:
        total = 0
        for process in self.living():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 2**20

    def exited(self) -> bool:
        return self.main.poll() is not None

    def remove_leftovers(self) -> None:
        self.survey()
        for process in self.living():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.main.wait()
        for path in self.shm:
            path.unlink(missing_ok=True)


async def until(condition: Callable[[], bool], seconds: float) -> bool:
    end = monotonic() + seconds
    while not condition() and monotonic() < end:
        await asyncio.sleep(0.02)
    return condition()
