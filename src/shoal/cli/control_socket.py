"""How a command finds a running server, and asks it something."""

import argparse
import os
import select
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Final

from shoal.config.server.flags import read_settings
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc import runtime
from shoal.ipc.channel import Channel, ChannelClosedError
from shoal.ipc.memory_socket import CALL_LIMIT_S, accept_channel
from shoal.ipc.messages.commands import Answer, Ask, Command, ReplyT
from shoal.ipc.messages.frame import Frame

_WAITING_INTERVAL_S: Final = 1


class NotRunningError(ShoalError):
    pass


def operator_parser(name: str, wait_s: float, summary: str = "") -> argparse.ArgumentParser:
    finding = "Finds the server by the --http-port, --runtime-dir or --config that it has."
    parser = argparse.ArgumentParser(
        prog=f"shoal {name}", description=f"{summary} {finding}".strip(), allow_abbrev=False
    )
    parser.add_argument("--wait-secs", type=float, default=wait_s, help="default: %(default)s")
    return parser


def parse(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[argparse.Namespace, Settings]:
    """The command's own arguments, and the server's settings, which may be mixed in any order."""
    # Declared, or the value in `--http-port 8000` would be taken for the name of a model.
    finders = ("--http-port", "--runtime-dir", "--config")
    for flag in finders:
        parser.add_argument(flag, dest=flag, action="append", default=[], help=argparse.SUPPRESS)
    options, rest = parser.parse_known_intermixed_args(argv)
    rest += [f"{flag}={value}" for flag in finders for value in getattr(options, flag)]
    check_wait(options.wait_secs)
    return options, read_settings(rest, os.environ)[0]


def check_wait(wait_s: float) -> None:
    if not 0 < wait_s < 1e9:
        raise ShoalError("--wait-secs must be a positive number of seconds")


def ask(
    settings: Settings,
    command: Command[ReplyT],
    wait_s: float,
    meanwhile: Callable[[], None] = lambda: None,
) -> ReplyT:
    """`meanwhile` is called once a second until the answer comes."""
    check_wait(wait_s)
    folder = runtime.runtime_folder(settings)
    try:
        with (
            runtime.connect(folder, runtime.CONTROL_SOCKET, CALL_LIMIT_S) as sock,
            closing(accept_channel(sock)) as channel,
        ):
            answer = _exchange(channel, command, wait_s, meanwhile)
    except (FileNotFoundError, ConnectionRefusedError):
        raise NotRunningError(_not_running(folder)) from None
    except (OSError, ChannelClosedError) as error:
        raise ShoalError(f"no answer from the scheduler in {folder}: {error}") from error
    return command.unwrap(answer.result)


def _exchange(
    channel: Channel, command: Command[ReplyT], wait_s: float, meanwhile: Callable[[], None]
) -> Answer:
    channel.send(Frame([Ask.of(1, command)], []))
    deadline_s = time.monotonic() + wait_s
    while (left_s := deadline_s - time.monotonic()) > 0:
        if not select.select([channel.reading], [], [], min(left_s, _WAITING_INTERVAL_S))[0]:
            meanwhile()
            continue
        for frame in channel.receive() or ():
            for message in frame.messages:
                if isinstance(message, Answer):
                    return message
    raise TimeoutError(f"it has not finished after {wait_s:g} s (--wait-secs)")


def _not_running(folder: Path) -> str:
    others = [path.parent for path in runtime.default_parent().glob(f"*/{runtime.CONTROL_SOCKET}")]
    found = ", ".join(str(other) for other in sorted(others)[:8] if other != folder)
    advice = "give the server's --http-port, --runtime-dir or --config"
    return f"no server is running in {folder}; {advice}" + (f" (found: {found})" if found else "")
