"""`shoal top`: shows the same view as `shoal status`, and redraws it until the user quits."""

import argparse
import os
import select
import signal
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, islice
from typing import Final

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from shoal.cli.control_socket import check_wait, in_background
from shoal.cli.output import output_width, printable_line, rendered
from shoal.cli.status.command import add_status_options, ask_status, check_interval
from shoal.cli.status.figures import ServerStatus, status_between
from shoal.cli.status.view import status_view
from shoal.config.server.flags import read_settings
from shoal.errors import ShoalError
from shoal.ipc.messages.commands import StatusReply

WINDOW_NS: Final = 10 * 10**9
_FIRST_PERIOD_S: Final = 0.2
_KEY_POLL_S: Final = 0.05
_HEADING_LINES: Final = 5
_STDIN: Final = 0


def run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    add_status_options(parser, "the time between updates")
    parser.add_argument("--count", type=int, help="end after this many updates")
    options, rest = parser.parse_known_args(argv)
    check_interval(options.interval_secs, minimum_s=0.1)
    check_wait(options.wait_secs)
    if options.count is not None and not 0 < options.count < 2**31:
        raise ShoalError("--count must be a positive number of updates")
    window = RecentReplies(
        partial(ask_status, read_settings(rest, os.environ)[0], options.wait_secs)
    )
    # Both signals raise KeyboardInterrupt, so that the terminal is restored on the way out. SIGINT
    # is set too, because a shell starts a background job with it ignored.
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), _keyboard() as keyboard, _screen() as show:
        for number in islice(count(), options.count):
            keyboard.wait(options.interval_secs if number else 0)
            # The keys must keep working while the server is slow to reply.
            update = in_background(partial(_next_update, window))
            while not update.done():
                keyboard.wait(_KEY_POLL_S)
            show(update.result())
    return 0


class RecentReplies:
    """The server's status replies of the last `WINDOW_NS`, over which rates are measured."""

    def __init__(self, ask: Callable[[], StatusReply]) -> None:
        self._ask = ask
        self._replies: deque[StatusReply] = deque()

    def update(self) -> ServerStatus | ShoalError:
        """Ask the server once more. Returns the new status, or the error if it did not reply."""
        replies = self._replies
        try:
            replies.append(self._ask())
        except ShoalError as error:
            replies.clear()  # The next reply may come from a new scheduler, with new counters.
            return error
        while len(replies) > 2 and _time_ns(replies[-1]) - _time_ns(replies[1]) >= WINDOW_NS:
            replies.popleft()
        return status_between(replies[0], replies[-1])


def _time_ns(reply: StatusReply) -> int:
    return reply.overview.now_ns


def _next_update(window: RecentReplies) -> ServerStatus | ShoalError:
    update = window.update()
    if isinstance(update, ServerStatus) and not update.period_secs:  # A rate needs a second reply.
        time.sleep(_FIRST_PERIOD_S)
        update = window.update()
    return update


class _Keyboard:
    def __init__(self, present: bool) -> None:
        self._watched = [_STDIN] if present else []

    def wait(self, duration_s: float) -> None:
        """Sleep for this long, but raise `KeyboardInterrupt` as soon as the user presses `q`."""
        deadline_s = time.monotonic() + duration_s
        while (left_s := deadline_s - time.monotonic()) > 0:
            if select.select(self._watched, [], [], left_s)[0]:
                keys = os.read(_STDIN, 256)
                if b"q" in keys.lower():
                    raise KeyboardInterrupt
                if not keys:
                    self._watched = []


@contextmanager
def _keyboard() -> Iterator[_Keyboard]:
    """Read keys without waiting for Enter, and restore the terminal afterwards.

    No keys are read without a terminal, or in a background job, which the kernel would stop for it.
    """
    background = False
    with suppress(OSError):  # The call fails unless standard input is the controlling terminal.
        background = os.tcgetpgrp(_STDIN) != os.getpgrp()
    if background or not os.isatty(_STDIN):
        yield _Keyboard(present=False)
        return
    before = termios.tcgetattr(_STDIN)
    try:
        tty.setcbreak(_STDIN, termios.TCSANOW)
        yield _Keyboard(present=True)
    finally:
        with suppress(termios.error):
            termios.tcsetattr(_STDIN, termios.TCSAFLUSH, before)


@contextmanager
def _screen() -> Iterator[Callable[[ServerStatus | ShoalError], None]]:
    """Yield a function that shows an update: full screen on a terminal, or else as plain text."""
    console = Console()
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        yield _print
        return
    with Live(console=console, screen=True, auto_refresh=False) as live:

        def show(update: ServerStatus | ShoalError) -> None:
            frame = _frame(update, " (q quits)", console.height - _HEADING_LINES)
            live.update(frame, refresh=True)

        show(ShoalError("no answer yet"))
        yield show


def _print(update: ServerStatus | ShoalError) -> None:
    try:
        print(rendered(_frame(update, "", None)), flush=True)
    # The reader has closed the pipe. Point standard output at /dev/null, or Python's last flush
    # would fail too.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise KeyboardInterrupt from None


def _frame(update: ServerStatus | ShoalError, hint: str, max_rows: int | None) -> RenderableType:
    title = Text(f"shoal top, {time.strftime('%H:%M:%S')}{hint}", "dim")
    if isinstance(update, ShoalError):
        return Group(
            title, Text(f"Waiting for the server: {printable_line(update.message)}", "yellow")
        )
    return Group(title, status_view(update, output_width(), recent=True, max_rows=max_rows))
