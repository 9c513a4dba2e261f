"""The tables that the commands print."""

import logging
import sys
from collections.abc import Sequence
from contextlib import closing

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from shoal.ipc.reports.models import Change, Outcome
from shoal.log import logs
from shoal.log.records import Fields, escaped
from shoal.log.sink import Sink


def print_startup(outcomes: Sequence[Outcome], serving: bool, addresses: dict[str, str]) -> None:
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
    with closing(Sink(1)) as sink:  # The server goes on, even if nobody is reading.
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


def rendered(table: RenderableType) -> str:
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # Never cut a name short in a log.
    with console.capture() as capture:
        console.print(table)
    return capture.get()
