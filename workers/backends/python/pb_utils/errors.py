"""The error that a model returns, the exception that it raises, and checks on its arguments."""

import operator
from typing import Final, SupportsIndex

from shoal.errors import Code


class TritonModelException(Exception):
    """Raised by this API when it cannot do what was asked, and by models to fail a batch."""


class TritonError:
    """The failure of one request. Its code chooses the status that the client sees."""

    __slots__ = ("__weakref__", "_code", "_message")

    UNKNOWN: Final = Code.UNKNOWN
    INTERNAL: Final = Code.INTERNAL
    NOT_FOUND: Final = Code.NOT_FOUND
    INVALID_ARG: Final = Code.INVALID_ARG
    UNAVAILABLE: Final = Code.UNAVAILABLE
    UNSUPPORTED: Final = Code.UNSUPPORTED
    ALREADY_EXISTS: Final = Code.ALREADY_EXISTS
    CANCELLED: Final = Code.CANCELLED

    def __init__(self, message: str | bytes, code: int = Code.INTERNAL) -> None:
        self._message = as_text(message, "an error's message")
        if code not in tuple(Code):
            raise TypeError(f"code must be one such as TritonError.INTERNAL, not {code!r}")
        self._code = Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, TritonError.{self._code.name})"


def as_text(text: object, what: str) -> str:
    """Return `text` as a `str`. It may be `bytes`, as it is when a model reads it from an input."""
    if not isinstance(text, str | bytes):
        raise wrong_type(what, "a string", text)
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)


def as_name(name: object, what: str) -> str:
    if not (text := as_text(name, what)):
        raise TritonModelException(f"{what} must not be empty")
    return text


def as_integer(number: SupportsIndex, what: str, signed: bool = False) -> int:
    try:
        value = operator.index(number)
    except TypeError:
        raise wrong_type(what, "an int", number) from None
    if value < 0 and not signed:
        raise TypeError(f"{what} must not be negative, as {value} is")
    return value


def not_a_tensor(what: str, value: object) -> Exception:
    """Return the exception for a value among tensors. As in Triton, None is not a `TypeError`."""
    error = wrong_type(what, "a Tensor", value)
    return TritonModelException(str(error)) if value is None else error


def wrong_type(what: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{what} must be {expected}, not {type(value).__name__}")
