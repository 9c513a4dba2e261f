"""The one place where errors become gRPC statuses."""

import logging
import re
from enum import IntEnum
from typing import Final
from urllib.parse import quote_from_bytes

from shoal.errors import Code, ShoalError
from shoal.frontend.security.access import RestrictedError

logger = logging.getLogger(__name__)

# An error's message travels in a trailer, where percent-encoding may turn a byte into three. A
# client that gets over 8 KiB of trailers may report that in place of the error.
_MAX_TRAILER_BYTES: Final = 7000
_UNESCAPED: Final = bytes(range(0x20, 0x7F)).replace(b"%", b"")


class Status(IntEnum):
    """The statuses that Shoal gives, with gRPC's numbers."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14


_STATUSES: Final = {
    Code.UNKNOWN: Status.UNKNOWN,
    Code.INTERNAL: Status.INTERNAL,
    Code.NOT_FOUND: Status.NOT_FOUND,
    Code.INVALID_ARG: Status.INVALID_ARGUMENT,
    Code.UNAVAILABLE: Status.UNAVAILABLE,
    Code.UNSUPPORTED: Status.UNIMPLEMENTED,
    Code.ALREADY_EXISTS: Status.ALREADY_EXISTS,
    Code.CANCELLED: Status.CANCELLED,
}


class GrpcError(ShoalError):
    """An error that only gRPC has a status for."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


def stopping_error() -> ShoalError:
    return ShoalError("the frontend is stopping", Code.UNAVAILABLE)


def status_of(error: Exception) -> tuple[Status, str]:
    """Return the status and the message for the client. An unexpected error is logged here."""
    if isinstance(error, GrpcError):
        status = error.status
    elif isinstance(error, RestrictedError):
        status = Status.UNAVAILABLE  # As in Triton.
    elif isinstance(error, ShoalError):
        status = _STATUSES[error.code]
    else:
        logger.error("cannot handle a request", exc_info=error)
        return Status.INTERNAL, "internal error; the server's log has the details"
    return status, _fitted(error.message)


def percent_encoded(message: str) -> bytes:
    """Return a message as the value of `grpc-message`. HTTP/2 forbids spaces at either end."""
    text = quote_from_bytes(message.encode(), _UNESCAPED)
    return re.sub("^ | $", "%20", text).encode()


def _fitted(message: str) -> str:
    """Shorten a message until it fits in a trailer once it is percent-encoded."""
    whole = message.encode(errors="backslashreplace")
    kept = whole[:_MAX_TRAILER_BYTES]
    while len(kept) + 2 * len(kept.translate(None, _UNESCAPED)) > _MAX_TRAILER_BYTES:
        kept = kept[: len(kept) * 9 // 10]
    return kept.decode(errors="ignore") + ("..." if len(kept) < len(whole) else "")
