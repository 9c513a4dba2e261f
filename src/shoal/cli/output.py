"""The text, tables and JSON that several commands print."""

import json
import logging
import sys
from collections.abc import Sequence
from contextlib import closing
from typing import Final

import msgspec
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from shoal.ipc.reports.models import Change, Outcome
from shoal.ipc.reports.rollouts import RolloutReport, RolloutState, SideReport
from shoal.log import logs
from shoal.log.records import Fields, escaped
from shoal.log.sink import Sink

_MAX_UNTRUSTED_CHARS: Final = 500


def print_startup(outcomes: Sequence[Outcome], serving: bool, addresses: dict[str, str]) -> None:
    """Print how each model's first load went and, if the server is `serving`, its addresses.

    Where the output must consist of log records, the same facts are logged instead.
    """
    lines = {
        url: f"{service.upper() if service == 'http' else service:<8} {url}"
        for service, url in addresses.items()
        if serving
    }
    if logs.wants_only_records():
        for outcome in outcomes:
            _log_outcome(outcome)
        for url, line in lines.items():
            logs.write(logging.INFO, line, {"url": url})
        return
    text = _outcomes_text(outcomes) + "".join(f"{line}\n" for line in lines.values())
    encoding = sys.stdout.encoding if sys.stdout else "utf-8"
    # Unlike `print`, a sink cannot hang the server if nobody reads its output.
    with closing(Sink(1)) as sink:
        for line in text.splitlines(keepends=True):
            sink.write(line.encode(encoding, "backslashreplace"))


def print_outcomes(outcomes: Sequence[Outcome]) -> None:
    print(_outcomes_text(outcomes), end="", flush=True)


def _log_outcome(outcome: Outcome) -> None:
    fields: Fields = {
        "model": outcome.model,
        "versions": [str(version) for version in outcome.versions],
        "backend": outcome.backend,
        "instances": outcome.instances,
        "status": outcome.change.value,
    }
    level = logging.ERROR if outcome.change is Change.FAILED else logging.INFO
    message = f"at start-up: {outcome.reason or outcome.change.value}"
    logs.write(level, message, {name: value for name, value in fields.items() if value})


def _outcomes_text(outcomes: Sequence[Outcome]) -> str:
    if not outcomes:
        return ""
    table = Table("Model", "Versions", "Backend", "Instances", "Status", box=box.SIMPLE_HEAD)
    for outcome in outcomes:
        name = outcome.model if outcome.model.isprintable() else repr(outcome.model)
        cells = [name, ", ".join(map(str, outcome.versions)), outcome.backend]
        cells.append(str(outcome.instances or ""))
        status = Text(outcome.change, "red" if outcome.change is Change.FAILED else "green")
        table.add_row(*map(Text, cells), status)
    reasons = "".join(f"{escaped(outcome.reason)}\n" for outcome in outcomes if outcome.reason)
    return rendered(table) + reasons


def output_width() -> int:
    """The terminal's width. For a file or a pipe, it is so large that no name is shortened."""
    console = Console()
    return console.width if console.is_terminal else 1000


def rendered(table: RenderableType) -> str:
    """Render with rich to a string, which has colours only if standard output is a terminal."""
    console = Console(width=output_width())
    with console.capture() as capture:
        console.print(table)
    return capture.get()


def printable_line(text: str) -> str:
    """Shorten untrusted text to one line, with every unprintable character escaped."""
    cut = text[:_MAX_UNTRUSTED_CHARS] + ("..." if len(text) > _MAX_UNTRUSTED_CHARS else "")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in cut)


def describe_rollout(report: RolloutReport) -> str:
    """Say in one line how far a rollout has got, and how its two releases compare."""
    kind = "shadow" if report.shadow else "rollout"
    if report.state is RolloutState.LOADING:
        return f"{printable_line(report.model)}: {kind} is loading the new release"
    stage = f"at step {report.step} of {len(report.steps)}, {report.percent}%"
    if report.state is not RolloutState.RUNNING:
        stage = "is complete" if report.state is RolloutState.COMPLETED else "has gone back"
    sides = f"new {_describe_side(report.new)}; old {_describe_side(report.old)}"
    return f"{printable_line(report.model)}: {kind} {stage}: {sides}"


def _describe_side(side: SideReport) -> str:
    times = f"p50 {format_duration(side.p50_ms)}, p95 {format_duration(side.p95_ms)}"
    return f"{side.requests} requests, {side.errors} errors, {times}"


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.{1 if value < 100 else 0}f}"


def format_duration(time_ms: float | None) -> str:
    if time_ms is None:
        return "-"
    if time_ms >= 1000:
        return f"{format_number(time_ms / 1000)}s"
    return f"{time_ms:.2f}ms" if time_ms < 1 else f"{format_number(time_ms)}ms"


def print_json(value: object) -> None:
    """Print a struct, or plain data that contains structs, as indented JSON."""
    print(json.dumps(msgspec.to_builtins(value), indent=2), flush=True)
