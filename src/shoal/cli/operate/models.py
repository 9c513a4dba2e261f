"""`shoal reload`, `load`, `unload` and `rollback`, which change the models that a server runs.

Each waits until the change is complete, prints the outcome for every model, and exits with status 1
if any of them failed.
"""

import argparse
from collections.abc import Sequence

from shoal.cli.control_socket import ask, parse_with_settings
from shoal.cli.operate.common import (
    add_model_options,
    errors_as_json,
    model_name,
    release_id,
    snapshot_progress_printer,
)
from shoal.cli.output import print_json, print_outcomes
from shoal.config.server.settings import Settings
from shoal.ipc.messages.commands import (
    ChangeReply,
    Command,
    LoadModels,
    Reload,
    Rollback,
    UnloadModel,
)
from shoal.ipc.reports.models import Change, Outcome


def reload(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    add_model_options(parser, "Rescans the repository, or only these models.")
    parser.add_argument("models", nargs="*", metavar="MODEL", type=model_name)
    options, settings = parse_with_settings(parser, argv)
    with errors_as_json(options):
        outcomes = _request_change(settings, Reload(tuple(options.models)), options)
    if not (outcomes or options.json):
        print("there are no models to reload")
    return _report(outcomes, options)


def load(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    add_model_options(parser, "Loads or reloads models, in explicit mode.")
    parser.add_argument("models", nargs="+", metavar="MODEL", type=model_name)
    options, settings = parse_with_settings(parser, argv)
    with errors_as_json(options):
        outcomes = _request_change(settings, LoadModels(tuple(options.models)), options)
    return _report(outcomes, options)


def unload(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    add_model_options(parser, "Unloads models, in explicit mode.")
    parser.add_argument("models", nargs="+", metavar="MODEL", type=model_name)
    parser.add_argument(
        "--dependents", action="store_true", help="also the steps that were loaded only for them"
    )
    options, settings = parse_with_settings(parser, argv)
    outcomes: list[Outcome] = []
    with errors_as_json(options):
        for name in dict.fromkeys(options.models):
            # Like Triton, the server ignores a name that is not loaded, and reports no outcome for
            # it. An operator should be told.
            unknown = Outcome(name, Change.FAILED, reason=f"model {name!r} is not loaded")
            command = UnloadModel(name, options.dependents, by_operator=True)
            outcomes += _request_change(settings, command, options) or [unknown]
    return _report(outcomes, options)


def rollback(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    summary = "Returns a model, and those that changed with it, to the previous release."
    add_model_options(parser, summary)
    parser.add_argument("model", metavar="MODEL", type=model_name)
    parser.add_argument(
        "--to", metavar="RELEASE", type=release_id, help="one that `shoal history` lists"
    )
    options, settings = parse_with_settings(parser, argv)
    with errors_as_json(options):
        outcomes = _request_change(settings, Rollback(options.model, options.to or ""), options)
    return _report(outcomes, options)


def _request_change(
    settings: Settings, command: Command[ChangeReply], options: argparse.Namespace
) -> list[Outcome]:
    return ask(settings, command, options.wait_secs, snapshot_progress_printer(settings)).outcomes


def _report(outcomes: list[Outcome], options: argparse.Namespace) -> int:
    """Print the outcomes, and return the exit status."""
    if options.json:
        print_json({"models": outcomes})
    else:
        print_outcomes(outcomes)
    return int(any(outcome.change is Change.FAILED for outcome in outcomes))
