"""`shoal status`: whether a running server is ready, and what each of its models is doing."""

import argparse
import os
import signal
import time
from collections.abc import Sequence
from typing import Final

from shoal.cli.control_socket import add_common_options, ask
from shoal.cli.output import output_width, print_json, rendered
from shoal.cli.status.figures import status_between
from shoal.cli.status.view import status_view
from shoal.config.server.flags import read_settings
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc.messages.commands import GetStatus, StatusReply

_NOT_READY_EXIT_STATUS: Final = 3  # Status 1 is any error, and 2 is a usage error.
_MAX_INTERVAL_S: Final = 3600


def run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    add_status_options(parser, "how long to measure rates for")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options, rest = parser.parse_known_args(argv)
    check_interval(options.interval_secs, minimum_s=0)
    settings = read_settings(rest, os.environ)[0]
    earlier = later = ask_status(settings, options.wait_secs)
    if options.interval_secs:
        time.sleep(options.interval_secs)
        later = ask_status(settings, options.wait_secs)
    status = status_between(earlier, later)
    # Exit without a traceback if the reader stops early, as `head` does.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if options.json:
        print_json(status)
    else:
        print(rendered(status_view(status, output_width(), recent=False)), end="")
    return 0 if status.ready else _NOT_READY_EXIT_STATUS


def add_status_options(parser: argparse.ArgumentParser, interval_help: str) -> None:
    add_common_options(parser, wait_s=10)
    parser.add_argument(
        "--interval-secs", type=float, default=1.0, help=f"{interval_help}; default: %(default)s"
    )


def check_interval(interval_s: float, minimum_s: float) -> None:
    if not minimum_s <= interval_s <= _MAX_INTERVAL_S:
        raise ShoalError(f"--interval-secs must be from {minimum_s:g} to {_MAX_INTERVAL_S}")


def ask_status(settings: Settings, wait_s: float) -> StatusReply:
    return ask(settings, GetStatus(), wait_s)
