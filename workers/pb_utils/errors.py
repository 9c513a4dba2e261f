"""The error that a model returns, and the exception that it raises or catches."""

from typing import Final

from shoal.config.errors import Code


class TritonModelException(Exception):
    """Raised by this API when it cannot do what was asked, and by models to fail a batch."""


class TritonError:
    """The failure of one request. Its code chooses the status that the client sees."""

    __slots__ = ("_code", "_message")

    UNKNOWN: Final = Code.UNKNOWN
    INTERNAL: Final = Code.INTERNAL
    NOT_FOUND: Final = Code.NOT_FOUND
    INVALID_ARG: Final = Code.INVALID_ARG
    UNAVAILABLE: Final = Code.UNAVAILABLE
    UNSUPPORTED: Final = Code.UNSUPPORTED
    ALREADY_EXISTS: Final = Code.ALREADY_EXISTS
    CANCELLED: Final = Code.CANCELLED

    def __init__(self, message: str | bytes, code: int = Code.INTERNAL) -> None:
        self._message = as_message(message)
        self._code = Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, TritonError.{self._code.name})"


def as_message(message: object) -> str:
    return message.decode(errors="replace") if isinstance(message, bytes) else str(message)


def wrong_type(what: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{what} must be {expected}, not {type(value).__name__}")
