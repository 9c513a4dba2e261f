"""Chooses which connections to close when a frontend is at `--http-max-connections`.

A connection that has been silent for a while goes first. Otherwise two groups are compared, and the
larger loses a connection: those with no request, and those that wait for the model with the longest
backlog. So a stuck model cannot push out a health check that has yet to send its request, and a
crowd of new, silent connections cannot push out a few waiting requests.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Final

from shoal.errors import Code, ShoalError, quote
from shoal.frontend.http.worker.connection import HttpConnection
from shoal.frontend.sockets.backlog import TOO_MANY_CONNECTIONS, most_backlogged

_SILENT_AFTER_S: Final = 1.0
_STREAM_STALLED_AFTER_S: Final = 5.0
# A search visits every connection, so it evicts one in this many of a long backlog at once.
_BACKLOG_DIVISOR: Final = 256
_SINCE: Final = attrgetter("waiting_since_s")


def make_room(
    connections: dict[HttpConnection, None], now_s: float, on_refusal: Callable[[], None]
) -> bool:
    """Close at least one connection and remove it from `connections`, or return False.

    `connections` is ordered from the oldest to the newest.
    """
    without_request = [one for one in connections if not one.busy]
    quietest = min(without_request, key=_SINCE, default=None)
    is_silent = quietest is not None and now_s - quietest.waiting_since_s >= _SILENT_AFTER_S
    if not is_silent and 2 * len(without_request) < len(connections):
        model, newest = _newest_of_backlog(connections, now_s, len(without_request))
        for connection in newest:
            del connections[connection]
            on_refusal()
            reason = f"the request was cancelled, as most wait for {quote(model)}"
            message = f"{TOO_MANY_CONNECTIONS}: {reason}"
            connection.evict(ShoalError(message, Code.UNAVAILABLE))
        if newest:
            return True
    if quietest is not None:
        del connections[quietest]
        quietest.transport.abort()
    return quietest is not None


def _newest_of_backlog(
    connections: dict[HttpConnection, None], now_s: float, longer_than: int
) -> tuple[str, list[HttpConnection]]:
    """Return the model with the longest backlog, and the connections of it to evict.

    There are none unless the backlog exceeds `longer_than`. The newest requests are chosen, as the
    least likely to be running. A stream that is making progress is never chosen.
    """
    models = {one: one.model for one in reversed(connections) if one.busy}
    model, count = most_backlogged(models.values()) or ("", 0)
    if count <= longer_than:
        return model, []
    backlog = [one for one, its_model in models.items() if its_model == model]
    candidates = [one for one in backlog if not one.streaming] or [
        one for one in backlog if now_s - one.waiting_since_s >= _STREAM_STALLED_AFTER_S
    ]
    return model, sorted(candidates, key=_SINCE, reverse=True)[: 1 + count // _BACKLOG_DIVISOR]
