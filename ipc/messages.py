"""Everything that Shoal's processes say to each other.

Messages are encoded as arrays, and those on the request path are not tracked by the garbage
collector: they hold no cycles, and there are several for each request.
"""

from itertools import count
from typing import Final

from msgspec import Struct

from shoal.config.devices import Device
from shoal.config.errors import Code, ShoalError
from shoal.config.log_settings import LogChange, LogSettings
from shoal.config.model import InstanceSpec, ModelSource, ModelSpec, Shape
from shoal.config.tracing import Tracing
from shoal.ipc.devices import GpuReport, Reading
from shoal.ipc.history import HistoryReport
from shoal.ipc.metrics import Family, Update
from shoal.ipc.overview import Overview
from shoal.ipc.regions import Region
from shoal.ipc.reports import CacheUsage, IndexEntry, InstanceReport, Outcome, Refusal, Statistics
from shoal.ipc.rollouts import OutputDifference, RolloutPlan, RolloutReport
from shoal.ipc.scrapes import Bookmark, Page
from shoal.ipc.traces import Timing, TraceContext, TraceRules

PROTOCOL: Final = 13  # Raise it with any change to this module or to a struct that it carries.
MAX_DETAILS_BYTES: Final = 1 << 20  # For the id and the parameters of a request or a response.
# A frontend sends a larger request at once under any load, so its coming alone says nothing.
SMALL_BYTES: Final = 64 << 10
SEQUENCE_START: Final = 1  # The bits of `Details.flags`.
SEQUENCE_END: Final = 2
MAX_SEQUENCE_ID_CHARACTERS: Final = 1024

Parameter = bool | int | float | str


_tags: Final = count()  # In order of definition. Integers are quicker to decode than names.


class _Message(Struct, array_like=True, tag=lambda name: next(_tags), gc=False):
    pass


class Piece(Struct, array_like=True, gc=False):
    """Consecutive elements of a tensor that was split or rejoined: see `shoal.ipc.pieces`."""

    block: int
    offset: int
    size_bytes: int
    block_bytes: int
    elements: int
    # Only a reader can find an element of BYTES. It passes over this many, and takes `elements`.
    skipped: int = 0
    cut: int = 0  # If so, the number of the split, by which a reader remembers where it got to.


class Tensor(Struct, array_like=True, gc=False):
    """A reference to a tensor in shared memory. Several may lie in one block."""

    name: str
    datatype: str
    shape: Shape
    block: int
    offset: int  # From the start of the block.
    size_bytes: int
    block_bytes: int = 0  # The size of the whole block, which is what a hold on it keeps.
    digest: bytes = b""  # Of its bytes, if the response cache may need it.
    pieces: list[Piece] | None = None  # If set, it lies in these, and `block` is 0, which is none.


class Failure(Struct, array_like=True, gc=False):
    message: str
    code: Code = Code.INTERNAL

    def as_error(self) -> ShoalError:
        return ShoalError(self.message, self.code)


# Inference: frontend → scheduler → worker, and back.


class Details(Struct, array_like=True, gc=False):
    """What a client may say about a request besides its tensors. Most say nothing."""

    id: str = ""
    parameters: dict[str, Parameter] | None = None
    correlation_id: int | str = 0
    flags: int = 0
    priority: int = 0
    timeout_us: int = 0
    trace: TraceContext | None = None  # Not the client's: the scheduler's, or a calling model's.


class Infer(_Message):
    id: int  # Chosen by the frontend.
    generation: int  # The one whose spec the request was checked against.
    rows: int
    size_bytes: int  # What the request counts for in a queue.
    inputs: list[Tensor]
    outputs: list[str] | None = None  # None asks for all.
    details: Details | None = None
    pinned: bool = False  # Whether the client named the version.
    ticket: int = 0  # The scheduler's name for it, by which it is known to the worker.
    hashes_outputs: bool = False  # Whether its outputs need digests.
    hashing_ns: int = 0  # What its inputs' digests took.
    slot: int = -1  # Its place in the batch, under the direct strategy for sequences.
    state: list[Tensor] | None = None  # Its sequence's, by input name. Any other is as at first.


class Call(_Message):
    """A request from one model to another. The scheduler checks it, and answers with `Reply`."""

    id: int
    model: str
    version: int | None
    inputs: list[Tensor]
    outputs: list[str]
    details: Details
    streaming: bool  # Whether the caller can take more than one response.
    blocking: bool  # Whether the caller's batch certainly cannot end without it.
    origin: int = 0  # The first ticket of the batch that started the calling thread, if known.


class Traced(_Message):
    """In place of `Infer`, for a request that the frontend has sampled."""

    infer: Infer
    context: TraceContext
    counted_for: str | None = None  # The model, if it is under a `count`. `Counted` then answers.


class Counted(_Message):
    id: int
    granted: bool  # If not, the count is used up, and the request runs without a trace.


class Timed(_Message):
    """To the frontend that sampled a request, as each of its jobs ends."""

    timing: Timing


class Cancel(_Message):
    id: int  # To a worker, the ticket.


class Credit(_Message):
    """The reader has taken this much of a stream: see `shoal.ipc.credit`."""

    id: int  # To a worker, the ticket.
    size_bytes: int


class Refused(_Message):
    """For the statistics: the frontend refused a request, and never sent it."""

    generation: int  # 0 if it did not get as far as choosing one.
    refusal: Refusal = Refusal.MEMORY


class StepLost(_Message):
    """The frontend refused a request of a sequence, so no later one may run on its state."""

    model: str
    version: int | None  # If the client named one.
    sequence_id: int | str
    reason: str


class Reply(_Message):
    """One of a request's responses. Whoever receives it must release its outputs' blocks."""

    id: int
    outputs: list[Tensor]
    version: int = 0
    failure: Failure | None = None
    parameters: dict[str, Parameter] | None = None
    final: bool = True


class Compare(_Message):
    """To a frontend: two releases' outputs for one request. It must release both."""

    id: int
    old: list[Tensor]
    new: list[Tensor]


class Compared(_Message):
    id: int
    differences: list[OutputDifference]  # One for each output that is not the same.


class Run(_Message):
    requests: list[Infer]


class Ahead(_Message):
    """A batch to start as soon as the running one has ended, unless it is recalled by then."""

    after: int  # The number of the running one. A worker's first batch is 1.
    requests: list[Infer]


class Recall(_Message):
    pass


class Respond(_Message):
    """A response that is sent by itself, during its request's batch or after."""

    ticket: int
    reply: Reply


class Carry(_Message):
    """The new state of a request's sequence, by input name. It comes ahead of the response."""

    ticket: int
    state: list[Tensor]


class Done(_Message):
    """Ends a batch, and acknowledges that the worker no longer reads its inputs."""

    replies: list[Reply | None]  # In the order of the requests. None is left to `Respond`.
    raised: bool = False  # Whether the batch failed as a whole.
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0
    rescheduled: tuple[int, ...] = ()  # The tickets of those that are to be run again.
    continues: bool = False  # Whether the worker has gone on to the batch that was sent ahead.


class FailedLate(_Message):
    """A batch that went on after its `Done` has raised. Its requests' failures follow."""

    requests: int


class Poisoned(_Message):
    """In place of `Done`, or at any time: the worker's CUDA context is lost, and it must go."""

    reason: str


# A worker's life.


class Resigned(_Message):
    """At any time: the worker can do no more, through no fault of its batch, and must go."""

    reason: str


class Load(_Message):
    source: ModelSource
    version: int
    instance: InstanceSpec


class Hashing(_Message):
    """To a worker: the key for digests, and the models whose inputs need them."""

    secret: bytes
    models: frozenset[str]


class Loaded(_Message):
    spec: ModelSpec


class LoadFailed(_Message):
    reason: str


class Warn(_Message):
    """For the log, once for each topic however many of a generation's workers send it."""

    topic: str
    text: str


class LoggingChanged(_Message):
    """To a worker or the GPU monitor. Frontends find it in the catalog."""

    change: LogChange  # All that differs from the flags.


class Stop(_Message):
    pass


class Probe(_Message):
    """Ask the model's own `is_ready`."""


class Probed(_Message):
    objection: str  # Empty if it is ready.


# The GPU monitor.


class Survey(_Message):
    """Look at the devices now. A monitor begins when it gets its first."""

    ticket: int
    known: list[Device] = []  # In the first: what earlier monitors saw. NVML names no lost GPU.


class Surveyed(_Message):
    """Sent unasked too, with ticket 0, often enough to serve as a heartbeat."""

    ticket: int
    devices: list[Device]  # Each GPU and then its slices. A lost one stays, as it was last seen.
    readings: dict[str, Reading]  # By UUID.
    problem: str = ""  # Why NVML cannot say. The rest then means nothing.


class Fault(_Message):
    """One event, or the beginning of a lasting condition."""

    uuid: str
    kind: str  # Such as "xid79", "ecc" or "lost": see `shoal.config.health`.
    text: str


class ProbeDevice(_Message):
    uuid: str


class DeviceProbed(_Message):
    uuid: str
    objection: str  # Empty if NVML finds nothing wrong, and a fresh process can compute on it.
    conclusive: bool = True  # Not if the device was merely full, or busy.


# Custom metrics, from a worker.


class Declare(_Message):
    """Make a family and its series if they are new. `Answer` has them as they stand."""

    id: int
    family: Family


class Measure(_Message):
    updates: list[Update]


# The catalog: what frontends know about the models.


class VersionEntry(Struct, frozen=True):
    version: int
    generation: int
    spec: ModelSpec
    trouble: str = ""  # Why it cannot serve at present.
    hashed: bool = False  # Whether its inputs need digests.


class ModelEntry(Struct, frozen=True):
    versions: tuple[VersionEntry, ...] = ()  # Ascending.
    traffic: tuple[tuple[int, int], ...] = ()
    loading: bool = False
    lingering: tuple[VersionEntry, ...] = ()  # Replaced, but still serving their live sequences.


class CatalogUpdate(_Message):
    epoch: int
    ready: bool
    accepting: bool
    models: dict[str, ModelEntry]  # Only those that changed.
    secret: bytes = b""  # The key for digests, in the first that a frontend gets.
    logging: LogChange = LogChange()  # All that differs from the flags.
    tracing: TraceRules = {}
    starting: bool = False  # A model that is missing may only not have been found yet.
    regions: dict[str, Region | None] = {}  # Only those that changed. None is unregistered.


class CatalogSeen(_Message):
    """No later request from this frontend is checked against an earlier catalog."""

    epoch: int


class Heartbeat(_Message):
    """The scheduler sends one to each frontend every second, and a worker may send it one.

    Whoever is asked answers with one of its own.
    """

    allocation_error: str | None = None  # In a frontend's: why it can make no segment.


# Commands, from a frontend, a model or the command line.


class GetStatistics(_Message):
    custom_metrics: bool = False  # With these come the GPUs.
    instances: bool = False
    overview: bool = False


class GetMetrics(_Message):
    start: Bookmark = Bookmark()


class GetIndex(_Message):
    pass


class LoadModel(_Message):
    name: str
    config_json: str = ""
    files: dict[str, bytes] = {}  # By path inside the model's folder.


class LoadModels(_Message):
    """From the repository, as one change: those that are tied switch together."""

    names: tuple[str, ...]


class UnloadModel(_Message):
    name: str
    dependents: bool = False  # Whether the steps that only this ensemble needs go too.
    by_operator: bool = False  # Whether it came from the command, and not over the network.


class CheckReady(_Message):
    """Answered by a failure that says why not, or by none."""

    name: str
    version: int | None


class GetRollout(_Message):
    """The model's latest, running or ended."""

    name: str


class Reload(_Message):
    names: tuple[str, ...] = ()  # With none, all.


class Rollback(_Message):
    """Also ends the model's rollout, if it has one."""

    name: str
    release: str = ""  # The start of one in its history. By default, the previous one.


class GetHistory(_Message):
    name: str


class StartRollout(_Message):
    """Answered once the rollout has begun to load its releases."""

    name: str
    plan: RolloutPlan


class ChangeLogging(_Message):
    change: LogChange  # An empty one only asks.


class SetTracing(_Message):
    model: str  # Empty for the server.
    changes: dict[str, int | None] = {}  # By field of `TraceRule`. Without any, it only asks.


class SetDraining(_Message):
    draining: bool


class GetGpus(_Message):
    restore: str = ""  # First end this device's quarantine: a UUID, a number, or "all".


class RegisterRegion(_Message):
    region: Region


class UnregisterRegion(_Message):
    name: str  # Empty for all.


Command = (
    GetGpus
    | GetStatistics
    | GetMetrics
    | GetIndex
    | LoadModel
    | LoadModels
    | UnloadModel
    | CheckReady
    | Reload
    | Rollback
    | GetHistory
    | StartRollout
    | GetRollout
    | SetDraining
    | SetTracing
    | ChangeLogging
    | RegisterRegion
    | UnregisterRegion
)


class Ask(_Message):
    id: int
    command: Command


class Answer(_Message):
    id: int
    failure: Failure | None = None
    statistics: list[Statistics] = []
    index: list[IndexEntry] = []
    outcomes: list[Outcome] = []
    metrics: list[Family] = []
    gpus: GpuReport = GpuReport()
    cache: CacheUsage | None = None
    logging: LogSettings | None = None
    tracing: Tracing | None = None
    instances: list[InstanceReport] = []
    page: Page | None = None
    overview: Overview | None = None
    history: HistoryReport | None = None
    rollout: RolloutReport | None = None


# Segments. `Reserve` and `Open` are calls on the memory socket, each answered by one `Grant`.


class Reserve(_Message):
    """Ask for room in the budget, with a read-only descriptor of the still empty segment."""

    size_bytes: int


class Open(_Message):
    segment: int


class Retire(_Message):
    """The owner has no block left in this segment, and has emptied it."""

    segment: int


class Grant(_Message):
    segment: int  # Comes with a descriptor if it answers `Open`.
    refusal: str = ""


class Trim(_Message):
    urgent: bool


class Forget(_Message):
    """No block of this segment will be named again: unmap it."""

    segment: int


MemoryCall = Reserve | Open | Retire

Message = (
    Infer
    | Call
    | Traced
    | Counted
    | Timed
    | Cancel
    | Credit
    | Refused
    | StepLost
    | Reply
    | Compare
    | Compared
    | Run
    | Ahead
    | Recall
    | Respond
    | Carry
    | Done
    | FailedLate
    | Poisoned
    | Resigned
    | Load
    | Hashing
    | Loaded
    | LoadFailed
    | Warn
    | LoggingChanged
    | Stop
    | Probe
    | Probed
    | Survey
    | Surveyed
    | Fault
    | ProbeDevice
    | DeviceProbed
    | Declare
    | Measure
    | CatalogUpdate
    | CatalogSeen
    | Heartbeat
    | Ask
    | Answer
    | Trim
    | Forget
)


class Frame(Struct, array_like=True, gc=False):
    """All that one process has to say to another in one turn of its loop."""

    messages: list[Message]
    # To the scheduler: blocks that the sender has finished reading, once for each tensor.
    # From the scheduler: blocks of the receiver's own that it may reuse.
    released: list[int]
