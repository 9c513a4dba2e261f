"""Collects the settings in a command line, an environment and a TOML file, as unchecked text.

Any value may be a secret, so messages from here give names and places, never values.
"""

import json
import tomllib
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from shoal.config.server.options import BOOLEAN, SWITCH, Option, Repeat
from shoal.errors import ShoalError, closest

_PREFIX = "SHOAL_"
_MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class SettingMention:
    """One place where a setting is given: a flag, a variable, or a key of the settings file."""

    spelling: str
    """The flag's name or its alias, without the leading dashes."""
    texts: Sequence[str]
    origin: str
    """The flag, the variable, or the file and key, for messages."""
    folder: Path = Path()
    """Where relative paths start."""


def from_arguments(argv: Sequence[str], options: Mapping[str, Option]) -> Iterator[SettingMention]:
    """Read flags as `getopt_long` does for Triton, abbreviations included.

    This does not use argparse, whose errors quote whole arguments and could show a secret.
    """
    waiting = deque(argv)
    place = "the first argument"
    while waiting:
        written, equals, text = waiting.popleft().partition("=")
        if not written.startswith("-") or not written.strip("-"):
            raise ShoalError(
                f"{place} is not a flag; write each setting as --flag=value, such as "
                "--model-repository=DIR, and quote a value that has spaces or a *"
            )
        spelling = _complete(written, options)
        flag, option = f"--{spelling}", options[spelling]
        if option.kind is SWITCH and spelling != option.alias:
            if equals:
                raise ShoalError(f"{flag} takes no value; give it alone or leave it out")
            text = "true"
        elif not equals:
            if waiting and not waiting[0].startswith("--"):
                text = waiting.popleft()
            elif option.kind in (BOOLEAN, SWITCH):
                text = "true"
            else:
                raise ShoalError(f"{flag} needs a value; write {flag}={option.kind.placeholder}")
        yield SettingMention(spelling, [text], flag)
        place = f"the extra argument after {flag}"


def from_environment(
    environ: Mapping[str, str], options: Mapping[str, Option]
) -> tuple[list[SettingMention], list[str]]:
    """Read the `SHOAL_*` variables. Also gives a notice for each that is not a setting."""
    spellings = {_PREFIX + spelling.upper().replace("-", "_"): spelling for spelling in options}
    mentions, notices = [], []
    for variable in sorted(environ):
        text = environ[variable].strip()
        if not variable.startswith(_PREFIX) or not text:
            continue
        spelling = spellings.get(variable)
        if spelling is None:
            close = _closest(variable.removeprefix(_PREFIX), options).upper().replace("-", "_")
            hint = f"; did you mean {_PREFIX}{close}?" if close else ""
            notices.append(f"{variable} has no effect: it is not a setting{hint}")
        elif variable.endswith("_PORT") and text.startswith("tcp://"):
            # Kubernetes sets SHOAL_HTTP_PORT like this if there is a service named shoal-http.
            notices.append(f"{variable} has no effect: it holds a service's address, not a port")
        elif options[spelling].repeat is not Repeat.LAST_WINS and text.startswith("["):
            mentions.append(SettingMention(spelling, _json_list(text, variable), variable))
        else:
            mentions.append(SettingMention(spelling, [text], variable))
    return mentions, notices


def from_file(file: Path, options: Mapping[str, Option]) -> Iterator[SettingMention]:
    """Read a TOML file whose top-level keys are the flags' names."""
    seen = set()
    for key, value in _load_toml(file).items():
        spelling, origin = key.replace("_", "-"), f"{file}, key {key}"
        if isinstance(value, dict):
            raise ShoalError(
                f"{origin}: settings are not grouped in tables; write each at the top level under "
                'its flag\'s name, such as http-port = 8000 or backend-config = ["python,k=v"]'
            )
        if spelling not in options:
            close = _closest(key, options)
            hint = f"did you mean {close}?" if close else "the keys are the flags in --help"
            raise ShoalError(f"{origin}: there is no such setting; {hint}")
        if spelling in seen:
            raise ShoalError(f"{origin}: this is also set with other punctuation; keep one")
        seen.add(spelling)
        yield SettingMention(
            spelling, _toml_texts(value, options[spelling], origin), origin, file.parent
        )


def _complete(written: str, spellings: Collection[str]) -> str:
    """The flag that `written` names in full or abbreviates. Raises `ShoalError` unless unique."""
    if written.startswith("--") and written[2:] in spellings:
        return written[2:]
    candidates = [name for name in spellings if f"--{name}".startswith(written)]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        flags = ", ".join(f"--{name}" for name in sorted(candidates))
        raise ShoalError(f"{written} is short for several flags; write one of {flags}")
    flag, *value = written.split()
    if value:
        raise ShoalError(f"{flag} and its value are one argument; join them with = for the space")
    close = _closest(flag.lstrip("-"), spellings)
    hint = f"did you mean --{close}?" if close else "--help lists the flags"
    raise ShoalError(f"unknown flag {flag}; {hint}")


def _closest(name: str, spellings: Collection[str]) -> str:
    return closest(name.replace("_", "-"), spellings, cutoff=0.7) or ""


def _json_list(text: str, variable: str) -> list[str]:
    try:
        return msgspec.json.decode(text, type=list[str])
    except (msgspec.DecodeError, UnicodeError):
        raise ShoalError(
            f'{variable}: expected one value, or a JSON list of strings such as ["a", "b"]'
        ) from None


def _load_toml(file: Path) -> dict[str, object]:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ShoalError(f"cannot read the settings file {file}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise ShoalError(f"{file} is over {_MAX_FILE_BYTES} bytes; is it the settings file?")
    try:
        # JSON's rule for telling UTF-8, -16 and -32 apart suits any text that starts in ASCII.
        text = content.decode(json.detect_encoding(content))
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ShoalError(f"{file}, line {line}: this is not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ShoalError(
            f'{file} is not valid TOML: {error}; write lines such as http-address = "127.0.0.1", '
            "each key once, with text in straight quotes"
        ) from None


def _toml_texts(value: object, option: Option, origin: str) -> list[str]:
    """A TOML value as it would be written on the command line."""
    if isinstance(value, list) and option.repeat is Repeat.LAST_WINS:
        raise ShoalError(f"{origin}: expected one value, not a list")
    items = value if isinstance(value, list) else [value]
    if option.kind.is_text and not all(isinstance(item, str) for item in items):
        raise ShoalError(f"{origin}: expected text; put the value in quotes")
    return [str(item) for item in items]
