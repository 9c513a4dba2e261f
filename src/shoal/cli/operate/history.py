"""`shoal history`: lists the releases that a model has served, newest first.

`HistoryJson` is the output of `--json`. Scripts rely on its fields: add new ones, but do not rename
or remove any.
"""

import argparse
from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec import Struct
from rich import box
from rich.table import Table
from rich.text import Text

from shoal.cli.control_socket import ask, parse_with_settings
from shoal.cli.operate.common import add_model_options, errors_as_json, model_name
from shoal.cli.output import print_json, printable_line, rendered
from shoal.ipc.messages.commands import GetHistory
from shoal.ipc.reports.history import HistoryAction, HistoryReport


class HistoryRow(Struct):
    """One change to the model, such as a load or a rollback."""

    time: str
    action: HistoryAction
    release: str | None  # None for an unload.
    versions: tuple[int, ...]
    serving: bool
    rolled_back: bool
    stored: bool  # Whether the release is still in the store, so that a rollback can return to it.
    note: str


class HistoryJson(Struct):
    model: str
    release: str | None  # The release that serves now.
    held: bool  # Whether a rollback is in force, so that the model does not follow the repository.
    history: list[HistoryRow]


def run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    add_model_options(parser, "Lists the releases that a model has served.", wait_s=10)
    parser.add_argument("model", metavar="MODEL", type=model_name)
    options, settings = parse_with_settings(parser, argv)
    with errors_as_json(options):
        answer = ask(settings, GetHistory(options.model), options.wait_secs).history
    report = _report(options.model, answer)
    if options.json:
        print_json(report)
        return 0
    print(rendered(_table(report)), end="")
    if report.held:
        print("It is rolled back, and stays so until its files in the repository change.")
    return 0


def _report(model: str, answer: HistoryReport) -> HistoryJson:
    entries: list[HistoryRow] = []
    for one in reversed(answer.history.entries):
        took_effect = one.action is not HistoryAction.ABANDONED_ROLLOUT
        # Only the newest entry of the release that serves is marked as serving.
        may_be_marked = took_effect and not any(entry.serving for entry in entries)
        entries.append(
            HistoryRow(
                datetime.fromtimestamp(one.time_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
                one.action,
                one.release or None,
                one.versions,
                may_be_marked and bool(one.release) and one.release == answer.serving,
                one.undone or not took_effect,
                one.release in answer.stored,
                one.note,
            )
        )
    return HistoryJson(model, answer.serving or None, answer.history.hold is not None, entries)


def _table(report: HistoryJson) -> Table:
    table = Table("Time", "Action", "Release", "Versions", "State", box=box.SIMPLE_HEAD)
    for entry in report.history:
        facts = {
            "serving": entry.serving,
            "rolled back": entry.rolled_back,
            "no longer stored": entry.release and not entry.stored,
            printable_line(entry.note): entry.note,
        }
        state = "; ".join(fact for fact, applies in facts.items() if applies)
        cells = [
            entry.time,
            entry.action,
            entry.release or "-",
            ", ".join(map(str, entry.versions)),
        ]
        table.add_row(*map(Text, cells), Text(state, "green" if entry.serving else ""))
    return table
