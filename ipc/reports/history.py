"""Which releases of each model have served. The release store keeps this between restarts.

These structs are stored as JSON, so a change to them is a change to the store's format.
"""

from enum import StrEnum
from typing import Final

from msgspec import Struct

NO_RELEASE: Final = ""  # In place of a release: the model is unloaded, or not in the repository.
UNREADABLE: Final = "unreadable"  # Likewise: the repository has the model, with a fault.


class HistoryAction(StrEnum):
    LOAD = "load"
    UNLOAD = "unload"
    ROLLBACK = "rollback"
    ROLLOUT = "rollout"
    ABANDONED_ROLLOUT = "abandoned rollout"  # Its release never replaced the one that served.


class HistoryEntry(Struct, frozen=True):
    """One change to what a model serves."""

    switch: int  # Counts up across the server. Models that switched together have the same number.
    time_s: int  # Since 1970.
    action: HistoryAction
    release: str
    versions: tuple[int, ...] = ()
    uses: tuple[str, ...] = ()  # The models that its steps name, if it is an ensemble.
    undone: bool = False  # Whether a later rollback has left it behind.
    note: str = ""


class RollbackHold(Struct, frozen=True):
    """A rollback in force: serve `release` while the repository has one of `instead_of`."""

    release: str
    instead_of: tuple[str, ...]
    switch: int  # Holds with the same number end together.
    failed: str | None = None  # A later release that did not load, and that a restart leaves out.


class ModelHistory(Struct, frozen=True):
    entries: tuple[HistoryEntry, ...] = ()  # Oldest first.
    hold: RollbackHold | None = None
    calls: tuple[str, ...] = ()  # The models that its code has been seen to call.


History = dict[str, ModelHistory]


class HistoryReport(Struct, frozen=True):
    """For `shoal history`. It is not stored."""

    history: ModelHistory
    serving: str
    stored: tuple[str, ...]  # The releases that a rollback could return to.
