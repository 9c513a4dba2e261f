"""`shoal check`: parses its arguments, runs the checks and prints what they found."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from rich.console import Console
from rich.text import Text

from shoal.cli.check.load import LoadChecker, LoadedVersion, LoadResult
from shoal.cli.check.static import Findings, ReadingOptions, check_paths
from shoal.cli.check.temporary_scheduler import LOAD_FLAGS
from shoal.cli.control_socket import check_wait
from shoal.config.server.flag_values import refuse_remote
from shoal.config.server.flags import OPTIONS, read_settings
from shoal.errors import ShoalError
from shoal.log.records import escaped

_DEFAULT_WAIT_S: Final = 3600.0
# The server's flags that matter even without --load, because they change how a model is read.
_STATIC_FLAGS: Final = ("model-config-name", "disable-auto-complete-config", "backend-directory")
_LOAD_ONLY_FLAGS: Final = ("config", *(flag for flag in LOAD_FLAGS if flag not in _STATIC_FLAGS))


def run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Print what is wrong with each path in `argv`. Returns 1 if there is an error, or else 0."""
    _add_arguments(parser)
    arguments = parser.parse_intermixed_args(argv)
    for path in arguments.paths:
        refuse_remote(path)

    if arguments.load:
        found = _check_and_load(arguments)
    else:
        for flag in (*_LOAD_ONLY_FLAGS, "wait-secs"):
            if getattr(arguments, flag.replace("-", "_")) is not None:
                parser.error(f"--{flag} needs --load")
        if not arguments.paths:
            parser.error("give a PATH: a file, a model or a repository")
        found = _check(arguments)

    failed = sum(bool(findings.errors) for findings in found)
    if len(found) > 1:
        print(f"{len(found) - failed} passed, {failed} failed")
    return 1 if failed else 0


def _check(arguments: argparse.Namespace) -> list[Findings]:
    options = ReadingOptions(
        arguments.model_config_name or "",
        not arguments.disable_auto_complete_config,
        arguments.backend_directory or "",
    )
    found = _without_skipped(check_paths(map(Path, arguments.paths), options))
    for findings in found:
        _print_lines(_findings_lines(findings))
    return found


def _check_and_load(arguments: argparse.Namespace) -> list[Findings]:
    settings = read_settings(list(_server_flags(arguments)), os.environ)[0]
    wait_s = _DEFAULT_WAIT_S if arguments.wait_secs is None else arguments.wait_secs
    check_wait(wait_s)
    paths = arguments.paths or settings.model_repository
    if not paths:
        raise ShoalError("give a model's folder, a repository, or a --config that names one")
    options = ReadingOptions(
        settings.model_config_name,
        not settings.disable_auto_complete_config,
        settings.backend_directory,
    )
    found = _without_skipped(check_paths(map(Path, paths), options))
    checker = LoadChecker(settings, found, wait_s)
    # Ensembles come last, so that a step that fails is not loaded a second time.
    for number, findings in enumerate(sorted(found, key=lambda one: bool(one.steps)), 1):
        result = LoadResult()
        if not findings.errors:
            with _exiting_on_sigterm(), _spinner(f"{findings.subject} ({number} of {len(found)})"):
                result = checker.load(findings)
        # A note says that something needs a load to check it, and that has been done.
        findings.notes = []
        if result.error is not None:
            findings.errors.append(f"{findings.subject}: {escaped(result.error)}")
        _print_lines(_findings_lines(findings))
        _print_lines(_load_lines(result))
    return found


def _without_skipped(found: list[Findings]) -> list[Findings]:
    """Print a line for each folder that is not a model, and return the other findings."""
    _print_lines(
        escaped(f"skipped: {one.subject}: {one.skip_reason}") for one in found if one.skip_reason
    )
    return [one for one in found if not one.skip_reason]


def _server_flags(arguments: argparse.Namespace) -> Iterator[str]:
    """Turn the server's flags back into text, so that the server's own parser can check them."""
    for flag in ("config", *LOAD_FLAGS):
        given = getattr(arguments, flag.replace("-", "_"))
        if given is True:
            yield f"--{flag}"
        elif isinstance(given, str):
            yield f"--{flag}={given}"
        elif given:
            yield from (f"--{flag}={value}" for value in given)


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Make SIGTERM unwind as Ctrl-C does, so that the workers are gone when the command exits."""
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _spinner(what: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    with Console(stderr=True).status(Text(escaped(f"loading {what}")), spinner="line"):
        yield


def _findings_lines(findings: Findings) -> Iterator[str]:
    yield from (f"warning: {warning}" for warning in findings.warnings)
    yield from (f"error: {error}" for error in findings.errors)
    if not findings.errors:
        yield from (f"note: {findings.subject}: {note}" for note in findings.notes)
        yield f"ok: {findings.subject}"


def _load_lines(result: LoadResult) -> Iterator[str]:
    yield from (f"  version {one.version}: {_describe_load(one)}" for one in result.versions)
    if result.log:
        yield "  log:"
        yield from (f"  | {escaped(line)}" for line in result.log)


def _describe_load(loaded: LoadedVersion) -> str:
    if loaded.load_s is None:
        return "loaded with its steps"
    text = f"loaded in {loaded.load_s:.1f} s"
    if loaded.devices:
        text += f" on {', '.join(loaded.devices)}"
    if loaded.memory_bytes is None:
        text += ", memory not measured"
    else:
        text += f", {loaded.memory_bytes / 2**20:.0f} MiB"
    if loaded.instances > 1:
        text += f" (one of {loaded.instances} instances)"
    return text


def _print_lines(lines: Iterator[str]) -> None:
    """Print lines that quote files and paths, escaping what the terminal cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Check the syntax and field names of a .pbtxt file. For a model's folder or a "
        "repository, check all that can be checked without running a model. With --load, also "
        "load and warm up each model, and report its load time and memory."
    )
    parser.add_argument("paths", nargs="*", metavar="PATH", help="a file, a model or a repository")
    parser.add_argument(
        "--model-config-name",
        metavar="NAME",
        help="read configs/NAME.pbtxt in place of config.pbtxt, for the models that have it",
    )
    parser.add_argument(
        "--disable-auto-complete-config",
        action="store_true",
        help="require each configuration to be complete as written",
    )
    parser.add_argument(
        "--backend-directory",
        metavar="DIR",
        help="a folder of backends written in Python, each as NAME/model.py",
    )
    group = parser.add_argument_group("loading", "The settings mean what they do for the server.")
    group.add_argument("--load", action="store_true", help="load each model in a temporary worker")
    group.add_argument(
        "--wait-secs",
        type=float,
        metavar="SECONDS",
        help=f"the longest wait for one model to load; default: {_DEFAULT_WAIT_S:g}",
    )
    for flag in _LOAD_ONLY_FLAGS:
        option = OPTIONS[flag]
        # argparse cannot wrap a usage line that has brackets in a placeholder.
        placeholder = option.kind.placeholder.replace("[", "").replace("]", "")
        group.add_argument(f"--{flag}", action="append", metavar=placeholder, help=option.help)
