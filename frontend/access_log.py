"""The access log: one record for each request. Nothing here runs without --access-log."""

import logging
import re
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any, Final
from urllib.parse import unquote

from shoal.log import logs

HUNG_UP: Final = 499  # As nginx has it: the client went before the reply began.

# Without the query, or the host of an absolute target, which may come with a password.
_PATH: Final = re.compile(rb"(?:[^/?#]*//[^/?#]*)?([^?#]*)")
_MODEL: Final = re.compile(
    r"/v[12]/(?:repository/)?models/(?!stats$)([^/]+)(?:/versions/([^/]+))?(?:/|$)"
)


class Access:
    """One request, from its beginning until it is logged."""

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


current_access: Final[ContextVar[Access | None]] = ContextVar("access", default=None)


def note_model(model: str) -> None:
    """For a route that has it in the body, and not in the path."""
    if (access := current_access.get()) is not None:
        access.model = model


def note_request_id(request_id: str) -> None:
    """It is in the body, so only whoever decodes that can tell."""
    if (access := current_access.get()) is not None:
        access.request_id = request_id
