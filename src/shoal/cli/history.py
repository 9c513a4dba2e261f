"""`shoal history`: the releases that a model has served, newest first.

`Report` is the shape of `--json`. Scripts rely on it: add fields, and change none.
"""

from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec import Struct
from rich import box
from rich.table import Table
from rich.text import Text

from shoal.cli.board import plain
from shoal.cli.control_socket import ask, parse
from shoal.cli.operate import errors_as_json, model_name, model_parser, print_json
from shoal.cli.report import rendered
from shoal.ipc.messages.commands import GetHistory
from shoal.ipc.reports.history import HistoryAction, HistoryReport


class Entry(Struct):
    time: str
    action: HistoryAction
    release: str | None  # None for an unload.
    versions: tuple[int, ...]
    serving: bool
    rolled_back: bool
    stored: bool  # Whether a rollback could still return to it.
    note: str


class Report(Struct):
    model: str
    release: str | None  # The one that serves.
    held: bool  # Whether a rollback keeps it from following the repository.
    history: list[Entry]


def run(argv: Sequence[str]) -> int:
    parser = model_parser("history", "Lists the releases that a model has served.", wait_s=10)
    parser.add_argument("model", metavar="MODEL", type=model_name)
    options, settings = parse(parser, argv)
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


def _report(model: str, answer: HistoryReport) -> Report:
    entries: list[Entry] = []
    for one in reversed(answer.history.entries):
        took_effect = one.action is not HistoryAction.ABANDONED_ROLLOUT
        is_latest = took_effect and not any(entry.serving for entry in entries)
        entries.append(
            Entry(
                datetime.fromtimestamp(one.time_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
                one.action,
                one.release or None,
                one.versions,
                is_latest and bool(one.release) and one.release == answer.serving,
                one.undone or not took_effect,
                one.release in answer.stored,
                one.note,
            )
        )
    return Report(model, answer.serving or None, answer.history.hold is not None, entries)


def _table(report: Report) -> Table:
    table = Table("Time", "Action", "Release", "Versions", "State", box=box.SIMPLE_HEAD)
    for entry in report.history:
        facts = {
            "serving": entry.serving,
            "rolled back": entry.rolled_back,
            "no longer stored": entry.release and not entry.stored,
            plain(entry.note): entry.note,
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
