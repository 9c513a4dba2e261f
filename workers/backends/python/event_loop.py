"""The event loop on which a model's `async def execute` runs."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from shoal.config.errors import Code, ShoalError


class EventLoopThread:
    """One loop for the life of the worker.

    It has a thread of its own so that the tasks a model starts go on running between batches.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)  # For `finalize`, which may ask for it.
        self._tasks: set[Future[None]] = set()  # The loop itself refers to them only weakly.
        self.thread = threading.Thread(target=self._run, name="event loop", daemon=True)
        self.thread.start()

    def start(self, call: Awaitable[object], on_error: Callable[[Exception], None]) -> None:
        """Let `call` run on the loop, beside others."""

        def finished(outcome: Future[object]) -> None:
            if (error := outcome.exception()) is not None:
                on_error(error if isinstance(error, Exception) else RuntimeError(repr(error)))

        self._submit(call).add_done_callback(finished)

    def run(self, call: Awaitable[object]) -> object:
        """Wait for `call` to finish on the loop, and return or raise as it does."""
        return self._submit(call).result()

    def stop(self) -> None:
        """Have the thread cancel what still runs, close the loop and end."""
        self._loop.call_soon_threadsafe(self._loop.stop)
        asyncio.set_event_loop(None)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()

    def _submit(self, call: Awaitable[object]) -> Future[object]:
        outcome: Future[object] = Future()
        task = asyncio.run_coroutine_threadsafe(_settle(call, outcome), self._loop)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return outcome


async def _settle(call: Awaitable[object], outcome: Future[object]) -> None:
    try:
        outcome.set_result(await call)
    except asyncio.CancelledError:
        outcome.set_exception(ShoalError("the model's execute was cancelled", Code.INTERNAL))
    except BaseException as error:  # SystemExit would stop the loop, and leave `run` waiting.
        outcome.set_exception(error)
