"""gRPC's rules on pings: those that find a dead client, and the limit on a client's own."""

import math
from typing import Final

from shoal.config.server.settings import Settings

# Unless pings are permitted without calls, gRPC allows one in this time on a connection with none.
_UNUSED_INTERVAL_S: Final = 7200.0


class KeepAlive:
    """Decides about one connection's pings. It sends nothing itself."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._asked_s: float | None = None  # When the unanswered ping was sent, if there is one.
        self._pings_without_data = 0
        self._client_pinged_s = -math.inf
        self._strikes = 0

    def note_data(self) -> None:
        """A response has been sent, so both sides may ping afresh."""
        self._pings_without_data = self._strikes = 0
        self._client_pinged_s = -math.inf

    def allows_ping(self, now_s: float, has_calls: bool) -> bool:
        """Count a ping from the client, and return False if it has now sent too many."""
        settings = self._settings
        interval_s = settings.grpc_http2_min_recv_ping_interval_without_data / 1000
        if not has_calls and not settings.grpc_keepalive_permit_without_calls:
            interval_s = _UNUSED_INTERVAL_S
        if now_s - self._client_pinged_s < interval_s:
            self._strikes += 1
        self._client_pinged_s = now_s
        return not 0 < settings.grpc_http2_max_ping_strikes < self._strikes

    def should_ping(self, now_s: float, received_s: float, has_calls: bool) -> bool:
        """Return whether to ping the client now. If so, the wait for its answer begins."""
        settings = self._settings
        if self._asked_s is not None or now_s - received_s < settings.grpc_keepalive_time / 1000:
            return False
        if not has_calls and not settings.grpc_keepalive_permit_without_calls:
            return False
        if 0 < settings.grpc_http2_max_pings_without_data <= self._pings_without_data:
            return False
        self._pings_without_data += 1
        self._asked_s = now_s
        return True

    def is_dead(self, now_s: float, received_s: float) -> bool:
        """Return whether a ping has timed out. Anything from the client counts as its answer."""
        if self._asked_s is not None and received_s > self._asked_s:
            self._asked_s = None
        limit_s = self._settings.grpc_keepalive_timeout / 1000
        return self._asked_s is not None and 0 < limit_s < now_s - self._asked_s
