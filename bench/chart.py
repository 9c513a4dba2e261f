"""Turns the yardstick's JSON, for Triton and then Shoal, into a Markdown table and a chart."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bench.overload.report import GUIDE, LINES, STYLE

TITLES = {
    "tiny-1": "Small, 1 client",
    "tiny-64": "Small, 64 clients",
    "image-binary": "602 KB binary",
    "image-json": "3 MB JSON",
    "ensemble": "Small ensemble",
    "ensemble-image": "Image ensemble",
    "text": "MiniLM in Python",
    "text-native": "MiniLM, ONNX backend",
}


def print_table(workloads: dict[str, Any]) -> None:
    for name, result in workloads.items():
        servers = result["servers"]
        cells = [f"`{name}`", *(f"{one['requests_per_s']:,.0f}" for one in servers)]
        cells.append(f"**{result['b_over_a']['requests_per_s']:.2f}**")
        cells += [f"{one['p99_ms']:.3g}" for one in servers]
        cells += [f"{one['cpu_us_per_request']:,.0f}" for one in servers]
        print(f"| {' | '.join(cells)} |")


def plot(workloads: dict[str, Any], path: Path) -> None:
    ratios = [result["b_over_a"]["requests_per_s"] for result in workloads.values()]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(6.4, 2.8), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh([TITLES[name] for name in workloads], ratios, color=LINES[0][0])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, **GUIDE)
        axes.set_xticks([0, 1, 2], ["0", "Triton", "Twice Triton"])
        axes.invert_yaxis()
        axes.set_title("HTTP requests a second, as a multiple of Triton's", loc="left")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("file", type=Path, help="where to write the chart")
    file, workloads = parser.parse_args().file, json.load(sys.stdin)["workloads"]
    if failed := [name for name, result in workloads.items() if "error" in result]:
        sys.exit(f"no chart: {', '.join(failed)} failed")
    print_table(workloads)
    plot(workloads, file)
