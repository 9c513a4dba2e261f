"""Limits how long a call may take to send its request, to --http-read-timeout-secs."""

import asyncio
from time import monotonic
from typing import Any

import grpc

from shoal.errors import Code, ShoalError
from shoal.frontend.grpc.statuses import GrpcError


class ReadTimeout:
    """All calls share one timer, because `asyncio.timeout` would make and cancel one for each."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._deadlines_s: dict[asyncio.Task[Any], float] = {}  # The earliest is first.
        self._watching = False

    async def read_single_request(self, context: Any) -> Any:
        """Wait for the request of a call that has exactly one."""
        task = asyncio.current_task()
        assert task is not None
        self._deadlines_s[task] = monotonic() + self._limit_s
        if not self._watching:
            self._expire()
        try:
            request = await context.read()
        except asyncio.CancelledError:
            if task in self._deadlines_s or task.uncancel():  # grpcio cancelled it, not the timer.
                raise
            limit = f"{self._limit_s:g} s (--http-read-timeout-secs)"
            message = f"the request did not arrive in {limit}"
            raise GrpcError(grpc.StatusCode.DEADLINE_EXCEEDED, message) from None
        finally:
            self._deadlines_s.pop(task, None)
        if request is grpc.aio.EOF:
            raise ShoalError("the call ended without a request", Code.INTERNAL)
        return request

    def _expire(self) -> None:
        """Cancel the tasks that are overdue, and set the timer for the next deadline."""
        now_s = monotonic()
        self._watching = False
        for task, deadline_s in list(self._deadlines_s.items()):
            if deadline_s > now_s:
                self._watching = True
                asyncio.get_running_loop().call_later(deadline_s - now_s, self._expire)
                return
            del self._deadlines_s[task]
            task.cancel()
