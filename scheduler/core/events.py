"""What the shell tells the core, and what the core has the shell do.

A *peer* is a process at the other end of a channel. The core numbers the workers that it starts
from 1 upwards; the shell numbers the peers that connect from -1 downwards.
"""

from msgspec import Struct

from shoal.config.model import BrokenModel, ModelSource, Override
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.memory import MemoryCall, SegmentGrant
from shoal.ipc.reports.history import History
from shoal.ipc.reports.models import InstanceReport, Outcome
from shoal.log.records import NO_SUBJECT, Subject
from shoal.log.settings import LogChange

Peer = int


class FrontendJoined(Struct):
    peer: Peer


class Received(Struct, gc=False):
    peer: Peer
    frame: Frame


class MemoryCalled(Struct):
    peer: Peer
    call: MemoryCall


class Exited(Struct):
    """The process is known to be gone, and all that it sent has been delivered."""

    peer: Peer
    how: str = ""  # Completes "the worker ...".
    cpu_ns: int = 0  # All that it used.


class Scanned(Struct):
    ticket: int
    listing: tuple[str, ...] = ()  # Every model in the repository.
    models: tuple[ModelSource | BrokenModel, ...] = ()
    upload_directory: str = ""
    error: str = ""
    roots: dict[str, int] = {}  # For each model of the listing, which repository has it.


class SnapshotProgress(Struct):
    """Sent about once a second while a snapshot takes long."""

    ticket: int
    done_bytes: int
    total_bytes: int


class SnapshotReady(Struct):
    """Answers `TakeSnapshot` or `OpenRelease`."""

    ticket: int
    model: ModelSource | BrokenModel


class HistorySaved(Struct):
    ticket: int  # Covers every earlier one too.
    error: str = ""


class StoreCollected(Struct):
    """Follows `Retain`: the releases that the store can still open, each as (model, release)."""

    releases: frozenset[tuple[str, str]]


class CheckedUp(Struct):
    """Comes once a second."""

    shared_memory_error: str | None = None  # Why no segment can be made.


class Resumed(Struct):
    """The scheduler has stood still, and the time that the core is given leaves this much out."""

    stalled_ns: int


class ReloadSignalled(Struct):
    pass


class StopSignalled(Struct):
    drain: bool = True  # Whether to serve on for `--drain-secs` first.


class FrontendsStopped(Struct):
    """Follows `StopFrontends`, once no frontend that the scheduler started is left."""


Event = (
    FrontendJoined
    | Received
    | MemoryCalled
    | Exited
    | Scanned
    | SnapshotProgress
    | SnapshotReady
    | HistorySaved
    | StoreCollected
    | CheckedUp
    | Resumed
    | ReloadSignalled
    | StopSignalled
    | FrontendsStopped
)


class Send(Struct, gc=False):
    peer: Peer
    frame: Frame


class Granted(Struct):
    """Answers the peer's `Reserve` or `Open`."""

    peer: Peer
    grant: SegmentGrant


class CloseSegment(Struct):
    segment: int


class Spawn(Struct):
    peer: Peer
    label: str
    environment: str = ""
    devices: tuple[str, ...] = ()  # The UUIDs that it is to see. With none, it sees the server's.
    cores: tuple[int, ...] = ()
    subject: Subject = NO_SUBJECT
    source: ModelSource | None = None  # Of the model that it is to load.


class SpawnMonitor(Struct):
    peer: Peer


class Kill(Struct):
    peer: Peer
    dump_stack: bool = False


class Audit(Struct):
    """A record that no log setting turns off."""

    action: str
    outcome: str
    fields: dict[str, str]
    peer: Peer | None  # An operator or a worker. None for a signal.


class LogStack(Struct):
    """Of a worker that goes on running."""

    peer: Peer


class Scan(Struct):
    ticket: int
    names: tuple[str, ...] = ()
    everything: bool = False  # Whether to read every model of the listing too.
    overrides: dict[str, Override] = {}
    files: dict[str, bytes] = {}  # Uploaded for the one model in `names`.


class TakeSnapshot(Struct):
    """Make a release of the files that a draft was read from."""

    ticket: int
    draft: ModelSource
    override: Override | None = None


class OpenRelease(Struct):
    """Make a stored release ready to run, whatever the repository holds now."""

    ticket: int
    model: str
    release: str


class Retain(Struct):
    """All that the store must keep. It follows every `Scanned` and `SnapshotReady`."""

    directories: frozenset[str]  # Of the sources that run, or may yet. Their releases stay too.
    held: frozenset[tuple[str, str]]  # The (model, release) of each rollback in force.
    # Earlier releases, to keep while there is room. The last is the first to go.
    history: tuple[tuple[str, str], ...]


class SaveHistory(Struct):
    ticket: int
    history: History


class RemoveUpload(Struct):
    directory: str


class WriteLog(Struct):
    level: int
    text: str
    subject: Subject = NO_SUBJECT


class ApplyLogging(Struct):
    """For the scheduler itself, and for whatever it starts from now on."""

    change: LogChange


class FillInPids(Struct):
    """Comes before the `Send` that carries these reports."""

    instances: list[InstanceReport]


class Started(Struct):
    outcomes: list[Outcome]
    error: str = ""


class Reloading(Struct):
    """A reload has begun or finished."""

    under_way: int


class StopFrontends(Struct):
    pass


class Exit(Struct):
    pass


Effect = (
    Send
    | Granted
    | CloseSegment
    | Spawn
    | SpawnMonitor
    | Kill
    | LogStack
    | Audit
    | Scan
    | TakeSnapshot
    | OpenRelease
    | Retain
    | SaveHistory
    | RemoveUpload
    | WriteLog
    | ApplyLogging
    | FillInPids
    | Started
    | Reloading
    | StopFrontends
    | Exit
)
