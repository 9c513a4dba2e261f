"""The event loop on which a model's `async def execute` runs."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future

from shoal.config.errors import Code, ShoalError


class EventLoopThread:
    """One loop for the life of the worker.

    It has a thread of its own so that the tasks a model starts go on running between batches.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)  # For `finalize`, which may ask for it.
        threading.Thread(target=self._loop.run_forever, name="event loop", daemon=True).start()

    def run(self, call: Awaitable[object]) -> object:
        """Wait for `call` to finish on the loop, and return or raise as it does."""
        outcome: Future[object] = Future()
        asyncio.run_coroutine_threadsafe(_settle(call, outcome), self._loop)
        return outcome.result()


async def _settle(call: Awaitable[object], outcome: Future[object]) -> None:
    try:
        outcome.set_result(await call)
    except asyncio.CancelledError:
        outcome.set_exception(ShoalError("the model's execute was cancelled", Code.INTERNAL))
    except BaseException as error:  # SystemExit would stop the loop, and leave `run` waiting.
        outcome.set_exception(error)
