"""Calls a handler just before Python code opens or changes a file, or runs native code.

CPython raises an *audit event* (PEP 578) from inside each such operation, before the system call.
Unlike a wrapper around `open`, a hook on these events also sees `io.FileIO`, SQLite, and functions
that were imported before it was installed. A hook cannot change the operation's arguments, so a
handler prepares the file system for the operation instead. An exception from a handler aborts the
operation. What native code and child processes do to files raises no events.
"""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Final
from urllib.parse import unquote, urlsplit

# Takes an event's name and arguments. For `open`, those are the path, the mode and the flags.
AuditHandler = Callable[[str, tuple[Any, ...]], None]

# These events change the file that their first argument names, without opening it.
CHANGE_EVENTS: Final = frozenset(
    ("os.chmod", "os.chown", "os.removexattr", "os.setxattr", "os.truncate", "os.utime")
)

_handlers: Final[dict[str, list[AuditHandler]]] = {}


def on_audit_events(events: Iterable[str], handler: AuditHandler) -> None:
    """Call `handler` before each of these events, for the rest of the process's life.

    The handlers of one event run in the order in which they were added.
    """
    if not _handlers:
        sys.addaudithook(_dispatch)
    for event in events:
        _handlers.setdefault(event, []).append(handler)


def as_path(argument: object) -> str | None:
    """Return a file operation's argument as text, or None if it is a descriptor or no path."""
    return os.fsdecode(argument) if isinstance(argument, str | bytes | os.PathLike) else None


def parse_sqlite_database(database: str) -> tuple[str, bool]:
    """Return the path that `sqlite3.connect` would open, and whether it would only read it."""
    if not database.startswith("file:"):
        return database, False
    uri = urlsplit(database)
    return unquote(uri.path), not {"mode=ro", "immutable=1"}.isdisjoint(uri.query.split("&"))


def _dispatch(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _handlers:  # This runs for every event in the process, even a call of `id()`.
        for handler in _handlers[event]:
            handler(event, arguments)
