"""Which releases of each model have served. The release store keeps this between restarts.

These structs are stored as JSON, so a change to them is a change to the store's format.
"""

from enum import StrEnum
from typing import Final

from msgspec import Struct

# These two stand where the hash of a release would.
NO_RELEASE: Final = ""  # The model is unloaded, or is not in the repository.
UNREADABLE: Final = "unreadable"  # The repository has the model, but no release can be made of it.


class HistoryAction(StrEnum):
    """What caused an entry in a model's history."""

    LOAD = "load"
    UNLOAD = "unload"
    ROLLBACK = "rollback"
    ROLLOUT = "rollout"
    ABANDONED_ROLLOUT = "abandoned rollout"  # Its release never replaced the one that served.


class HistoryEntry(Struct, frozen=True):
    """One change to what a model serves."""

    switch: int  # Counts up across the server. Models that switched together have the same number.
    time_s: int  # Unix time.
    action: HistoryAction
    release: str
    versions: tuple[int, ...] = ()
    uses: tuple[str, ...] = ()  # If the model is an ensemble, the models that its steps name.
    undone: bool = False  # Whether a later rollback has undone this change.
    note: str = ""


class RollbackHold(Struct, frozen=True):
    """Keeps a rollback in force, so that the next reload does not bring the bad release back.

    The model serves `release` for as long as the repository holds one of the releases in
    `instead_of`.
    """

    release: str
    instead_of: tuple[str, ...]
    switch: int  # The holds of models that were rolled back together share this, and end together.
    # A newer release that would have ended the rollback, but failed to load. A restarted server
    # ignores it and serves `release`, since it would have nothing to fall back on.
    failed: str | None = None


class ModelHistory(Struct, frozen=True):
    """Everything that the store remembers about one model."""

    entries: tuple[HistoryEntry, ...] = ()  # Oldest first.
    hold: RollbackHold | None = None
    calls: tuple[str, ...] = ()  # The models that its code has been seen to call.


History = dict[str, ModelHistory]  # By the model's name.


class HistoryReport(Struct, frozen=True):
    """What `shoal history` shows about one model. Unlike the structs above, this is not stored."""

    history: ModelHistory
    serving: str  # The release that serves now, or `NO_RELEASE`.
    stored: tuple[str, ...]  # The releases that a rollback could return to.
