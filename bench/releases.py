"""What the release store costs: for one large model, and for many tiny ones.

The large model maps its weights and reads one byte, so the times are those of the server and its
store, not of a framework. Its file is in the page cache for every measurement.
"""

import argparse
import hashlib
import os
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from bench.server import HOST, SHOAL, BenchmarkError, Server, exit_status
from shoal.config.server.settings import Settings
from shoal.scheduler.store.inventory import WorkingFolder
from shoal.scheduler.store.progress import Progress
from shoal.scheduler.store.store import ReleaseStore

LOAD_LIMIT_S = 600
CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_UINT8 dims: 1 }
output { name: "y" data_type: TYPE_UINT8 dims: 1 }
"""
CODE = """import os, numpy, triton_python_backend_utils as pb
class TritonPythonModel:
    def initialize(self, args):
        self.weights = numpy.memmap(os.path.dirname(__file__) + "/weights", mode="r")
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("y", self.weights[:1])]) for _ in requests]
"""


def write_model(folder: Path, size_mib: int) -> Path:
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(CONFIG)
    (folder / "1/model.py").write_text(CODE)
    with (folder / "1/weights").open("wb") as file:
        file.write(folder.name.encode())
        for _ in range(size_mib):
            file.write(os.urandom(1 << 20))
    return folder / "1/weights"


def timed(action: Callable[..., object], *arguments: object) -> float:
    started_s = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started_s


def copy_and_hash(weights: Path, copy: Path) -> None:
    """The same work as a first snapshot, done plainly."""
    subprocess.run(["cp", weights, copy], check=True)
    with copy.open("rb") as file:
        os.fsync(file.fileno())
        hashlib.file_digest(file, "sha256")


def read(weights: Path) -> None:
    buffer = bytearray(1 << 20)
    with weights.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def start(repository: Path, scratch: Path) -> Server:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    argv = [*shlex.split(SHOAL), f"--model-repository={repository}", f"--http-address={HOST}"]
    argv += [f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    argv += [f"--runtime-dir={scratch}/run", f"--release-dir={scratch}/store-{repository.name}"]
    argv.append("--model-control-mode=explicit")
    return Server([*argv, "--load-model=m"], port, scratch / "log", {})


def until_ready(server: Server) -> float:
    ready_s = server.wait_until_ready("/v2/models/m/ready", LOAD_LIMIT_S)
    if "has no room" in server.log.read_text():
        raise BenchmarkError("the release store has no room for the model; give --folder more")
    return ready_s


def reload(server: Server) -> None:
    reply, body = server.call("/v2/repository/models/m/load", b"{}")
    if reply.status != 200:
        raise BenchmarkError(f"the reload failed: {body.decode()}")


def measure_large(folder: Path, size_mib: int, runs: int) -> None:
    write_model(folder / "empty/m", 0)
    weights = write_model(folder / "large/m", size_mib)
    os.sync()
    times_s: dict[str, list[float]] = defaultdict(list)
    for _ in range(runs):
        with tempfile.TemporaryDirectory(dir=folder) as name:
            scratch = Path(name)
            read(weights)
            times_s["Read the file"].append(timed(read, weights))
            times_s["`cp`, sync and SHA-256"].append(
                timed(copy_and_hash, weights, scratch / "copy")
            )
            (scratch / "copy").unlink()
            with closing(start(folder / "empty", scratch)) as server:
                times_s["Start without weights"].append(until_ready(server))
            with closing(start(folder / "large", scratch)) as server:
                times_s["Start with a first load"].append(until_ready(server))
                times_s["Unchanged reload"].append(timed(reload, server))
            with closing(start(folder / "large", scratch)) as server:
                times_s["Restart"].append(until_ready(server))

    medians_s = {name: statistics.median(values) for name, values in times_s.items()}
    read_s, copy_s = list(medians_s.values())[:2]
    print(f"| A model of {size_mib:,} MiB, median of {runs} | Seconds | Reads | Copies |")
    print("|---|--:|--:|--:|")
    for name, time_s in medians_s.items():
        print(f"| {name} | {time_s:.3f} | {time_s / read_s:.2f} | {time_s / copy_s:.3f} |")


def measure_many(folder: Path, count: int, backend: str) -> None:
    """The store alone, on one thread: starting so many workers would hide it."""
    root = folder / backend
    names = [f"model-{number}" for number in range(count)]
    for name in names:
        write_model(root / name, 0).with_name("model.onnx").touch()
        (root / name / "config.pbtxt").write_text(CONFIG.replace("python", backend))
    settings = Settings(model_repository=(str(root),), release_dir=str(folder / f"{backend}-store"))
    store = ReleaseStore(settings, folder / "run")

    def load_all() -> None:
        scanned = [store.scan(name, root / name, root, None) for name in names]
        store.finish_scan(names)  # Before any snapshot, as in the server.
        for found in scanned:
            if getattr(found, "draft", False):
                found = store.take_snapshot(found, None, Progress())
            if not isinstance(found, WorkingFolder):
                raise BenchmarkError(found.reason)

    print(f"\n| {count:,} tiny `{backend}` models in one repository | Seconds |\n|---|--:|")
    print(f"| Scan, snapshots and working folders | {timed(load_all):.2f} |")
    print(f"| Unchanged rescan | {timed(load_all):.2f} |")
    print(f"| Removing the working folders at exit | {timed(store.close):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-mib", type=int, default=2048, help="of the large model; 0 skips it")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--models", type=int, default=1000, help="how many tiny ones; 0 skips them")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to be measured")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        if arguments.size_mib:
            measure_large(Path(name).resolve(), arguments.size_mib, arguments.runs)
        for backend in ("onnxruntime", "python") if arguments.models else ():
            measure_many(Path(name).resolve(), arguments.models, backend)


if __name__ == "__main__":
    sys.exit(exit_status(main))
