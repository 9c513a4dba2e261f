"""`shoal rollout`: starts a rollout in the server, and shows its progress until it ends."""

import argparse
import re
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Final

from shoal.cli.control_socket import ask, parse_with_settings
from shoal.cli.operate.common import (
    add_model_options,
    errors_as_json,
    model_name,
    snapshot_progress_printer,
)
from shoal.cli.output import describe_rollout, print_json, printable_line
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc.messages.commands import GetRollout, StartRollout
from shoal.ipc.reports.rollouts import RolloutPlan, RolloutReport, RolloutState

_DEFAULTS: Final = RolloutPlan()
_POLL_INTERVAL_S: Final = 0.2
_PROGRESS_INTERVAL_S: Final = 5  # How often to print a line while the step stays the same.
_ANSWER_WAIT_S: Final = 30
_MAX_SECONDS: Final = 7 * 86400
_MAX_REQUESTS: Final = 10**9


def run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    _add_arguments(parser)
    options, settings = parse_with_settings(parser, argv)
    with errors_as_json(options):
        if options.watch:
            report = ask(settings, GetRollout(options.model), _ANSWER_WAIT_S).rollout
        else:
            command = StartRollout(options.model, _plan(options))
            report = ask(
                settings, command, options.wait_secs, snapshot_progress_printer(settings)
            ).rollout
        if not options.detach:
            report = _follow(report, settings, options)
    if options.json:
        print_json(report)
    else:
        print("\n".join(_summary(report)))
    return int(report.state is RolloutState.ROLLED_BACK)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = (
        "Moves a model's requests to the release that is now in the repository, step by step, "
        "and goes back if that is clearly worse. Ctrl-C leaves it running in the server, and "
        "`shoal rollback MODEL` ends it."
    )
    add_model_options(parser, summary, wait_s=86400)
    add = parser.add_argument
    add("model", metavar="MODEL", type=model_name)
    add("--steps", metavar="PERCENTS", help="the new release's share at each; default: 5,25,100")
    add("--shadow", action="store_true", help="send it copies, drop its answers, and compare them")
    for flag, kind, meaning in (
        ("step_secs", float, "a step lasts at least this long"),
        ("step_requests", int, "and until the new release has answered this many requests"),
        ("step_limit_secs", float, "go back if a step has not had enough requests by then"),
        ("max_slowdown", float, "how many times slower than the old release the new may be"),
    ):
        default, text = getattr(_DEFAULTS, flag), f"{meaning}; default: %(default)s"
        add(f"--{flag.replace('_', '-')}", type=kind, default=default, metavar="N", help=text)
    add("--detach", action="store_true", help="do not wait for it to end")
    add("--watch", action="store_true", help="follow the model's latest rollout, and start none")


def _plan(options: argparse.Namespace) -> RolloutPlan:
    if not 0 <= options.step_secs < options.step_limit_secs <= _MAX_SECONDS:
        limits = f"at least 0 and less than --step-limit-secs, which may be up to {_MAX_SECONDS}"
        raise ShoalError(f"--step-secs must be {limits}")
    if not 1 <= options.step_requests <= _MAX_REQUESTS:
        raise ShoalError(f"--step-requests must be from 1 to {_MAX_REQUESTS}")
    if not 1 <= options.max_slowdown < float("inf"):
        raise ShoalError("--max-slowdown must be a number from 1 up")
    if options.steps is None:
        steps = (100,) if options.shadow else _DEFAULTS.steps
    else:
        steps = _parse_steps(options.steps, options.shadow)
    return RolloutPlan(
        steps,
        options.step_secs,
        options.step_requests,
        options.step_limit_secs,
        options.max_slowdown,
        options.shadow,
    )


def _parse_steps(text: str, shadow: bool) -> tuple[int, ...]:
    matches = [re.fullmatch(r"\s*([0-9]{1,3})%?\s*", part) for part in text.split(",")]
    steps = tuple(int(match[1]) for match in matches if match)
    if len(steps) < len(matches) or any(a >= b for a, b in pairwise((0, *steps, 101))):
        example = "rising whole percentages from 1 to 100, such as 5,25,100"
        raise ShoalError(f"--steps takes {example}, and not {text!r}")
    if steps[-1] != 100 and not shadow:
        hint = "to keep a lasting split, use versions and shoal.traffic"
        raise ShoalError(f"the last of --steps must be 100; {hint}")
    return steps


def _follow(
    report: RolloutReport, settings: Settings, options: argparse.Namespace
) -> RolloutReport:
    """Print the progress of a rollout until it ends, and return its final report."""
    stream = sys.stderr if options.json else sys.stdout
    deadline_s = time.monotonic() + options.wait_secs
    shown_step, next_line_s = -1, 0.0
    still_running = (
        f"the rollout goes on; `shoal rollout {printable_line(report.model)} --watch` follows it"
    )
    try:
        while report.state in (RolloutState.LOADING, RolloutState.RUNNING):
            if (now_s := time.monotonic()) > deadline_s:
                raise ShoalError(
                    f"waited for {options.wait_secs:g} s (--wait-secs); {still_running}"
                )
            if report.step != shown_step or now_s >= next_line_s:
                shown_step, next_line_s = report.step, now_s + _PROGRESS_INTERVAL_S
                print(describe_rollout(report), file=stream, flush=True)
            time.sleep(_POLL_INTERVAL_S)
            report = ask(settings, GetRollout(report.model), _ANSWER_WAIT_S).rollout
    except KeyboardInterrupt:
        print(still_running, file=sys.stderr)
        raise
    return report


def _summary(report: RolloutReport) -> Iterator[str]:
    yield describe_rollout(report)
    for one in report.releases:
        yield f"  {printable_line(one.model)}: release {one.old or 'none'} -> {one.new or 'none'}"
    if shadow := report.shadow:
        yield f"{shadow.different} of {shadow.compared} answers differ from the old release's"
        for output in shadow.outputs:
            line = f"  {printable_line(output.name)}: differs in {output.different}"
            if output.max_abs_difference is not None:
                line += f", by {output.max_abs_difference:.6g} at most"
                line += f" and {output.mean_abs_difference:.6g} on average"
            yield line
    if report.state is RolloutState.ROLLED_BACK:
        yield f"The old release serves on: {printable_line(report.reason)}"
    elif report.state is RolloutState.COMPLETED:
        yield "The old release still serves." if report.shadow else "The new release serves."
