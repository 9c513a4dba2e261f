"""`shoal check`: find the faults of a configuration, a model or a repository without serving it."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from shoal.cli.check_models import Findings, ReadingOptions, check_paths
from shoal.config.remote import refuse_remote


def run(argv: Sequence[str]) -> int:
    """Print what is wrong with each path in `argv`. Returns 1 if there is an error, or else 0."""
    arguments = _parser().parse_args(argv)
    for path in arguments.paths:
        refuse_remote(path)

    options = ReadingOptions(
        arguments.model_config_name, arguments.auto_complete, arguments.backend_directory
    )
    found = check_paths(map(Path, arguments.paths), options)
    for findings in found:
        for line in _lines(findings):
            _show(line)

    failed = sum(bool(findings.errors) for findings in found)
    if len(found) > 1:
        print(f"{len(found) - failed} passed, {failed} failed")
    return 1 if failed else 0


def _lines(findings: Findings) -> Iterator[str]:
    yield from (f"warning: {warning}" for warning in findings.warnings)
    yield from (f"error: {error}" for error in findings.errors)
    if not findings.errors:
        yield from (f"note: {findings.subject}: {note}" for note in findings.notes)
        yield f"ok: {findings.subject}"


def _show(text: str) -> None:
    """Print `text`, which quotes files and paths, whatever the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shoal check",
        description="Check the syntax and field names of a .pbtxt file. For a model's folder or a "
        "repository, check all that can be checked without running a model.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, a model or a repository")
    parser.add_argument(
        "--model-config-name",
        default="",
        metavar="NAME",
        help="read configs/NAME.pbtxt in place of config.pbtxt, for the models that have it",
    )
    parser.add_argument(
        "--disable-auto-complete-config",
        dest="auto_complete",
        action="store_false",
        help="require each configuration to be complete as written",
    )
    parser.add_argument(
        "--backend-directory",
        default="",
        metavar="DIR",
        help="a folder of backends written in Python, each as NAME/model.py",
    )
    return parser
