"""The one place where errors become gRPC statuses."""

import logging
from typing import Final

from grpc import StatusCode

from shoal.errors import Code, ShoalError
from shoal.frontend.security.access import RestrictedError

logger = logging.getLogger(__name__)

# An error's message travels in a trailer, where percent-encoding may turn a byte into three. A
# client that gets over 8 KiB of trailers may report that in place of the error.
_MAX_TRAILER_BYTES: Final = 7000
_UNESCAPED: Final = bytes(range(0x20, 0x7F)).replace(b"%", b"")

_STATUSES: Final = {
    Code.UNKNOWN: StatusCode.UNKNOWN,
    Code.INTERNAL: StatusCode.INTERNAL,
    Code.NOT_FOUND: StatusCode.NOT_FOUND,
    Code.INVALID_ARG: StatusCode.INVALID_ARGUMENT,
    Code.UNAVAILABLE: StatusCode.UNAVAILABLE,
    Code.UNSUPPORTED: StatusCode.UNIMPLEMENTED,
    Code.ALREADY_EXISTS: StatusCode.ALREADY_EXISTS,
    Code.CANCELLED: StatusCode.CANCELLED,
}


class GrpcError(ShoalError):
    """An error that only gRPC has a status for."""

    def __init__(self, status: StatusCode, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: Exception) -> tuple[StatusCode, str]:
    """Return the status and the message for the client. An unexpected error is logged here."""
    if isinstance(error, GrpcError):
        status = error.status
    elif isinstance(error, RestrictedError):
        status = StatusCode.UNAVAILABLE  # As in Triton.
    elif isinstance(error, ShoalError):
        status = _STATUSES[error.code]
    else:
        logger.error("cannot handle a request", exc_info=error)
        return StatusCode.INTERNAL, "internal error; the server's log has the details"
    return status, _fitted(error.message)


def _fitted(message: str) -> str:
    """Shorten a message until it fits in a trailer once it is percent-encoded."""
    whole = message.encode(errors="backslashreplace")
    kept = whole[:_MAX_TRAILER_BYTES]
    while len(kept) + 2 * len(kept.translate(None, _UNESCAPED)) > _MAX_TRAILER_BYTES:
        kept = kept[: len(kept) * 9 // 10]
    return kept.decode(errors="ignore") + ("..." if len(kept) < len(whole) else "")
