"""Offer Shoal and Triton from half to three times a model's capacity, with a 100 ms deadline.

Triton is measured twice: with the same requests as Shoal, and with the shorter queue timeout that
serves it best. The exit status is 1 if any reply is neither a right answer nor a 503.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from bench.faults.cases import DEADLINE_CAPACITY
from bench.faults.subject import MODELS
from bench.overload import report
from bench.overload.trial import DEADLINE_MS, MODEL, Point, measure
from bench.server import BenchmarkError, Server, free_ports, start_server

LOADS = (0.5, 0.75, 1, 1.5, 2, 3)
TUNING_LOADS = (1, 3)
# Sent as each request's `timeout`, which the model lets take the place of its queue's.
TUNING_TIMEOUTS_MS = (20, 35, 50, 60, 70, 80, 90)


@contextmanager
def serving(command: str, ports: Iterator[int]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="overload-") as folder:
        repository = Path(folder, "models")
        shutil.copytree(MODELS / MODEL, repository / MODEL)
        with closing(start_server(command, repository, MODEL, ports, {})) as server:
            server.wait_until_ready(f"/v2/models/{MODEL}/ready")
            yield server


def try_timeouts(triton: Server, seconds: float, seed: int) -> dict[int, list[Point]]:
    trials = {}
    for timeout_ms in TUNING_TIMEOUTS_MS:
        print(f"trying Triton with {timeout_ms} ms", file=sys.stderr)
        trials[timeout_ms] = [
            measure(triton, load, timeout_ms, seconds, seed) for load in TUNING_LOADS
        ]
    return trials


def sweep(
    series: dict[str, tuple[Server, int]], seconds: float, seed: int
) -> dict[str, list[Point]]:
    """Each series is a server and a timeout. At each load, all get the same arrivals."""
    curves: dict[str, list[Point]] = {name: [] for name in series}
    order = list(series)
    for index, load in enumerate(LOADS):
        print(f"offering {load:g} times capacity", file=sys.stderr)
        for name in order:
            server, timeout_ms = series[name]
            curves[name].append(measure(server, load, timeout_ms, seconds, seed + index))
        order.reverse()  # A steady drift favours none.
    return curves


def compare(shoal: Server, triton: Server, options: argparse.Namespace) -> int:
    """Print and plot the figures, and return the number of failures."""
    trials = try_timeouts(triton, options.seconds / 2, options.seed)
    best_ms = max(trials, key=lambda ms: statistics.mean(point.goodput for point in trials[ms]))
    series = {
        "Shoal": (shoal, DEADLINE_MS),
        "Triton": (triton, DEADLINE_MS),
        f"Triton, tuned to {best_ms} ms": (triton, best_ms),
    }
    curves = sweep(series, options.seconds, options.seed + 1)

    print(f"Shares are of capacity: {DEADLINE_CAPACITY:.0f} requests a second in theory.\n")
    report.print_tuning(trials, best_ms)
    report.print_curves(curves)
    runs = curves | {f"trying {timeout_ms} ms": points for timeout_ms, points in trials.items()}
    report.print_lag(runs)
    report.plot(curves, options.plot)
    print(f"The plot is in {options.plot}.")
    return sum(point.failures for points in runs.values() for point in points)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.overload", description=__doc__)
    add = parser.add_argument
    add("--shoal", required=True, metavar="COMMAND")
    add("--triton", required=True, metavar="COMMAND")
    add("--plot", type=Path, required=True, metavar="FILE", help="an .svg or a .png to write")
    add("--seconds", type=float, default=6, help="counted at each load (default: 6)")
    add("--seed", type=int, default=0, help="of the arrivals (default: 0)")
    add("--first-port", type=int, default=19200, help="default: 19200")
    options = parser.parse_args()
    if options.seconds <= 0:
        parser.error("--seconds must be above 0")
    if options.plot.suffix not in (".svg", ".png"):
        parser.error("--plot must end in .svg or .png")

    ports = free_ports(options.first_port)
    try:
        with ExitStack() as stack:
            shoal = stack.enter_context(serving(options.shoal, ports))
            triton = stack.enter_context(serving(options.triton, ports))
            failures = compare(shoal, triton, options)
    except (BenchmarkError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    if failures:
        print(f"{failures} requests got neither a right answer nor a 503", file=sys.stderr)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
