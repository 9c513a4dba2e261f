"""Lays out a server's status, for `shoal status` and `shoal top`.

Names and reasons come from models and clients. Each goes through `plain` into a `Text`, so that
neither rich nor the terminal takes any of it for an order.
"""

from collections.abc import Iterator
from typing import Final

from rich.console import Group
from rich.table import Table
from rich.text import Text

from shoal.cli.figures import Instance, Status, Version
from shoal.ipc.reports.rollouts import RolloutReport, RolloutState, SideReport

_MAX_REASON_CHARS: Final = 500
_SHORT_UUID_CHARS: Final = 12  # As in GPU-8f6a1c2e.
_NUMBERS: Final = ("PID", "Req/s", "Rows/s", "Batch", "Queue", "p50", "p99", "Restarts")
_COLOURS: Final = {
    **dict.fromkeys(("ready", "idle", "busy"), "green"),
    **dict.fromkeys(("unavailable", "quarantined", "benched"), "red"),
    "asleep": "blue",
}


def plain(text: str) -> str:
    """On one line, with whatever is not printable spelled out."""
    cut = text[:_MAX_REASON_CHARS] + ("..." if len(text) > _MAX_REASON_CHARS else "")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in cut)


def board(status: Status, recent: bool, max_rows: int | None = None) -> Group:
    """`recent` takes batch sizes and quantiles over the status's period, and not since loading."""
    rows = sum(1 + len(version.instances) for version in status.models)
    notes = list(_notes(status))
    brief = max_rows is not None and rows + len(notes) > max_rows
    period = f"the last {status.period_secs:.1f} s"
    legend = f"Rates over {period}; batch sizes and times since each version was loaded."
    if recent:
        legend = f"Rates, batch sizes and times over {period}."
    if brief:
        legend += " Working instances are hidden."
    table = _table(status, recent, brief) if status.models else Text("No model is loaded.")
    return Group(_headline(status), Text(legend, "dim"), *notes, Text(), table)


def _headline(status: Status) -> Text:
    if status.ready:
        line = Text.assemble(("Ready", "bold green"))
    else:
        line = Text.assemble(("Not ready", "bold red"), f": {plain(', '.join(status.reasons))}")
    line.append(f". Frontends: {status.frontends}.")
    if status.weight is not None:
        line.append(f" Weight: {status.weight}%.")
    return line


def _notes(status: Status) -> Iterator[Text]:
    for failure in status.load_failures:
        subject = failure.model + (f"/{failure.version}" if failure.version is not None else "")
        yield _note(subject, "failed to load", failure.reason)
    for version in status.models:
        subject = f"{version.name}/{version.version}"
        if version.reason:
            yield _note(subject, f"is {version.state}", version.reason)
        if version.demotion:
            yield _note(subject, "has lost its traffic", version.demotion)
        if version.failure_rate:
            yield _note(subject, "is failing", f"{version.failure_rate:.3g} requests a second")
        for one in version.instances:
            if one.reason and not (version.reason or _works(one)):
                yield _note(f"{subject} {one.name}", f"is {one.state}", one.reason)
    for hold in status.rolled_back:
        text = f"is rolled back to release {hold.release}, until its files change"
        yield Text(f"{plain(hold.model)} {text}", "yellow")
    for snapshot in status.snapshots:
        amount = f"{snapshot.done_bytes >> 20} of {snapshot.total_bytes >> 20} MiB"
        yield Text(f"{plain(snapshot.model)}: taking a snapshot, {amount}", "yellow")
    for rollout in status.rollouts:
        releases = ", ".join(one.new for one in rollout.releases if one.new)
        yield Text(f"{describe_rollout(rollout)}. New release: {releases}", "yellow")


def describe_rollout(report: RolloutReport) -> str:
    kind = "shadow" if report.shadow else "rollout"
    if report.state is RolloutState.LOADING:
        return f"{plain(report.model)}: {kind} is loading the new release"
    stage = f"at step {report.step} of {len(report.steps)}, {report.percent}%"
    if report.state is not RolloutState.RUNNING:
        stage = "is complete" if report.state is RolloutState.COMPLETED else "has gone back"
    sides = f"new {_side(report.new)}; old {_side(report.old)}"
    return f"{plain(report.model)}: {kind} {stage}: {sides}"


def _side(side: SideReport) -> str:
    times = f"p50 {_time(side.p50_ms)}, p95 {_time(side.p95_ms)}"
    return f"{side.requests} requests, {side.errors} errors, {times}"


def _note(subject: str, predicate: str, reason: str) -> Text:
    return Text.assemble((f"{plain(subject)} {predicate}", "red"), f": {plain(reason)}")


def _table(status: Status, recent: bool, brief: bool) -> Table:
    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False)
    table.add_column("Model", overflow="fold")
    table.add_column("State", no_wrap=True)
    table.add_column("Device", overflow="fold")
    for heading in _NUMBERS:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Release", overflow="fold")
    table.add_column("Share", justify="right", no_wrap=True)
    for version in status.models:
        table.add_row(*_version_row(version, recent))
        for instance in version.instances:
            if not (brief and _works(instance)):
                table.add_row(*_instance_row(instance, recent))
    return table


def _version_row(one: Version, recent: bool) -> list[Text]:
    cells = [
        "",
        "",
        _number(one.rate),
        _number(one.row_rate),
        _number(one.recent_batch_size if recent else one.batch_size),
        str(one.queue),
        _time(one.recent_p50_ms if recent else one.p50_ms),
        _time(one.recent_p99_ms if recent else one.p99_ms),
        str(one.restarts),
        one.release,
        f"{100 * one.share:.3g}%",
    ]
    return [Text(f"{plain(one.name)}/{one.version}", "bold"), _state(one.state), *map(Text, cells)]


def _instance_row(one: Instance, recent: bool) -> list[Text]:
    cells = [
        ",".join(plain(uuid[:_SHORT_UUID_CHARS]) for uuid in one.device.split(",")),
        str(one.pid or "-"),
        "",
        _number(one.row_rate),
        _number(one.recent_batch_size if recent else one.batch_size),
        *("", "", ""),
        str(one.restarts),
    ]
    state = "retiring" if one.retiring and _works(one) else one.state
    return [Text(f"  {plain(one.name)}"), _state(state), *map(Text, cells)]


def _works(instance: Instance) -> bool:
    return instance.state in ("idle", "busy")


def _state(state: str) -> Text:
    return Text(state, _COLOURS.get(state, "yellow"))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.{1 if value < 100 else 0}f}"


def _time(time_ms: float | None) -> str:
    if time_ms is None:
        return "-"
    if time_ms >= 1000:
        return f"{_number(time_ms / 1000)}s"
    return f"{time_ms:.2f}ms" if time_ms < 1 else f"{_number(time_ms)}ms"
