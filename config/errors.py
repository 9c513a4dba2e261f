"""Errors that are meant for a client or an operator to read."""

from enum import IntEnum


class Code(IntEnum):
    """The kinds of error, numbered as in Triton's API, where Python models see them."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class ShoalError(Exception):
    """An expected failure. Its message names the cause and is shown without a traceback."""

    def __init__(self, message: str, code: Code = Code.INVALID_ARG) -> None:
        super().__init__(message)
        self.message = message
        self.code = code


class ConfigError(ShoalError):
    """A fault in a model's configuration.

    `field` is the path to the field at fault, such as `("input", 0, "dims")` or
    `("parameters", "shoal.retry")`. Whoever has the file's text turns it into a line and a column.
    """

    def __init__(self, message: str, field: tuple[str | int, ...] = (), mend: str = "") -> None:
        super().__init__(message)
        self.field = field
        self.mend = mend


def shared_message(message: str, requests: int) -> str:
    """For each client of a batch that raised. Only the exception's type is safe to pass on."""
    kind, colon, _ = message.partition(": ")
    named = f" ({kind})" if colon and kind.isidentifier() else ""
    return (
        f"the model failed on a batch of {requests} requests{named}, perhaps because of another; "
        "the server's log has the cause"
    )
