"""The arguments and the output that all commands on a server's models have in common."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Final

from shoal.cli.control_socket import add_common_options, ask
from shoal.cli.output import print_json, printable_line
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc.messages.commands import GetStatus

_LOAD_WAIT_S: Final = 3600
_PROGRESS_WAIT_S: Final = 2


def add_model_options(
    parser: argparse.ArgumentParser, summary: str, wait_s: float = _LOAD_WAIT_S
) -> None:
    add_common_options(parser, wait_s, summary)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def model_name(argument: str) -> str:
    """The argparse type of a model's name. Drops the slash that shell completion adds."""
    return _valid_utf8(argument).rstrip("/")


def release_id(argument: str) -> str:
    """The argparse type of a release's id."""
    if not argument:
        raise argparse.ArgumentTypeError("it is empty")
    return _valid_utf8(argument)


def _valid_utf8(argument: str) -> str:
    """Replace the bytes of an argument that are not UTF-8, which a message cannot carry."""
    return os.fsencode(argument).decode(errors="replace")


@contextmanager
def errors_as_json(options: argparse.Namespace) -> Iterator[None]:
    """Under `--json`, also print an error as JSON, so that scripts always get one object."""
    try:
        yield
    except ShoalError as error:
        if options.json:
            print_json({"error": error.message})
        raise


def snapshot_progress_printer(settings: Settings) -> Callable[[], None]:
    """Return a function that prints the progress of the server's snapshots on standard error."""
    shown_percents: dict[str, int] = {}

    def show() -> None:
        with suppress(ShoalError):  # If the server has failed, the main request reports that.
            overview = ask(settings, GetStatus(), _PROGRESS_WAIT_S).overview
            for one in overview.snapshots:
                percent = 100 * one.done_bytes // one.total_bytes
                if shown_percents.get(one.model) != percent:
                    shown_percents[one.model] = percent
                    amount = f"{percent}% of {one.total_bytes >> 20} MiB"
                    print(
                        f"{printable_line(one.model)}: taking a snapshot, {amount}", file=sys.stderr
                    )

    return show
