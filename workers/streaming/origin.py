"""Which batch the running code is working for, so that its calls reach that batch's releases.

A decoupled model may go on working for a batch after the next has begun, and a reload may fall
between the two. asyncio's tasks carry a context variable along by themselves. Threads do not, so
starting a thread, and submitting to a thread pool, are made to pass this one on.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Final

origin: Final = ContextVar("origin", default=0)  # The first ticket of the batch.
_THREAD_ATTRIBUTE: Final = "_shoal_origin"


def current_origin() -> int:
    inherited: int = getattr(threading.current_thread(), _THREAD_ATTRIBUTE, 0)
    return origin.get() or inherited


def pass_origin_to_threads() -> None:
    """Call once, in the worker of a decoupled model."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start_with_origin(thread: threading.Thread) -> None:
        setattr(thread, _THREAD_ATTRIBUTE, current_origin())
        start(thread)

    def submit_with_origin(
        pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        ticket = current_origin()

        def run() -> Any:
            origin.set(ticket)
            return function(*args, **kwargs)

        return submit(pool, run)

    threading.Thread.start = start_with_origin  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_with_origin  # type: ignore[method-assign, assignment]
