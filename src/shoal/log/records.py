"""Encodes a log record as text or as JSON.

Whatever a message or a field holds, the result has no control characters except tabs and line ends,
and only a record's first line starts at the margin. So no text can forge a record, a journald
priority or a terminal escape.
"""

import json
import logging
import re
import time
from collections.abc import Iterator, Mapping
from typing import Final

from msgspec import Struct

from shoal.config.server.settings import LogFormat

Fields = Mapping[str, str | int | float | list[str]]

MAX_MESSAGE_CHARACTERS: Final = 16_384
MAX_FIELD_BYTES: Final = 300  # Measured after escaping. Fields must leave room for the message.

_MAX_LIST_BYTES: Final = 1000
# Control characters, Unicode's line separators, bidirectional overrides, and lone surrogates.
_UNSAFE: Final = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BARE: Final = re.compile(r"[\w./:@%+-]+", re.ASCII)
_LEVELS: Final = (  # Each level's lowest `logging` number, name and syslog priority.
    (logging.ERROR, "error", 3),
    (logging.WARNING, "warning", 4),
    (logging.INFO, "info", 6),
)


class Subject(Struct, frozen=True):
    """The model, instance and requests that a record is about, as far as they are known."""

    model: str = ""
    version: int | None = None
    instance: str = ""
    request_ids: tuple[str, ...] = ()

    def fields(self) -> Fields:
        ids = [one for one in self.request_ids if one]
        fields: Fields = {
            "model": self.model,
            "version": "" if self.version is None else str(self.version),
            "instance": self.instance,
            "request_id": ids[0] if len(self.request_ids) == 1 and ids else "",
            "request_ids": ids if len(self.request_ids) > 1 else [],
        }
        return {name: value for name, value in fields.items() if value}


NO_SUBJECT: Final = Subject()


class LogEntry(Struct):
    """One record of the log, before it is encoded."""

    created_s: float
    level: int
    pid: int
    process: str
    message: str
    fields: Fields = {}


def encode(record: LogEntry, form: LogFormat, journal: bool, limit_bytes: int) -> Iterator[bytes]:
    """Yield the encoded record. One over `limit_bytes` is split into several, by its message."""
    name, priority = next(
        ((name, priority) for lowest, name, priority in _LEVELS if record.level >= lowest),
        ("verbose", 7),
    )
    prefix = f"<{priority}>" if journal else ""
    fields = {key: _bounded(value) for key, value in record.fields.items()}
    head = _json_head(record, name, fields) if form == "json" else _head(record, name, fields, form)
    parts = [_shortened(record.message)]
    while parts:
        part = parts.pop()
        if form == "json":
            body = json.dumps(_encodable(part)) + "}"
        else:
            body = escaped(part).replace("\n", f"\n{prefix}    ")
        data = f"{prefix}{head}{body}\n".encode()
        if len(data) <= limit_bytes or len(part) < 2:
            yield data
        elif (end := part.find("\n", len(part) // 2, -1)) > 0:
            parts += [part[end + 1 :], part[:end]]
        else:
            parts += [part[len(part) // 2 :], part[: len(part) // 2]]


def _head(record: LogEntry, level: str, fields: Fields, form: LogFormat) -> str:
    letter, moment = level[0].upper(), time.gmtime(record.created_s)
    if form == "ISO8601":
        stamp = time.strftime(f"%Y-%m-%dT%H:%M:%SZ {letter}", moment)
    else:
        stamp = time.strftime(f"{letter}%m%d %H:%M:%S.{_microseconds(record):06}", moment)
    pairs = "".join(f" {key}={_field_text(value)}" for key, value in fields.items())
    return f"{stamp} {record.pid} {_field_text(_clipped(record.process))}{pairs}] "


def _json_head(record: LogEntry, level: str, fields: Fields) -> str:
    moment = time.gmtime(record.created_s)
    stamp = time.strftime(f"%Y-%m-%dT%H:%M:%S.{_microseconds(record):06}Z", moment)
    head = {"time": stamp, "level": level, "pid": record.pid, "process": _clipped(record.process)}
    return json.dumps({**head, **fields}, separators=(",", ":"))[:-1] + ',"message":'


def _microseconds(record: LogEntry) -> int:
    return int(record.created_s % 1 * 1e6)


def _field_text(value: str | float | list[str]) -> str:
    """A field's value in the text format. It has no `]`, since that marks the end of the fields."""
    if isinstance(value, list):
        return ",".join(map(_field_text, value))
    if isinstance(value, str) and not _BARE.fullmatch(value):
        return json.dumps(value).replace("]", r"\u005d")
    return str(value)


def _bounded(value: str | float | list[str]) -> str | float | list[str]:
    if not isinstance(value, list):
        return _clipped(value) if isinstance(value, str) else value
    items: list[str] = []
    size_bytes = 0
    for item in map(_clipped, value):
        size_bytes += len(_field_text(item)) + 3
        if size_bytes > _MAX_LIST_BYTES:
            return [*items, "..."]
        items.append(item)
    return items


def _clipped(text: str) -> str:
    kept = _encodable(text[:MAX_FIELD_BYTES])
    whole = len(text) <= MAX_FIELD_BYTES
    while len(_field_text(kept)) > MAX_FIELD_BYTES:
        kept, whole = kept[: len(kept) * 3 // 4], False
    return kept if whole else f"{kept}..."


def _shortened(message: str) -> str:
    """Cut the middle out of a long message. The end is kept, as a traceback has its cause last."""
    if (excess := len(message) - MAX_MESSAGE_CHARACTERS) <= 0:
        return message
    half = MAX_MESSAGE_CHARACTERS // 2
    return f"{message[:half]} [{excess} characters left out] {message[-half:]}"


def escaped(text: str) -> str:
    """`text` with every control character escaped, except tabs and line ends."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
