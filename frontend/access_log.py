"""The HTTP access log, with one record for each request. It needs `--access-log`."""

import logging
import re
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any, Final
from urllib.parse import unquote

from shoal.log import logs

HUNG_UP: Final = 499  # nginx's status for a client that left before the reply began.

# Finds the path in a request's target. The query is left out, and so is the host of an absolute
# URL, which may include a password.
_PATH: Final = re.compile(rb"(?:[^/?#]*//[^/?#]*)?([^?#]*)")
_MODEL: Final = re.compile(
    r"/v[12]/(?:repository/)?models/(?!stats$)([^/]+)(?:/versions/([^/]+))?(?:/|$)"
)


class HttpAccessRecord:
    """Collects what is known about one request, from its start until `log` is called."""

    def __init__(self, client: Any, method: str, target: bytes) -> None:
        self.status = HUNG_UP
        self.model = self.request_id = ""
        self.request_bytes = self.response_bytes = 0
        self._client = str(client[0]) if client else ""
        self._method = method
        self._target = target
        self._started_ns = monotonic_ns()

    def log(self) -> None:
        match = _PATH.match(self._target)
        path = match[1].decode(errors="backslashreplace") if match else ""
        model = _MODEL.match(path)
        fields: dict[str, str | float] = {
            "model": unquote(model[1]) if model else self.model,
            "version": model[2] or "" if model else "",
            "request_id": self.request_id,
            "client": self._client,
            "method": self._method,
            "path": path,
            "status": self.status,
            "request_bytes": self.request_bytes,
            "response_bytes": self.response_bytes,
            "duration_ms": round((monotonic_ns() - self._started_ns) / 1e6, 3),
        }
        logs.write(logging.INFO, "access", {k: v for k, v in fields.items() if v != ""})


# The record of the request that is being handled, or None if the access log is off.
current_access: Final[ContextVar[HttpAccessRecord | None]] = ContextVar("access", default=None)


def note_model(model: str) -> None:
    """Record the model's name, for a route that has it in the body instead of the path."""
    if (access := current_access.get()) is not None:
        access.model = model


def note_request_id(request_id: str) -> None:
    """Record the request's id, which is known only once its body has been decoded."""
    if (access := current_access.get()) is not None:
        access.request_id = request_id
