"""The server under the soak: its processes, and what they hold."""

import http.client
import re
import shlex
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.processes import alive
from bench.server import HOST, Server

SHM = Path("/dev/shm")
PATIENCE_S = 30  # Whatever takes longer has hung.
CACHE_BYTES = 4 << 20
CODEC_HELPER = "codec_helper"  # The role of a frontend's children, which come and go with the work.

_HELPER_EXIT_LIMIT_S = 90
# The soak itself sends only SIGKILL. A model that it breaks on purpose does the same.
_CRASH = re.compile(r"(?m)^.*(SIGSEGV|SIGABRT|SIGBUS|Fatal Python error).*")


class SoakError(Exception):
    """The server has broken a promise."""


def eventually(objection: Callable[[], str], limit_s: float = PATIENCE_S) -> None:
    """Wait until there is no objection, or raise the last one."""
    deadline_s = time.monotonic() + limit_s
    while text := objection():
        if time.monotonic() > deadline_s:
            raise SoakError(text)
        time.sleep(0.1)


@dataclass
class Footprint:
    """What the processes of one role hold, together."""

    processes: int = 0
    memory_bytes: int = 0  # Anonymous pages: not files, and not shared memory.
    descriptors: int = 0  # Other than those of segments.


class Subject(Server):
    def __init__(self, command: str, repository: Path, scratch: Path) -> None:
        self.release_dir = scratch / "releases"
        self._runtime_dir = scratch / "run"
        argv = shlex.split(command)
        self._program = argv[: argv.index("serve")]
        self._names_before = set(SHM.glob("shoal-*"))
        self._seen: set[psutil.Process] = set()
        flags = [f"--model-repository={repository}", f"--runtime-dir={self._runtime_dir}"]
        flags += [f"--http-address={HOST}", "--http-port=0", "--grpc-port=0", "--metrics-port=0"]
        flags += [f"--release-dir={self.release_dir}"]
        flags += ["--frontends=2", f"--cache-config=local,size={CACHE_BYTES}"]
        flags += ["--grpc-infer-response-compression-level=low"]  # For clients that accept it.
        env = {"ORT_DISABLE_TELEMETRY": "1", "PYTHONFAULTHANDLER": "1"}
        super().__init__([*argv, *flags], 0, scratch / "server.log", env)

    def command_line(self, *arguments: str) -> list[str]:
        """For another of Shoal's commands, such as `reload`, to reach this server."""
        return [*self._program, *arguments, f"--runtime-dir={self._runtime_dir}"]

    def wait_until_serving(self) -> None:
        def unannounced() -> str:
            self.require_running()
            ports = dict(re.findall(r"(?m)^(HTTP|gRPC) +\S+:(\d+)$", self._read_log()))
            self.port, self.grpc_port = int(ports.get("HTTP", 0)), int(ports.get("gRPC", 0))
            return "" if self.port and self.grpc_port else "the server did not start"

        eventually(unannounced)
        eventually(lambda: "" if self.answers("/v2/health/ready") else "it is not ready")

    def require_running(self) -> None:
        if self.process.poll() is not None:
            raise SoakError(f"the server exited with status {self.process.returncode}")

    def require_no_crash(self) -> None:
        """One that fell beside a kill would pass for that kill's doing, but for the log."""
        if crash := _CRASH.search(self._read_log()):
            raise SoakError(f"a process crashed: {crash[0]}")

    def answers(self, path: str) -> bool:
        try:
            return self.call(path)[0].status == 200
        except (OSError, http.client.HTTPException):
            return False

    def roles(self) -> dict[str, list[psutil.Process]]:
        self.require_running()
        scheduler = psutil.Process(self.process.pid)
        roles = defaultdict(list, scheduler=[scheduler])
        for process in scheduler.children(recursive=True):  # Parents come before their children.
            self._seen.add(process)
            with suppress(psutil.NoSuchProcess):
                arguments = process.cmdline()
                if process.parent() in roles["frontend"]:
                    role = CODEC_HELPER  # Until its exec, it has its frontend's arguments.
                elif "shoal.frontend" in arguments:
                    role = "gunicorn" if process.ppid() == scheduler.pid else "frontend"
                else:
                    role = "worker" if "shoal.workers" in arguments else "other"
                roles[role].append(process)
        return roles

    def wait_for_codec_helpers_to_exit(self) -> None:
        """A server is at rest only then, since each holds memory and a frontend's descriptors."""

        def still_running() -> str:
            helpers = self.roles()[CODEC_HELPER]
            return f"{len(helpers)} idle codec helpers did not exit" if helpers else ""

        eventually(still_running, _HELPER_EXIT_LIMIT_S)

    def measure(self) -> tuple[dict[str, Footprint], int]:
        """Each role's footprint, and the bytes of /dev/shm that any of them keeps."""
        footprints: dict[str, Footprint] = defaultdict(Footprint)
        segments = {}
        for role, processes in self.roles().items():
            footprint = footprints[role]
            for process in processes:
                footprint.processes += 1
                with suppress(OSError, psutil.NoSuchProcess):
                    memory = process.memory_info()
                    footprint.memory_bytes += memory.rss - memory.shared
                    for link in Path(f"/proc/{process.pid}/fd").iterdir():
                        if link.readlink().is_relative_to(SHM):
                            status = link.stat()
                            segments[status.st_ino] = status.st_blocks * 512
                        else:
                            footprint.descriptors += 1
        return footprints, sum(segments.values())

    def stop(self) -> None:
        """Stop it as an operator would, and require that nothing stays."""
        self.roles()
        self.process.send_signal(signal.SIGTERM)
        eventually(lambda: "the server did not stop" if self.process.poll() is None else "")
        if self.process.returncode:
            raise SoakError(f"the server stopped with status {self.process.returncode}")
        pids = {str(process.pid) for process in self._seen}
        names = set(SHM.glob("shoal-*")) - self._names_before
        left = [f"process {process.pid}" for process in self._seen if alive(process)]
        left += [str(name) for name in names if name.name.split("-")[1] in pids]
        left += map(str, self._runtime_dir.glob("*"))
        if left:
            raise SoakError(f"a clean stop left {', '.join(left)}")

    def close(self) -> None:
        for process in (self.process, *self._seen):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def _read_log(self) -> str:
        return self.log.read_text(errors="replace")
