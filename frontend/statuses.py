"""Turns errors into HTTP replies. This is the only place that chooses an error's status."""

import json
import logging
from typing import Final

from msgspec import Struct

from shoal.errors import Code, ShoalError
from shoal.frontend.security.access import RestrictedError

logger = logging.getLogger(__name__)

JSON: Final = "application/json"
RETRY_AFTER_S: Final = 1

_MAX_FIELD_CHARACTERS: Final = 100  # A field's name may come from the client.
_STATUSES: Final = {
    Code.INTERNAL: 500,
    Code.NOT_FOUND: 404,
    Code.UNAVAILABLE: 503,
    Code.UNSUPPORTED: 501,
}


class HttpError(ShoalError):
    """An error that only HTTP has a status for."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class FieldError(ShoalError):
    """A mistake in one field of a request. OpenAI's errors name that field in `param`."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field[:_MAX_FIELD_CHARACTERS]


class ErrorReply(Struct):
    status: int
    headers: list[tuple[str, str]]
    body: bytes

    def raw_headers(self) -> list[tuple[bytes, bytes]]:
        """Return the headers in ASGI's form, with Content-Length added."""
        headers = [*self.headers, ("Content-Length", str(len(self.body)))]
        return [(name.lower().encode(), value.encode()) for name, value in headers]


def error_reply(error: Exception, path: str = "") -> ErrorReply:
    """Make the reply for an error: in OpenAI's format under /v1, and otherwise in Triton's."""
    is_openai = f"{path}/".startswith("/v1/")
    if isinstance(error, HttpError):
        status, message = error.status, error.message
    elif isinstance(error, RestrictedError):
        status, message = 403, error.message
        if is_openai:
            status, message = 401, f"The API key is missing or wrong. {message}"
    elif isinstance(error, ShoalError):
        status, message = _STATUSES.get(error.code, 400), error.message
    else:
        logger.error("cannot handle a request", exc_info=error)
        status, message = 500, "internal error; the server's log has the details"
    headers = [("Content-Type", JSON)]
    if status == 503:
        headers.append(("Retry-After", str(RETRY_AFTER_S)))
    elif status == 401:
        headers.append(("WWW-Authenticate", "Bearer"))
    detail = _as_openai(error, status, message) if is_openai else message
    body = json.dumps({"error": detail}, separators=(",", ":")).encode()
    return ErrorReply(status, headers, body)


def _as_openai(error: Exception, status: int, message: str) -> dict[str, str | None]:
    code = None
    if isinstance(error, RestrictedError):
        code = "invalid_api_key"
    elif isinstance(error, ShoalError) and error.code == Code.NOT_FOUND:
        code = "model_not_found"
    return {
        "message": message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": error.field if isinstance(error, FieldError) else None,
        "code": code,
    }
