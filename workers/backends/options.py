"""Reads a backend's options: a model's `parameters`, and the server's `--backend-config`."""

import logging
import re
from collections.abc import Callable
from typing import Final, TypeVar

from shoal.config.model import Config
from shoal.config.sections.parameters import SWITCHES, read_parameter
from shoal.errors import ShoalError
from shoal.workers.backends.interface import Context

_T = TypeVar("_T")

_log: Final = logging.getLogger(__name__)

_MAX_THREADS: Final = 4096
_MAX_INT32: Final = 2**31 - 1
_ANSWERS: Final = SWITCHES | {"yes": True, "no": False}


class Parameters:
    """Remembers which nobody asked for. A parser raises a `ValueError` that is the mend."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._unread = [key for key in config["parameters"] if not key.startswith("shoal.")]

    def take(self, key: str, parse: Callable[[str], _T]) -> _T | None:
        """As in Triton, an empty value is no value."""
        if key in self._unread:
            self._unread.remove(key)
        return read_parameter(self._config, key, lambda text: parse(text) if text else None)

    def ignore(self, key: str, reason: str) -> None:
        """Warn of it, if it is set."""
        if self.take(key, str):
            _log.warning("parameter %r is ignored: %s", key, reason)

    def ignore_the_rest(self) -> None:
        for key in self._unread.copy():
            self.ignore(key, f"the backend {self._config['backend']!r} has no use for it")


def read_setting(context: Context, key: str, parse: Callable[[str], _T], default: _T) -> _T:
    if not (text := context.settings.get(key, "")).strip():
        return default
    try:
        return parse(text.strip())
    except ValueError as hint:
        raise ShoalError(f"--backend-config: {key} cannot be {text!r}; {hint}") from None


def default_max_batch_size(context: Context) -> int:
    return read_setting(context, "default-max-batch-size", whole_number, 4)


def integer(text: str) -> int:
    """As in Triton, "+2" and "2.0" are 2. But so is "2GB" there, which is refused here."""
    if not (match := re.fullmatch(r"([+-]?[0-9]{1,20})(\.0*)?", text)):
        raise ValueError("write a whole number")
    return int(match[1])


def whole_number(text: str) -> int:
    """As in Triton, a negative number is 0."""
    if (number := integer(text)) > _MAX_INT32:
        raise ValueError(f"write a whole number up to {_MAX_INT32}")
    return max(number, 0)


def thread_count(text: str) -> int:
    """0 for the default, which Triton's backends also write as -1."""
    if (number := integer(text)) > _MAX_THREADS:
        raise ValueError(f"write a whole number from 1 to {_MAX_THREADS}")
    return max(number, 0)


def yes_or_no(text: str) -> bool:
    if text.lower() not in _ANSWERS:
        raise ValueError('use "true" or "false"')
    return _ANSWERS[text.lower()]


def one_of(*choices: str) -> Callable[[str], str]:
    """A parser that takes any of these, in either case."""

    def parse(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(f"use one of {', '.join(choices)}")

    return parse
