"""The catalog, which tells frontends what is being served, and the heartbeat."""

from msgspec import Struct, field

from shoal.config.model import ModelSpec
from shoal.ipc.messages.base import TaggedStruct
from shoal.ipc.reports.regions import Region
from shoal.ipc.reports.traces import TraceRules
from shoal.log.settings import LogChange


class VersionEntry(Struct, frozen=True):
    version: int
    generation: int
    spec: ModelSpec
    unavailable_reason: str = ""  # Why it cannot serve at present.
    hashed: bool = False  # Whether its inputs need digests.


class ModelEntry(Struct, frozen=True):
    versions: tuple[VersionEntry, ...] = ()  # Ascending.
    traffic: tuple[tuple[int, int], ...] = ()
    loading: bool = False
    lingering: tuple[VersionEntry, ...] = ()  # Replaced, but still serving their live sequences.


class CatalogUpdate(TaggedStruct):
    epoch: int
    ready: bool
    accepting: bool
    models: dict[str, ModelEntry]  # Only those that changed.
    secret: bytes = b""  # The key for digests, in the first that a frontend gets.
    logging: LogChange = LogChange()  # All that differs from the flags.
    tracing: TraceRules = field(default_factory=dict)
    starting: bool = False  # A model that is missing may only not have been found yet.
    regions: dict[str, Region | None] = field(
        default_factory=dict
    )  # Only those that changed. None is unregistered.


class CatalogSeen(TaggedStruct):
    """No later request from this frontend is checked against an earlier catalog."""

    epoch: int


class Heartbeat(TaggedStruct):
    """The scheduler sends one to each frontend every second, and a worker may send it one.

    Whoever is asked answers with one of its own.
    """

    allocation_error: str | None = None  # In a frontend's: why it can make no segment.
