"""A model through Shoal, in turns with its bare runtime at the same batch size."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.server import HOST, SHOAL, BenchmarkError, Server, free_ports, start_server
from bench.workloads import Case, verify
from bench.wrk import Round, measure, wrk_command
from bench.yardstick import positive

LOAD_LIMIT_S = 300
# A full batch leaves at once, so the long delay only keeps batches at the size that is compared.
_CONFIG = """
max_batch_size: {batch}
dynamic_batching {{ max_queue_delay_microseconds: 100000 }}
instance_group {{ {group} }}
"""


@dataclass(frozen=True)
class Contest:
    model: Path  # Its folder, in a repository.
    cases: list[Case]  # Of one row each.
    run_bare: Callable[[], object]  # One batch, from the host's memory and back to it.


def add_options(parser: argparse.ArgumentParser, batch: int, seconds: int) -> None:
    add = parser.add_argument
    add("--server", default=SHOAL, metavar="COMMAND")
    add("--batch", type=positive, default=batch, help=f"rows in a batch (default: {batch})")
    add("--connections", type=positive, help="each sends one row (default: three batches' worth)")
    add("--seconds", type=positive, default=seconds, help=f"length of a round (default: {seconds})")
    add("--rounds", type=positive, default=3, help="rounds for each (default: 3)")
    add("--first-port", type=positive, default=19200, help="default: 19200")


def write_config(model: Path, start: str, batch: int, group: str) -> None:
    (model / "config.pbtxt").write_text(start + _CONFIG.format(batch=batch, group=group))


def compare(title: str, contest: Contest, options: argparse.Namespace) -> None:
    name, repository = contest.model.name, contest.model.parent
    path = f"/v2/models/{name}/infer"
    checked = contest.cases * max(1, options.batch // len(contest.cases))
    connections = options.connections or 3 * options.batch
    ports = free_ports(options.first_port)
    with closing(start_server(options.server, repository, name, ports, {})) as server:
        server.wait_until_ready(f"/v2/models/{name}/ready", LOAD_LIMIT_S)
        verify(server, path, checked)
        url = f"http://{HOST}:{server.port}{path}"
        load = wrk_command(url, contest.cases, connections, repository.parent)
        bare: list[float] = []
        served: list[Round] = []
        before = _counts(server, name)
        turns = [
            lambda: bare.append(_batches_a_second(contest, options.seconds) * options.batch),
            lambda: served.append(measure(server, load, options.seconds)),
        ]
        for _ in range(options.rounds):
            for turn in turns:
                turn()
            turns.reverse()  # A B, B A, ...: a steady drift favours neither.
        rows, batches = _counts(server, name) - before
        verify(server, path, checked)
    if failures := sum(one.failures for one in served):
        raise BenchmarkError(f"{failures} requests failed")

    def median(field: str) -> float:
        return statistics.median(getattr(one, field) for one in served)

    bare_rate, rate = statistics.median(bare), median("requests_per_s")
    print(f"{title}: medians of {options.rounds} x {options.seconds} s")
    print(f"bare runtime {bare_rate:10.1f} rows/s   batches of {options.batch}")
    print(
        f"Shoal        {rate:10.1f} rows/s   batches of {rows / batches:.1f}, "
        f"{connections} connections, p50 {median('p50_ms'):.1f} ms, "
        f"p99 {median('p99_ms'):.1f} ms, {median('cpu_us_per_request'):.0f} us of CPU a row"
    )
    print(f"Shoal / bare {rate / bare_rate:10.2f}", flush=True)


def _batches_a_second(contest: Contest, seconds: int) -> float:
    contest.run_bare()
    runs, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        contest.run_bare()
        runs += 1
    return runs / elapsed


def _counts(server: Server, name: str) -> np.ndarray:
    """Rows and batches so far."""
    (model,) = json.loads(server.call(f"/v2/models/{name}/stats")[1])["model_stats"]
    return np.array([model["inference_count"], model["execution_count"]])
