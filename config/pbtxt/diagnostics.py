"""Formats a `ConfigError` with its place in the file and its hint."""

from functools import lru_cache

from shoal.config.model import ConfigText
from shoal.config.pbtxt.outline import Value, locate, outline
from shoal.errors import ConfigError, FieldPath

_MAX_SHOWN_COLUMNS = 160
_MAX_MESSAGE_LENGTH = 4000  # A message may quote a word of any length.


class TextError(ConfigError):
    """A fault at a known offset in the text, where there may be no field to name."""

    def __init__(self, message: str, offset: int, hint: str = "") -> None:
        super().__init__(message, hint=hint)
        self.offset = offset


def explain(error: ConfigError, origin: ConfigText) -> str:
    """The place and the message, the line at fault with a caret under it, and the hint."""
    offset = _offset(error, origin.text)
    lines = [_headline(error, origin, offset)]
    if offset is not None:
        lines += _excerpt(origin.text, offset)
    if error.hint:
        lines.append(f"  help: {_clipped(error.hint)}")
    return "\n".join(lines)


def summarize(error: ConfigError, origin: ConfigText) -> str:
    """What `explain` says, on one line and without the excerpt."""
    headline = _headline(error, origin, _offset(error, origin.text))
    return f"{headline}; {_clipped(error.hint)}" if error.hint else headline


def _offset(error: ConfigError, text: str) -> int | None:
    return error.offset if isinstance(error, TextError) else locate(_root(text), error.field)


@lru_cache(maxsize=1)  # A file's warnings are rendered one after another.
def _root(text: str) -> Value:
    return outline(text).root


def _headline(error: ConfigError, origin: ConfigText, offset: int | None) -> str:
    message = _clipped(error.message)
    if offset is not None:
        line = origin.text.count("\n", 0, offset) + 1
        column = offset - origin.text.rfind("\n", 0, offset)
        return f"{origin.path}:{line}:{column}: {message}"
    place = f"{origin.path}: " if origin.path else ""
    field = f" (at {_dotted(error.field)})" if len(error.field) > 1 else ""
    return f"{place}{message}{field}"


def _clipped(text: str) -> str:
    return text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:_MAX_MESSAGE_LENGTH]}..."


def _dotted(path: FieldPath) -> str:
    steps = (f".{step}" if str(step).isidentifier() else f"[{step!r}]" for step in path)
    return "".join(steps).removeprefix(".")


def _excerpt(text: str, offset: int) -> list[str]:
    before = text[:offset].rpartition("\n")[2]
    after = text[offset:].partition("\n")[0]
    half = _MAX_SHOWN_COLUMNS // 2
    if len(before) > half:
        before = f"...{before[-half:]}"
    if len(after) > half:
        after = f"{after[:half]}..."
    # Tabs would misplace the caret, and other control characters would reach a terminal.
    line = "".join(char if char.isprintable() else " " for char in before + after)
    return [f"  | {line.rstrip()}", f"  | {' ' * len(before)}^"]
