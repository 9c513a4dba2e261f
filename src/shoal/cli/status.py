"""`shoal status`: whether a running server is ready, and what each of its models is doing."""

import argparse
import json
import os
import signal
import time
from collections.abc import Sequence
from typing import Final

import msgspec

from shoal.cli.board import board
from shoal.cli.control_socket import ask, operator_parser
from shoal.cli.figures import compare
from shoal.cli.report import rendered
from shoal.config.server.flags import read_settings
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc.messages.commands import GetStatus, StatusReply

NOT_READY: Final = 3  # 1 is any error, such as no server, and 2 is argparse's.
_MAX_INTERVAL_S: Final = 3600


def run(argv: Sequence[str]) -> int:
    parser = view_parser("status", "how long to measure rates for")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options, rest = parser.parse_known_args(argv)
    check_interval(options.interval_secs, least_s=0)
    settings = read_settings(rest, os.environ)[0]
    earlier = later = sample(settings, options.wait_secs)
    if options.interval_secs:
        time.sleep(options.interval_secs)
        later = sample(settings, options.wait_secs)
    status = compare(earlier, later)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `head`.
    if options.json:
        print(json.dumps(msgspec.to_builtins(status), indent=2))
    else:
        print(rendered(board(status, recent=False)), end="")
    return 0 if status.ready else NOT_READY


def view_parser(name: str, interval_help: str) -> argparse.ArgumentParser:
    parser = operator_parser(name, wait_s=10)
    parser.add_argument(
        "--interval-secs", type=float, default=1.0, help=f"{interval_help}; default: %(default)s"
    )
    return parser


def check_interval(interval_s: float, least_s: float) -> None:
    if not least_s <= interval_s <= _MAX_INTERVAL_S:
        raise ShoalError(f"--interval-secs must be from {least_s:g} to {_MAX_INTERVAL_S}")


def sample(settings: Settings, wait_s: float) -> StatusReply:
    return ask(settings, GetStatus(), wait_s)
