"""Lays out a server's status as text and a table, for `shoal status` and `shoal top`.

Names and reasons come from models and clients, so they cannot be trusted. Each goes through
`printable_line` into a `Text`, so that rich reads no markup in it and the terminal no escape code.
"""

from collections.abc import Iterator
from typing import Final

from rich.console import Group
from rich.table import Table
from rich.text import Text

from shoal.cli.output import describe_rollout, format_duration, format_number, printable_line
from shoal.cli.status.figures import InstanceFigures, ServerStatus, VersionFigures

_SHORT_UUID_CHARS: Final = 12  # Enough to show a UUID as GPU-8f6a1c2e.
_NUMERIC_COLUMNS: Final = ("PID", "Req/s", "Rows/s", "Batch", "Queue", "p50", "p99", "Restarts")
_COLOURS: Final = {
    **dict.fromkeys(("ready", "idle", "busy"), "green"),
    **dict.fromkeys(("unavailable", "quarantined", "benched"), "red"),
    "asleep": "blue",
}


def status_view(status: ServerStatus, recent: bool, max_rows: int | None = None) -> Group:
    """Lay out a headline, a note for everything that is wrong or under way, and the table.

    With `recent`, batch sizes and quantiles cover the status's period instead of the whole time
    since loading. If there would be more than `max_rows` rows, working instances are left out.
    """
    rows = sum(1 + len(version.instances) for version in status.models)
    notes = list(_notes(status))
    hide_working = max_rows is not None and rows + len(notes) > max_rows
    period = f"the last {status.period_secs:.1f} s"
    legend = f"Rates over {period}; batch sizes and times since each version was loaded."
    if recent:
        legend = f"Rates, batch sizes and times over {period}."
    if hide_working:
        legend += " Working instances are hidden."
    table = _table(status, recent, hide_working) if status.models else Text("No model is loaded.")
    return Group(_headline(status), Text(legend, "dim"), *notes, Text(), table)


def _headline(status: ServerStatus) -> Text:
    if status.ready:
        line = Text.assemble(("Ready", "bold green"))
    else:
        line = Text.assemble(
            ("Not ready", "bold red"), f": {printable_line(', '.join(status.reasons))}"
        )
    line.append(f". Frontends: {status.frontends}.")
    if status.weight is not None:
        line.append(f" Weight: {status.weight}%.")
    return line


def _notes(status: ServerStatus) -> Iterator[Text]:
    for failure in status.load_failures:
        subject = failure.model + (f"/{failure.version}" if failure.version is not None else "")
        yield _error_note(subject, "failed to load", failure.reason)
    for version in status.models:
        subject = f"{version.name}/{version.version}"
        if version.reason:
            yield _error_note(subject, f"is {version.state}", version.reason)
        if version.demotion:
            yield _error_note(subject, "has lost its traffic", version.demotion)
        if version.failure_rate:
            yield _error_note(
                subject, "is failing", f"{version.failure_rate:.3g} requests a second"
            )
        for one in version.instances:
            if one.reason and not (version.reason or _is_working(one)):
                yield _error_note(f"{subject} {one.name}", f"is {one.state}", one.reason)
    for hold in status.rolled_back:
        text = f"is rolled back to release {hold.release}, until its files change"
        yield Text(f"{printable_line(hold.model)} {text}", "yellow")
    for snapshot in status.snapshots:
        amount = f"{snapshot.done_bytes >> 20} of {snapshot.total_bytes >> 20} MiB"
        yield Text(f"{printable_line(snapshot.model)}: taking a snapshot, {amount}", "yellow")
    for rollout in status.rollouts:
        releases = ", ".join(one.new for one in rollout.releases if one.new)
        yield Text(f"{describe_rollout(rollout)}. New release: {releases}", "yellow")


def _error_note(subject: str, predicate: str, reason: str) -> Text:
    return Text.assemble(
        (f"{printable_line(subject)} {predicate}", "red"), f": {printable_line(reason)}"
    )


def _table(status: ServerStatus, recent: bool, hide_working: bool) -> Table:
    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False)
    table.add_column("Model", overflow="fold")
    table.add_column("State", no_wrap=True)
    table.add_column("Device", overflow="fold")
    for heading in _NUMERIC_COLUMNS:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Release", overflow="fold")
    table.add_column("Share", justify="right", no_wrap=True)
    for version in status.models:
        table.add_row(*_version_row(version, recent))
        for instance in version.instances:
            if not (hide_working and _is_working(instance)):
                table.add_row(*_instance_row(instance, recent))
    return table


def _version_row(one: VersionFigures, recent: bool) -> list[Text]:
    cells = [
        "",
        "",
        format_number(one.rate),
        format_number(one.row_rate),
        format_number(one.recent_batch_size if recent else one.batch_size),
        str(one.queue),
        format_duration(one.recent_p50_ms if recent else one.p50_ms),
        format_duration(one.recent_p99_ms if recent else one.p99_ms),
        str(one.restarts),
        one.release,
        f"{100 * one.share:.3g}%",
    ]
    return [
        Text(f"{printable_line(one.name)}/{one.version}", "bold"),
        _state_cell(one.state),
        *map(Text, cells),
    ]


def _instance_row(one: InstanceFigures, recent: bool) -> list[Text]:
    cells = [
        ",".join(printable_line(uuid[:_SHORT_UUID_CHARS]) for uuid in one.device.split(",")),
        str(one.pid or "-"),
        "",
        format_number(one.row_rate),
        format_number(one.recent_batch_size if recent else one.batch_size),
        *("", "", ""),
        str(one.restarts),
    ]
    state = "retiring" if one.retiring and _is_working(one) else one.state
    return [Text(f"  {printable_line(one.name)}"), _state_cell(state), *map(Text, cells)]


def _is_working(instance: InstanceFigures) -> bool:
    return instance.state in ("idle", "busy")


def _state_cell(state: str) -> Text:
    return Text(state, _COLOURS.get(state, "yellow"))
