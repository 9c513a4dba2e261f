"""Errors that are meant for a client or an operator to read, and helpers for wording them."""

import difflib
import reprlib
from collections.abc import Iterable
from enum import IntEnum
from typing import Final

# The names and indexes that lead to a field of a model's configuration.
FieldPath = tuple[str | int, ...]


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
    """A mistake in a model's configuration. It is raised as an error, or yielded as a warning.

    `field` is the path to the field at fault, such as `("input", 0, "dims")` or `("parameters",
    "shoal.retry")`. `shoal.config.pbtxt.diagnostics` turns it into a line and a column. `hint`
    tells the author how to fix the mistake.
    """

    def __init__(self, message: str, field: FieldPath = (), hint: str = "") -> None:
        super().__init__(message)
        self.field = field
        self.hint = hint


def batch_failure_message(message: str, requests: int) -> str:
    """What to tell each client when a model raises on a batch of several requests.

    The exception's `message` may quote another client's data, so only its type is passed on.
    """
    kind, colon, _ = message.partition(": ")
    named = f" ({kind})" if colon and kind.isidentifier() else ""
    return (
        f"the model failed on a batch of {requests} requests{named}, perhaps because of another; "
        "the server's log has the cause"
    )


_brief: Final = reprlib.Repr()
_brief.maxlevel = 2
_brief.maxstring = 200
_brief.maxlist = _brief.maxtuple = 16


def quote(value: object) -> str:
    """A client's value as it may appear in a message: quoted, escaped and of bounded length."""
    return _brief.repr(value)


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that a misspelt `word` most likely stands for, ignoring case."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word[:200].lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[near[0]] if near else None


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A hint for an error message that offers the `closest` choice. Empty if none is close."""
    choice = closest(word, choices, cutoff)
    return f"did you mean {choice!r}?" if choice else ""
