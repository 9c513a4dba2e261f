"""Tracks which batch the running code works for, so that its calls reach the right releases.

The scheduler sends a model's calls to the releases that were serving when the calling request
arrived. But a decoupled model may go on working for one batch after the next has begun, and a
reload may fall between the two. So each call names its *origin*: the first ticket of its batch.

The origin is a context variable, which asyncio's tasks inherit. Threads do not, so
`pass_origin_to_threads` patches `Thread.start` and `ThreadPoolExecutor.submit` to pass it on.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Final

origin: Final = ContextVar("origin", default=0)  # 0 means that the batch is unknown.
_THREAD_ATTRIBUTE: Final = "_shoal_origin"


def current_origin() -> int:
    inherited: int = getattr(threading.current_thread(), _THREAD_ATTRIBUTE, 0)
    return origin.get() or inherited


def pass_origin_to_threads() -> None:
    """Call once, in a worker whose model goes on working after its batch has ended."""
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
