"""What Shoal takes at rest, and what a request costs at its usual size and at ten times that."""

import argparse
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil

from bench.server import HOST, SHOAL, BenchmarkError, Server, exit_status, free_ports
from bench.workloads import HERE, Case, tensor_case, tiny_cases, verify
from bench.wrk import Round, measure, run_wrk, wrk_command
from bench.yardstick import positive

LOAD_LIMIT_S = 180
IDLE_S = 20
STARTS = 5
PORTS = 19400


@dataclass(frozen=True)
class Size:
    connections: int = 64
    models: int = 10  # Requests go to each in turn.
    side: int = 0  # Of an image, in pixels. Without one, the requests are tiny.


ONE = Size(models=1)
CASES = {
    "64 to 640 connections": (ONE, replace(ONE, connections=640)),
    "10 to 100 models": (Size(), Size(models=100)),
    "Both at once": (Size(), Size(640, 100)),
    "6 to 60 MB": (Size(4, 1, side=708), Size(4, 1, side=2240)),
    "0.6 to 60 MB": (Size(4, 1, side=224), Size(4, 1, side=2240)),
}
PARTS = ["scheduler", "rest", *CASES]


@contextmanager
def serving(size: Size, ports: Iterator[int], command: str) -> Iterator[tuple[Server, float]]:
    """Also gives the seconds that it took to be ready. The models are `m0`, `m1` and so on."""
    with tempfile.TemporaryDirectory(prefix="bench-scale-") as folder:
        repository = Path(folder, "models")
        for index in range(size.models):
            original = HERE / "models" / ("image" if size.side else "tiny")
            config = shutil.copytree(original, repository / f"m{index}") / "config.pbtxt"
            config.write_text(config.read_text().replace("224", str(size.side)))
        port = next(ports)
        argv = [*shlex.split(command), f"--model-repository={repository}"]
        argv += [f"--http-address={HOST}", f"--http-port={port}"]
        argv += [f"--grpc-port={next(ports)}", f"--metrics-port={next(ports)}"]
        with closing(Server(argv, port, Path(folder, "log"), {})) as server:
            yield server, server.wait_until_ready("/v2/health/ready", LOAD_LIMIT_S)


def kind_of(process: psutil.Process, server: Server) -> str:
    arguments = " ".join(process.cmdline())
    if process == server.process:
        return "scheduler"
    if "shoal.frontend" in arguments:
        return "Gunicorn's arbiter" if process.parent() == server.process else "frontend"
    return "worker" if "shoal.workers" in arguments else "sweeper"


def report_rest(command: str) -> None:
    ports, starts_s = free_ports(PORTS), []
    for _ in range(STARTS):
        with serving(ONE, ports, command) as (_, ready_s):
            starts_s.append(ready_s)
    print(f"One small model is ready in {statistics.median(starts_s):.2f} s", end=" ")
    print(f"({min(starts_s):.2f} to {max(starts_s):.2f}).")
    with serving(Size(), ports, command) as (server, _):
        for index in range(Size().models):
            verify(server, f"/v2/models/m{index}/infer", tiny_cases())
        time.sleep(5)  # Until its spare segments have been returned.
        before_ns = server.total(cpu_ns)
        time.sleep(IDLE_S)
        share = (server.total(cpu_ns) - before_ns) / 1e9 / IDLE_S
        print(f"Idle with ten models, it takes {share:.2%} of a core.\n")
        kinds = defaultdict(list)
        for process in server.tree():
            kinds[kind_of(process, server)].append(process.memory_full_info())
    print("| Process | Count | PSS, MiB each | RSS |\n|---|--:|--:|--:|")
    for kind, uses in kinds.items():
        pss_mib, rss_mib = np.mean([(one.pss, one.rss) for one in uses], axis=0) / 2**20
        print(f"| {kind} | {len(uses)} | {pss_mib:.0f} | {rss_mib:.0f} |", flush=True)


def report_scheduler(options: argparse.Namespace) -> None:
    """Its whole process, with decoding and system calls, while tiny requests keep it busy."""
    with serving(ONE, free_ports(PORTS), options.server) as (server, _):
        url = f"http://{HOST}:{server.port}/v2/models/m0/infer"
        for connections in (64, 640):
            load = wrk_command(url, tiny_cases()[:1], connections, server.log.parent)
            costs_us = []
            for _ in range(options.rounds):
                before_ns = cpu_ns(server.process)
                replies, rejected, *_ = run_wrk(load, options.seconds)
                costs_us.append((cpu_ns(server.process) - before_ns) / 1000 / (replies - rejected))
            cost_us = statistics.median(costs_us)
            print(
                f"With {connections} connections, a request costs the scheduler {cost_us:.1f} µs."
            )


def cpu_ns(process: psutil.Process) -> float:
    """The usual count goes by ticks of 10 ms, which a sleeping process never fills."""
    files = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files)


def cases_for(size: Size) -> list[Case]:
    if not size.side:
        return tiny_cases()
    x = np.random.default_rng(0).random((1, 3, size.side, size.side), np.float32)
    return [tensor_case(x, x.reshape(1, -1)[:, :150_000:150] * 2, binary=True)]


def peak_mib(server: Server, load: list[str], seconds: int) -> float:
    """In a round of its own, since looking takes time."""
    peak = 0.0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(measure, server, load, seconds)
        while not wait([running], 0.1).done:
            peak = max(peak, server.pss_mib())
        running.result()
    return peak


def report_growth(name: str, sizes: tuple[Size, Size], options: argparse.Namespace) -> None:
    ports = free_ports(PORTS)
    with ExitStack() as stack:
        sides: list[tuple[Server, list[str], list[Round]]] = []
        for size in sizes:
            server, _ = stack.enter_context(serving(size, ports, options.server))
            paths, cases = [f"/v2/models/m{n}/infer" for n in range(size.models)], cases_for(size)
            for path in paths:
                verify(server, path, cases[:4])
            urls = [f"http://{HOST}:{server.port}{path}" for path in paths]
            load = wrk_command(urls, cases[:1], size.connections, server.log.parent)
            sides.append((server, load, []))
        first_mib = peak_mib(*sides[1][:2], options.seconds)
        for number in range(options.rounds):
            for server, load, rounds in sides[:: -1 if number % 2 else 1]:
                rounds.append(measure(server, load, options.seconds))
        usual_mib, last_mib = (peak_mib(*side[:2], options.seconds) for side in sides)
    if failures := sum(one.failures for side in sides for one in side[2]):
        raise BenchmarkError(f"{name}: {failures} requests failed")
    usual_us, large_us = (
        statistics.median(one.cpu_us_per_request for one in side[2])
        / (12e-6 * size.side**2 or 1)  # Megabytes.
        for side, size in zip(sides, sizes, strict=True)
    )
    print(
        f"| {name} | {usual_us:.0f} | {large_us:.0f} | {large_us / usual_us:.2f} "
        f"| {usual_mib:.0f} | {first_mib:.0f}, then {last_mib:.0f} |",
        flush=True,
    )


def run(options: argparse.Namespace) -> None:
    if "scheduler" in options.part:
        report_scheduler(options)
    if "rest" in options.part:
        report_rest(options.server)
    print("\n| From, to | CPU µs a request or MB | Large | Ratio | Peak PSS, MiB | Large |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    for name, sizes in CASES.items():
        if name in options.part:
            report_growth(name, sizes, options)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    add = parser.add_argument
    add("--server", default=SHOAL, metavar="COMMAND")
    add("--part", nargs="+", choices=PARTS, default=PARTS)
    add("--seconds", type=positive, default=3, help="length of a round (default: 3)")
    add("--rounds", type=positive, default=3, help="rounds for each (default: 3)")
    return exit_status(lambda: run(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
