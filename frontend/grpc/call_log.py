"""The gRPC access log, with one record for each call. It needs `--access-log`."""

import logging
from time import monotonic_ns
from typing import Final

from shoal.frontend.grpc.statuses import Status
from shoal.log import logs

_MAX_FIELD_CHARS: Final = 1024


class CallRecord:
    """What is logged of a call. A stream has its first request's names, and all messages' sizes."""

    def __init__(self, peer: tuple[str, int] | None, path: bytes) -> None:
        self.request_bytes = self.response_bytes = 0
        self._names: dict[str, str] | None = None
        self._client = peer[0] if peer else ""
        self._path = path[:_MAX_FIELD_CHARS].decode(errors="backslashreplace")
        self._started_ns = monotonic_ns()

    def note_names(self, model: str, version: str, request_id: str = "") -> None:
        if self._names is None:
            names = {"model": model, "version": version, "request_id": request_id}
            self._names = {key: name[:_MAX_FIELD_CHARS] for key, name in names.items()}

    def log(self, status: Status) -> None:
        fields: dict[str, str | float] = {
            **(self._names or {}),
            "client": self._client,
            "method": "gRPC",
            "path": self._path,
            "grpc_status": status.name,
            "request_bytes": self.request_bytes,
            "response_bytes": self.response_bytes,
            "duration_ms": round((monotonic_ns() - self._started_ns) / 1e6, 3),
        }
        logs.write(logging.INFO, "access", {k: v for k, v in fields.items() if v != ""})
