"""Finds a running server, and sends commands to its scheduler.

The scheduler listens on a Unix socket in its runtime folder. The folder's path follows from the
server's settings, so the commands that use this module accept the server's flags too.
"""

import argparse
import os
import select
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Final, TypeVar

from shoal.config.server.flags import read_settings
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc import runtime
from shoal.ipc.channel import Channel, ChannelClosedError
from shoal.ipc.memory_socket import CALL_LIMIT_S, accept_channel
from shoal.ipc.messages.commands import Answer, Ask, Command, ReplyT
from shoal.ipc.messages.frame import Frame

_WAITING_INTERVAL_S: Final = 1

_T = TypeVar("_T")


class NotRunningError(ShoalError):
    """No scheduler is listening in the runtime folder."""


def add_common_options(parser: argparse.ArgumentParser, wait_s: float, summary: str = "") -> None:
    """Set up the parser of a command that talks to a running server."""
    finding = "Finds the server by the --http-port, --runtime-dir or --config that it has."
    parser.description = f"{summary} {finding}".strip()
    parser.allow_abbrev = False  # Any flag that is not exactly the command's own is the server's.
    parser.add_argument("--wait-secs", type=float, default=wait_s, help="default: %(default)s")


def parse_with_settings(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[argparse.Namespace, Settings]:
    """Parse the command's own arguments and the server's flags, which may be in any order."""
    # argparse must know that these flags take a value, or it would take the 8000 in `--http-port
    # 8000` for a model's name.
    address_flags = ("--http-port", "--runtime-dir", "--config")
    for flag in address_flags:
        parser.add_argument(flag, dest=flag, action="append", default=[], help=argparse.SUPPRESS)
    options, rest = parser.parse_known_intermixed_args(argv)
    rest += [f"{flag}={value}" for flag in address_flags for value in getattr(options, flag)]
    check_wait(options.wait_secs)
    return options, read_settings(rest, os.environ)[0]


def check_wait(wait_s: float) -> None:
    if not 0 < wait_s < 1e9:
        raise ShoalError("--wait-secs must be a positive number of seconds")


def ask(
    settings: Settings,
    command: Command[ReplyT],
    wait_s: float,
    while_waiting: Callable[[], None] = lambda: None,
) -> ReplyT:
    """Send one command to the scheduler and return its reply. Raises `ShoalError`.

    `while_waiting` is called once a second until the reply comes.
    """
    check_wait(wait_s)
    folder = runtime.runtime_folder(settings)
    try:
        with (
            runtime.connect(folder, runtime.CONTROL_SOCKET, CALL_LIMIT_S) as sock,
            closing(accept_channel(sock)) as channel,
        ):
            answer = _exchange(channel, command, wait_s, while_waiting)
    except (FileNotFoundError, ConnectionRefusedError):
        raise NotRunningError(_not_running_message(folder)) from None
    except (OSError, ChannelClosedError) as error:
        raise ShoalError(f"no answer from the scheduler in {folder}: {error}") from error
    return command.unwrap(answer.result)


def in_background(work: Callable[[], _T]) -> Future[_T]:
    """Run something that waits for the server on a daemon thread.

    An executor will not do: Python joins its threads at exit, so a frozen server would keep the
    command from exiting.
    """
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _exchange(
    channel: Channel, command: Command[ReplyT], wait_s: float, while_waiting: Callable[[], None]
) -> Answer:
    channel.send(Frame([Ask.of(1, command)], []))
    deadline_s = time.monotonic() + wait_s
    while (left_s := deadline_s - time.monotonic()) > 0:
        if not select.select([channel.reading], [], [], min(left_s, _WAITING_INTERVAL_S))[0]:
            while_waiting()
            continue
        for frame in channel.receive() or ():
            for message in frame.messages:
                if isinstance(message, Answer):
                    return message
    raise TimeoutError(f"it has not finished after {wait_s:g} s (--wait-secs)")


def _not_running_message(folder: Path) -> str:
    others = [path.parent for path in runtime.default_parent().glob(f"*/{runtime.CONTROL_SOCKET}")]
    found = ", ".join(str(other) for other in sorted(others)[:8] if other != folder)
    hint = "give the server's --http-port, --runtime-dir or --config"
    return f"no server is running in {folder}; {hint}" + (f" (found: {found})" if found else "")
