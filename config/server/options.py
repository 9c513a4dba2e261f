"""How a server setting is described, and how each kind of value is read from text."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto
from ipaddress import ip_address
from pathlib import Path

from shoal.config.sections.parameters import SWITCHES
from shoal.errors import ShoalError

_MAX_INT32 = 2**31 - 1
_MAX_INT64 = 2**63 - 1
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([kmgt])(ib|i|b)?|b)?", re.IGNORECASE)


@dataclass(frozen=True)
class ValueKind:
    """A kind of value that a setting takes, such as a port or a size, and how to parse it.

    `read` raises `ShoalError`, to which its caller adds where the value came from. Free text may
    hold a secret, so an error quotes only what was meant as a number or a keyword.
    """

    placeholder: str
    """What stands for the value in the help, such as PORT."""
    read: Callable[[str], object]
    is_text: bool = False
    """Whether TOML must give it as a string."""
    is_path: bool = False
    """Whether a relative value depends on where it was written."""
    anchor: Callable[[str, Path], str] | None = None
    """For a value with a path inside it: makes that path absolute, starting from a given folder."""


class Repeat(Enum):
    """What it means to give a flag more than once."""

    LAST_WINS = auto()
    LIST = auto()
    SET = auto()
    """A list without duplicates."""


@dataclass(frozen=True)
class Option:
    """All that a setting needs besides its name and its default."""

    kind: ValueKind
    help: str
    repeat: Repeat = Repeat.LAST_WINS
    alias: str = ""
    heading: str = ""
    """Starts a section of the help, which runs until the next heading."""


def integer(least: int = 0, most: int = _MAX_INT32, placeholder: str = "N") -> ValueKind:
    """Whole numbers from `least` to `most`."""

    def read(text: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,20}", text) or not least <= int(text) <= most:
            raise ShoalError(f"expected a whole number from {least} to {most}, got {text!r}")
        return int(text)

    return ValueKind(placeholder, read)


def number(least: float = 0, placeholder: str = "NUMBER") -> ValueKind:
    """Numbers from `least` up, fractions included."""

    def read(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            raise ShoalError(f"expected a plain number such as 30 or 0.5, got {text!r}") from None
        if not least <= value <= _MAX_INT32:
            raise ShoalError(f"expected a number from {least} to {_MAX_INT32}, got {text!r}")
        return value

    return ValueKind(placeholder, read)


def size(least_bytes: int = 0) -> ValueKind:
    """Byte counts. `MB` is a power of 1000; `MiB`, `Mi` and `M` are powers of 1024."""

    def read(text: str) -> int:
        match = _SIZE.fullmatch(text)
        if not match or ("." in text and not match[2]):
            raise ShoalError(f"expected a size such as 1048576, 64MiB or 1.5GB, got {text!r}")
        amount, prefix, ending = (part.lower() for part in match.groups(""))
        base = 1000 if ending == "b" else 1024
        size_bytes = int(Decimal(amount) * base ** ["", "k", "m", "g", "t"].index(prefix))
        if not least_bytes <= size_bytes <= _MAX_INT64:
            raise ShoalError(f"expected from {least_bytes} to {_MAX_INT64} bytes, got {text!r}")
        return size_bytes

    return ValueKind("SIZE", read)


def one_of(*choices: str) -> ValueKind:
    """Keywords, in any case."""
    by_lower_case = {choice.lower(): choice for choice in choices}

    def read(text: str) -> str:
        if text.lower() not in by_lower_case:
            raise ShoalError(f"expected one of {', '.join(choices)}, got {text!r}")
        return by_lower_case[text.lower()]

    return ValueKind("|".join(choices), read, is_text=True)


def matching(placeholder: str, pattern: str, expected: str) -> ValueKind:
    """Text that matches `pattern`, which `expected` puts into words."""

    def read(text: str) -> str:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ShoalError(f"expected {expected}")
        return text

    return ValueKind(placeholder, read, is_text=True)


def checked_by(placeholder: str, parse: Callable[[str], object]) -> ValueKind:
    """Text that `parse` accepts. The setting keeps the text, and its user parses it again."""

    def read(text: str) -> str:
        parse(text)
        return text

    return ValueKind(placeholder, read, is_text=True)


def path(placeholder: str, read: Callable[[str], str] = str) -> ValueKind:
    """Names of files or folders."""
    return ValueKind(placeholder, read, is_text=True, is_path=True)


def absolute(name: str, folder: Path) -> str:
    """The path `name` as seen from `folder`. Links stay, so that they can be repointed later."""
    try:
        return str((folder / Path(name).expanduser()).absolute())
    except RuntimeError:
        raise ShoalError(f"no home folder is known for {name!r}; write the path in full") from None


def _read_boolean(text: str) -> bool:
    if text.lower() not in SWITCHES:
        raise ShoalError(f"expected true or false (or on, off, 1, 0), got {text!r}")
    return SWITCHES[text.lower()]


def _read_level(text: str) -> object:
    return int(_read_boolean(text)) if text.lower() in SWITCHES else integer().read(text)


def _read_address(text: str) -> str:
    try:
        return str(ip_address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        if re.fullmatch(r"[\w.-]+", text):
            return text
        raise ShoalError(
            "expected an IP address or a host name, such as 127.0.0.1, without a scheme or a port"
        ) from None


def header_pattern(text: str) -> re.Pattern[str]:
    """Compile a pattern for header names. It ignores case unless it starts with `(?-i)`.

    Triton documents that prefix, and Python's `re` does not accept it.
    """
    rest = text.removeprefix("(?-i)")
    return re.compile(rest, re.IGNORECASE if rest == text else 0)


def _read_pattern(text: str) -> str:
    try:
        header_pattern(text)
    except (re.error, OverflowError) as error:
        raise ShoalError(
            f"not a regular expression ({error}); write one such as 'x-tenant-.*'"
        ) from None
    return text


BOOLEAN = ValueKind("BOOL", _read_boolean)
SWITCH = ValueKind("", _read_boolean)
"""A boolean whose flag takes no value. Its alias, its variable and its key do."""
LEVEL = ValueKind("N", _read_level)
PORT = integer(0, 65535, "PORT")
SECONDS = number(0, "SECONDS")
TIME_LIMIT = number(0.001, "SECONDS")
TEXT = ValueKind("TEXT", str, is_text=True)
PATTERN = ValueKind("REGEX", _read_pattern, is_text=True)
ADDRESS = ValueKind("ADDRESS", _read_address, is_text=True)
OPTIONAL_ADDRESS = ValueKind("ADDRESS", lambda text: text and _read_address(text), is_text=True)
