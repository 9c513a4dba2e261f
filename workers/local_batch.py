"""Runs requests to their end with no scheduler: for warming up, and for testing a model."""

from collections.abc import Sequence

from shoal.config.errors import ShoalError
from shoal.workers.backends.interface import Backend, Later, Request, Response
from shoal.workers.local_stream import LocalStream


def run_locally(
    backend: Backend,
    requests: Sequence[Request],
    streams: dict[int, LocalStream],
    limit_s: float | None = None,
) -> list[list[Response | ShoalError]]:
    """Return each request's responses. The backend's host must look for tickets in `streams`."""
    collected: dict[int, list[Response | ShoalError]] = {one.ticket: [] for one in requests}
    while requests:
        streams |= {request.ticket: LocalStream() for request in requests}
        results = list(zip(requests, backend.execute(requests), strict=True))
        requests = [request for request, result in results if result is Later.RESCHEDULED]
        for request, result in results:
            if result is not Later.STREAMED:
                streams[request.ticket].send(None if isinstance(result, Later) else result, True)
        backend.release_inputs()
        for request, _ in results:
            collected[request.ticket] += streams[request.ticket].results(limit_s)
            del streams[request.ticket]
    return list(collected.values())
