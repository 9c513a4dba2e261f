"""Commands that change a running server: reload, load, unload, rollback, drain and undrain."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Final

import msgspec

from shoal.cli.board import plain
from shoal.cli.control_socket import ask, operator_parser, parse
from shoal.cli.report import print_outcomes
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc.messages.commands import (
    ChangeReply,
    Command,
    GetStatus,
    LoadModels,
    Reload,
    Rollback,
    SetDraining,
    UnloadModel,
)
from shoal.ipc.reports.models import Change, Outcome

LOAD_WAIT_S: Final = 3600
_PROGRESS_WAIT_S: Final = 2


def reload(argv: Sequence[str]) -> int:
    parser = model_parser("reload", "Rescans the repository, or only these models.")
    parser.add_argument("models", nargs="*", metavar="MODEL", type=model_name)
    options, settings = parse(parser, argv)
    with errors_as_json(options):
        outcomes = _change(settings, Reload(tuple(options.models)), options)
    if not (outcomes or options.json):
        print("there are no models to reload")
    return _print(outcomes, options)


def load(argv: Sequence[str]) -> int:
    parser = model_parser("load", "Loads or reloads models, in explicit mode.")
    parser.add_argument("models", nargs="+", metavar="MODEL", type=model_name)
    options, settings = parse(parser, argv)
    with errors_as_json(options):
        outcomes = _change(settings, LoadModels(tuple(options.models)), options)
    return _print(outcomes, options)


def unload(argv: Sequence[str]) -> int:
    parser = model_parser("unload", "Unloads models, in explicit mode.")
    parser.add_argument("models", nargs="+", metavar="MODEL", type=model_name)
    parser.add_argument(
        "--dependents", action="store_true", help="also the steps that were loaded only for them"
    )
    options, settings = parse(parser, argv)
    outcomes: list[Outcome] = []
    with errors_as_json(options):
        for name in dict.fromkeys(options.models):
            # The repository API takes an unknown name in silence, as Triton's does.
            unknown = Outcome(name, Change.FAILED, reason=f"model {name!r} is not loaded")
            command = UnloadModel(name, options.dependents, by_operator=True)
            outcomes += _change(settings, command, options) or [unknown]
    return _print(outcomes, options)


def rollback(argv: Sequence[str]) -> int:
    summary = "Returns a model, and those that changed with it, to the previous release."
    parser = model_parser("rollback", summary)
    parser.add_argument("model", metavar="MODEL", type=model_name)
    parser.add_argument(
        "--to", metavar="RELEASE", type=_release, help="one that `shoal history` lists"
    )
    options, settings = parse(parser, argv)
    with errors_as_json(options):
        outcomes = _change(settings, Rollback(options.model, options.to or ""), options)
    return _print(outcomes, options)


def drain(argv: Sequence[str]) -> int:
    options, settings = parse(operator_parser("drain", wait_s=30), argv)
    ask(settings, SetDraining(True), options.wait_secs)
    print("the server reports that it is not ready, and still serves what it is sent")
    return 0


def undrain(argv: Sequence[str]) -> int:
    options, settings = parse(operator_parser("undrain", wait_s=30), argv)
    ask(settings, SetDraining(False), options.wait_secs)
    print("the server reports its readiness again")
    return 0


def model_parser(name: str, summary: str, wait_s: float = LOAD_WAIT_S) -> argparse.ArgumentParser:
    parser = operator_parser(name, wait_s, summary)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    return parser


def model_name(argument: str) -> str:
    """A shell completes the name of a folder with a slash."""
    return _text(argument).rstrip("/")


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2), flush=True)


@contextmanager
def errors_as_json(options: argparse.Namespace) -> Iterator[None]:
    """Under `--json`, standard output has one JSON object whatever happens."""
    try:
        yield
    except ShoalError as error:
        if options.json:
            print_json({"error": error.message})
        raise


def snapshot_progress(settings: Settings) -> Callable[[], None]:
    """Return a function that says on standard error how far the server's snapshots have got."""
    shown: dict[str, int] = {}

    def show() -> None:
        with suppress(ShoalError):  # The command's own answer will tell what is wrong.
            overview = ask(settings, GetStatus(), _PROGRESS_WAIT_S).overview
            for one in overview.snapshots:
                percent = 100 * one.done_bytes // one.total_bytes
                if shown.get(one.model) != percent:
                    shown[one.model] = percent
                    amount = f"{percent}% of {one.total_bytes >> 20} MiB"
                    print(f"{plain(one.model)}: taking a snapshot, {amount}", file=sys.stderr)

    return show


def _release(argument: str) -> str:
    if not argument:
        raise argparse.ArgumentTypeError("it is empty")
    return _text(argument)


def _text(argument: str) -> str:
    return os.fsencode(argument).decode(errors="replace")


def _change(
    settings: Settings, command: Command[ChangeReply], options: argparse.Namespace
) -> list[Outcome]:
    return ask(settings, command, options.wait_secs, snapshot_progress(settings)).outcomes


def _print(outcomes: list[Outcome], options: argparse.Namespace) -> int:
    if options.json:
        print_json({"models": outcomes})
    else:
        print_outcomes(outcomes)
    return int(any(outcome.change is Change.FAILED for outcome in outcomes))
