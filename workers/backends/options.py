"""Reads a backend's options: a model's `parameters`, and the server's `--backend-config`.

Every backend reads its options here, so they all follow the same rules:

- Spaces around a value are dropped. As in Triton, an empty value means that the option is not set.
- A boolean is true, on, yes or 1, or else false, off, no or 0, in any case.
- A whole number may be written as "2", "+2" or "2.0".
- A bad value fails the load, with an error that names the option and says what to write.
- A parameter that the backend does not read gets a warning.

A *parser* takes an option's text and returns its value. For a bad value it raises `ValueError`,
whose message becomes the hint that the user sees.
"""

import logging
import math
import re
from collections.abc import Callable
from typing import Final, TypeVar

from shoal.config.model import Config
from shoal.config.sections.parameters import SWITCHES, read_parameter
from shoal.errors import ConfigError, FieldPath, ShoalError
from shoal.workers.backends.interface import Context

_T = TypeVar("_T")

_log: Final = logging.getLogger(__name__)

BOOLEANS: Final = SWITCHES | {"yes": True, "no": False}
_MAX_THREADS: Final = 4096
_MAX_INT32: Final = 2**31 - 1


class OptionReader:
    """Reads the options of one model, and keeps track of the parameters that were never read."""

    def __init__(self, context: Context, config: Config) -> None:
        self._settings = context.settings
        self._config = config
        # The server itself checks the names that start with "shoal.".
        self._unread = [key for key in config["parameters"] if not key.startswith("shoal.")]

    def parameter(self, key: str, parse: Callable[[str], _T]) -> _T | None:
        """Return the value of one of the model's `parameters`, or None if it is not set."""
        if key in self._unread:
            self._unread.remove(key)
        return read_parameter(self._config, key, lambda text: parse(text) if text else None)

    def setting(self, key: str, parse: Callable[[str], _T], default: _T) -> _T:
        """Return the value that `--backend-config` gives `key`, or else `default`."""
        try:
            value = parse_option(key, self._settings.get(key, ""), parse)
        except ConfigError as error:  # The fault is in the server's flags, not in config.pbtxt.
            raise ShoalError(f"--backend-config: {error.message}; {error.hint}") from None
        return default if value is None else value

    def default_max_batch_size(self, default: int = 4) -> int:
        """Return the `max_batch_size` for auto-completion to give a model that can batch."""
        return self.setting("default-max-batch-size", whole_number, default)

    def ignore(self, key: str, reason: str) -> None:
        """If the parameter is set, warn that it has no effect."""
        if self.parameter(key, str):
            _log.warning("parameter %r is ignored: %s", key, reason)

    def ignore_unread(self, reason: str | None = None) -> None:
        """Warn of each parameter that has not been read. Call this last."""
        for key in self._unread.copy():
            self.ignore(key, reason or f"the backend {self._config['backend']!r} has no use for it")


def parse_option(
    key: str, text: str, parse: Callable[[str], _T], field: FieldPath = ()
) -> _T | None:
    """Parse one option's text, or return None if it is blank. `field` locates it for an error."""
    if not text.strip():
        return None
    try:
        return parse(text.strip())
    except ValueError as hint:
        raise ConfigError(f"{key} cannot be {text!r}", field, str(hint)) from None


def boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError('use "true" or "false"')
    return BOOLEANS[text.lower()]


def integer(text: str) -> int:
    """Triton reads "+2" and "2.0" as 2, and so does this. It also reads "2GB", which is refused."""
    if not (match := re.fullmatch(r"([+-]?\d+)(\.0*)?", text)):
        raise ValueError("write a whole number")
    return int(match[1])


def whole_number(text: str) -> int:
    """Parse a size or a count. As in Triton, a negative number means 0."""
    if (value := integer(text)) > _MAX_INT32:
        raise ValueError(f"write a whole number up to {_MAX_INT32}")
    return max(value, 0)


def thread_count(text: str) -> int:
    """Parse a number of threads. 0 asks for the default, as does Triton's -1."""
    if (value := integer(text)) > _MAX_THREADS:
        raise ValueError(f"write a whole number from 1 to {_MAX_THREADS}")
    return max(value, 0)


def finite_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError('write a number, such as "0.5"')
    return value


def one_of(*choices: str) -> Callable[[str], str]:
    """Return a parser that accepts any of `choices` in any case, and gives it as spelt here."""

    def parse(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(f"use one of {', '.join(choices)}")

    return parse
