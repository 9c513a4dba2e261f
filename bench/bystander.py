"""Time tiny HTTP requests to a server that is busy with the yardstick's `image-json` load.

The tiny requests go to another model, one at a time with a random pause before each. Sent without
a pause they would be a load of their own, and most would fall in the moments when the server is
free.
"""

import argparse
import http.client
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from random import Random

from bench.server import HOST, BenchmarkError, Server, exit_status, free_ports, start_server
from bench.workloads import HERE, WORKLOADS, decode_output, verify
from bench.wrk import WARMUP_S, run_wrk, wrk_command
from bench.yardstick import positive

LOAD = WORKLOADS["image-json"]
TINY = WORKLOADS["tiny-1"]
MAX_PAUSE_S = 0.02
REPLY_LIMIT_S = 20


@dataclass(frozen=True)
class BystanderRound:
    p50_ms: float
    p99_ms: float
    tiny_requests: int
    load_requests_per_s: float


def time_tiny_requests(server: Server, load: Future[list[int]]) -> list[float]:
    """Return the milliseconds that each request took, for as long as the load ran."""
    random, cases, latencies_ms = Random(0), TINY.make_cases(), []
    with closing(http.client.HTTPConnection(HOST, server.port, timeout=REPLY_LIMIT_S)) as client:
        client.connect()
        while True:
            time.sleep(random.uniform(0, MAX_PAUSE_S))
            if load.done():
                return latencies_ms
            case = random.choice(cases)
            started_s = time.perf_counter()
            client.request("POST", f"/v2/models/{TINY.model}/infer", case.body, case.headers)
            reply = client.getresponse()
            body = reply.read()
            latencies_ms.append((time.perf_counter() - started_s) * 1000)
            if reply.status != 200 or not case.is_right(decode_output(reply, body)):
                raise BenchmarkError(f"wrong reply (status {reply.status}): {body[:300]!r}")


def measure(server: Server, wrk_arguments: list[str], seconds: int) -> BystanderRound:
    run_wrk(wrk_arguments, WARMUP_S)
    server.wait_until_idle()
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(run_wrk, wrk_arguments, seconds)
        latencies_ms = time_tiny_requests(server, load)
    replies, rejected, broken, duration_us, _, _ = load.result()
    server.wait_until_idle()
    if rejected or broken:
        raise BenchmarkError(f"the load failed ({rejected} non-2xx, {broken} socket errors)")
    if len(latencies_ms) < 2:
        raise BenchmarkError(f"only {len(latencies_ms)} tiny requests were answered in {seconds} s")
    percentiles_ms = statistics.quantiles(latencies_ms, n=100, method="inclusive")
    return BystanderRound(
        percentiles_ms[49], percentiles_ms[98], len(latencies_ms), replies / duration_us * 1e6
    )


def compare(options: argparse.Namespace) -> None:
    commands = {"Triton": options.triton, "Shoal": options.shoal}
    ports, cases = free_ports(options.first_port), LOAD.make_cases()
    path = f"/v2/models/{LOAD.model}/infer"
    rounds: dict[str, list[BystanderRound]] = {name: [] for name in commands}
    with ExitStack() as stack:
        turns = []
        for name, command in commands.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bystander-")))
            for model in (LOAD.model, TINY.model):
                shutil.copytree(HERE / "models" / model, folder / "models" / model)
            with_tiny = f"{command} --load-model={TINY.model}"
            server = start_server(with_tiny, folder / "models", LOAD.model, ports, {})
            stack.callback(server.close)
            for model in (LOAD.model, TINY.model):
                server.wait_until_ready(f"/v2/models/{model}/ready")
            verify(server, path, cases)
            url = f"http://{HOST}:{server.port}{path}"
            load = wrk_command(url, cases[: LOAD.timed_cases], LOAD.connections, folder)
            turns.append((name, server, load))
        for _ in range(options.rounds):
            for name, server, load in turns:
                rounds[name].append(measure(server, load, options.seconds))
            turns.reverse()  # A B, B A, ...: a steady drift favours neither.

    print("| Server | Tiny request, median ms | p99 | Tiny requests a round | Images a second |")
    print("|---|--:|--:|--:|--:|")
    for name, own in rounds.items():
        p50_ms, p99_ms, count, rate = map(statistics.median, zip(*map(astuple, own), strict=True))
        print(f"| {name} | {p50_ms:.1f} | {p99_ms:.1f} | {count:.0f} | {rate:.0f} |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.bystander", description=__doc__)
    add = parser.add_argument
    add("--triton", required=True, metavar="COMMAND")
    add("--shoal", required=True, metavar="COMMAND")
    add("--seconds", type=positive, default=5, help="length of a round (default: 5)")
    add("--rounds", type=positive, default=3, help="rounds per server (default: 3)")
    add("--first-port", type=positive, default=19200, help="default: 19200")
    options = parser.parse_args()
    if not shutil.which("wrk"):
        parser.error("wrk is not installed")
    return exit_status(partial(compare, options))


if __name__ == "__main__":
    sys.exit(main())
