"""The event loop on which a model's `async def execute` runs."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from types import CoroutineType
from typing import Final

from shoal.errors import Code, ShoalError
from shoal.workers.process.forks import exit_if_forked
from shoal.workers.process.stacks import extra_stack_sources

_MAX_DESCRIBED_TASKS: Final = 16


class EventLoopThread:
    """One event loop for the life of the worker.

    The loop has a thread of its own, so that the tasks which a model starts keep running between
    batches.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)  # The model's `finalize` may ask for the loop.
        self._tasks: set[Future[None]] = set()  # The loop itself refers to them only weakly.
        self.thread = threading.Thread(target=self._run, name="event loop", daemon=True)
        self.thread.start()
        extra_stack_sources.append(self._describe_tasks)

    def start(self, call: Awaitable[object], on_end: Callable[[Future[object]], None]) -> None:
        """Start `call` on the loop and return. `on_end` gets its outcome, on the loop's thread."""
        outcome: Future[object] = Future()
        outcome.add_done_callback(on_end)
        self._submit(call, outcome)

    def run(self, call: Awaitable[object]) -> object:
        """Wait for `call` to finish on the loop, and return or raise as it does."""
        outcome: Future[object] = Future()
        self._submit(call, outcome)
        return outcome.result()

    def stop(self) -> None:
        """Have the thread cancel what still runs, close the loop and end."""
        extra_stack_sources.remove(self._describe_tasks)
        self._loop.call_soon_threadsafe(self._loop.stop)
        asyncio.set_event_loop(None)

    def _describe_tasks(self) -> str:
        """Describe where each task is waiting, which no thread's stack shows."""
        lines = []
        for task in islice(asyncio.all_tasks(self._loop), _MAX_DESCRIBED_TASKS):
            lines.append("\nTask (most recent call last):")
            awaited: object = task.get_coro()
            while isinstance(awaited, CoroutineType) and (frame := awaited.cr_frame):
                code = frame.f_code
                lines.append(
                    f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}'
                )
                awaited = awaited.cr_await
        return "\n".join(lines)

    def _run(self) -> None:
        pid = os.getpid()
        with asyncio.Runner(loop_factory=lambda: self._loop):
            while True:
                # When a task raises one of these, asyncio stores it in the task and also stops the
                # loop. The loop must go on.
                with suppress(SystemExit, KeyboardInterrupt):
                    try:
                        return self._loop.run_forever()
                    finally:
                        exit_if_forked(pid)

    def _submit(self, call: Awaitable[object], outcome: Future[object]) -> None:
        task = asyncio.run_coroutine_threadsafe(_run_to_outcome(call, outcome), self._loop)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _run_to_outcome(call: Awaitable[object], outcome: Future[object]) -> None:
    pid = os.getpid()
    try:
        try:
            result = await call
        finally:
            exit_if_forked(pid)
    except asyncio.CancelledError:
        outcome.set_exception(ShoalError("the model's execute was cancelled", Code.INTERNAL))
    except BaseException as error:  # SystemExit would stop the loop, and leave `run` waiting.
        outcome.set_exception(error)
    else:
        outcome.set_result(result)
