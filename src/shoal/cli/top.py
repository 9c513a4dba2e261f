"""`shoal top`: `shoal status`, kept up to date."""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, islice
from typing import Final

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from shoal.cli.board import board, plain
from shoal.cli.control_socket import check_wait
from shoal.cli.figures import Status, compare
from shoal.cli.report import rendered
from shoal.cli.status import check_interval, sample, view_parser
from shoal.config.server.flags import read_settings
from shoal.errors import ShoalError
from shoal.ipc.messages.commands import StatusReply

WINDOW_NS: Final = 10 * 10**9
_FIRST_PERIOD_S: Final = 0.2
_KEY_POLL_S: Final = 0.05
_HEADING_LINES: Final = 5
_STDIN: Final = 0


def run(argv: Sequence[str]) -> int:
    parser = view_parser("top", "the time between updates")
    parser.add_argument("--count", type=int, help="end after this many updates")
    options, rest = parser.parse_known_args(argv)
    check_interval(options.interval_secs, least_s=0.1)
    check_wait(options.wait_secs)
    if options.count is not None and not 0 < options.count < 2**31:
        raise ShoalError("--count must be a positive number of updates")
    window = Window(partial(sample, read_settings(rest, os.environ)[0], options.wait_secs))
    # The terminal must be restored. A shell starts a background job with SIGINT ignored.
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), _keyboard() as keyboard, _screen() as show:
        for number in islice(count(), options.count):
            keyboard.wait(options.interval_secs if number else 0)
            update = _in_background(window)  # A frozen server must not freeze the keys.
            while not update.done():
                keyboard.wait(_KEY_POLL_S)
            show(update.result())
    return 0


class Window:
    """The server's answers over the last `WINDOW_NS`."""

    def __init__(self, ask: Callable[[], StatusReply]) -> None:
        self._ask = ask
        self._answers: deque[StatusReply] = deque()

    def update(self) -> Status | ShoalError:
        answers = self._answers
        try:
            answers.append(self._ask())
        except ShoalError as error:
            answers.clear()  # Whoever answers next may be another scheduler.
            return error
        while len(answers) > 2 and _time_ns(answers[-1]) - _time_ns(answers[1]) >= WINDOW_NS:
            answers.popleft()
        return compare(answers[0], answers[-1])


def _time_ns(answer: StatusReply) -> int:
    return answer.overview.now_ns


def _in_background(window: Window) -> Future[Status | ShoalError]:
    """Not by an executor, whose threads are waited for at exit."""
    future: Future[Status | ShoalError] = Future()

    def work() -> None:
        try:
            news = window.update()
            if isinstance(news, Status) and not news.period_secs:  # A rate takes two answers.
                time.sleep(_FIRST_PERIOD_S)
                news = window.update()
            future.set_result(news)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class _Keyboard:
    def __init__(self, present: bool) -> None:
        self._watched = [_STDIN] if present else []

    def wait(self, duration_s: float) -> None:
        """Raises `KeyboardInterrupt` on `q`."""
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
    """Only a terminal has keys, and a job in the background would be stopped for reading them."""
    background = False
    with suppress(OSError):  # Unless it is the controlling terminal, there are no jobs.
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
def _screen() -> Iterator[Callable[[Status | ShoalError], None]]:
    console = Console()
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        yield _print
        return
    with Live(console=console, screen=True, auto_refresh=False) as live:

        def show(news: Status | ShoalError) -> None:
            frame = _frame(news, " (q quits)", console.height - _HEADING_LINES)
            live.update(frame, refresh=True)

        show(ShoalError("no answer yet"))
        yield show


def _print(news: Status | ShoalError) -> None:
    try:
        print(rendered(_frame(news, "", None)), flush=True)
    except BrokenPipeError:  # The reader has had enough. Nothing must be flushed at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise KeyboardInterrupt from None


def _frame(news: Status | ShoalError, hint: str, max_rows: int | None) -> RenderableType:
    title = Text(f"shoal top, {time.strftime('%H:%M:%S')}{hint}", "dim")
    if isinstance(news, ShoalError):
        return Group(title, Text(f"Waiting for the server: {plain(news.message)}", "yellow"))
    return Group(title, board(news, recent=True, max_rows=max_rows))
