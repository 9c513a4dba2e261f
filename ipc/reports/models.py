"""What the scheduler reports about its models."""

from enum import IntEnum, StrEnum
from typing import Final

from msgspec import Struct, field

from shoal.ipc.reports import histograms


class FailureCause(StrEnum):
    """Why a request failed, as Triton's metrics name it."""

    REJECTED = "REJECTED"
    CANCELED = "CANCELED"
    BACKEND = "BACKEND"
    OTHER = "OTHER"


class Refusal(StrEnum):
    """Why a request was turned away. To Triton's metrics, each is `FailureCause.REJECTED`."""

    QUEUE_FULL = "queue_full"
    QUEUE_TIMEOUT = "queue_timeout"
    DEADLINE = "deadline"
    PRIORITY = "priority"  # One of a higher priority took its place.
    ORDERING = "ordering"  # Too many responses wait for an earlier one.
    MEMORY = "memory"
    STEP = "step"  # One of the ensemble's steps was refused.
    UNAVAILABLE = "unavailable"
    CONNECTIONS = "connections"
    UPLOADS = "uploads"
    LOADING = "loading"  # No version of the model serves yet.


_WITHOUT_A_MODEL: Final = (Refusal.CONNECTIONS, Refusal.UPLOADS, Refusal.LOADING)
SERVER_REFUSALS: Final = (*_WITHOUT_A_MODEL, Refusal.UNAVAILABLE)
MODEL_REFUSALS: Final = tuple(one for one in Refusal if one not in _WITHOUT_A_MODEL)


class SummaryKind(IntEnum):
    REQUEST = 0
    QUEUE = 1
    INPUT = 2
    INFER = 3
    OUTPUT = 4
    CACHE_HIT = 5
    CACHE_MISS = 6


class Latencies(Struct, array_like=True):
    """What `--metrics-config` can add. The lists of a part that is off are empty."""

    bounds_ms: tuple[float, ...] = ()  # Of the histogram of times to the first response.
    counts: list[int] = []
    first_response_ns: int = 0
    # For each `SummaryKind`, a histogram of this window of time, and one of the last.
    present: list[list[int]] = []
    previous: list[list[int]] = []
    window: int = 0
    cached: bool = False  # Whether the model uses the response cache.


class ComputeTimes(Struct):
    count: int = 0
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0


class InstanceCounts(Struct, array_like=True):
    """What the instances of one name have done, across their workers and across reloads."""

    restarts: int = 0
    batches: int = 0
    rows: int = 0
    ended_cpu_ns: int = 0  # Of the workers that have exited.


class Statistics(Struct):
    """The counters of one model version. They last until it is unloaded."""

    model: str
    version: int
    rows: int = 0  # Of the requests that succeeded.
    request_ns: int = 0
    queue_ns: int = 0
    successes: ComputeTimes = field(default_factory=ComputeTimes)
    failures: dict[FailureCause, int] = field(
        default_factory=lambda: dict.fromkeys(FailureCause, 0)
    )
    failure_ns: int = 0
    batches: dict[int, ComputeTimes] = {}  # By the number of rows.
    pending: int = 0
    last_request_ns: int = 0  # On the monotonic clock.
    cache_hits: int = 0  # These succeeded too, but are not among `successes`.
    cache_hit_ns: int = 0
    cache_misses: int = 0
    cache_miss_ns: int = 0
    # Along the padded axis, over all rows: what requests brought, and what was added to it.
    given_positions: int = 0
    padding_positions: int = 0
    kept_apart: int = 0  # Each time that only its shape kept a request out of a batch.
    # Histograms of the requests that succeeded: see `shoal.ipc.reports.histograms`.
    request_times: list[int] = field(default_factory=histograms.empty)
    queue_times: list[int] = field(default_factory=histograms.empty)  # Without cache hits.
    instance_counts: dict[str, InstanceCounts] = {}  # By the instance's name.
    refusals: dict[Refusal, int] = {}
    load_ns: int = 0
    latencies: Latencies | None = None
    unpinned_failures: int = 0  # In the model, of requests that named no version.

    def count_refusal(self, refusal: Refusal) -> None:
        self.failures[FailureCause.REJECTED] += 1
        self.refusals[refusal] = self.refusals.get(refusal, 0) + 1

    @property
    def restarts(self) -> int:
        return sum(tally.restarts for tally in self.instance_counts.values())

    @property
    def succeeded(self) -> int:
        return self.successes.count + self.cache_hits

    @property
    def executions(self) -> int:
        return sum(times.count for times in self.batches.values())


class InstanceState(StrEnum):
    LOADING = "loading"
    IDLE = "idle"
    BUSY = "busy"
    STOPPING = "stopping"
    # These three have no worker.
    WAITING = "waiting"  # For its turn to load, or for a short back-off to end.
    BENCHED = "benched"  # Its workers keep failing.
    QUARANTINED = "quarantined"  # Its device is.


class InstanceReport(Struct, array_like=True):
    """During a reload two may have one name, and they then share their counts."""

    model: str
    version: int
    name: str
    state: InstanceState
    devices: tuple[str, ...] = ()  # UUIDs. With none, it runs on the CPU.
    restarts: int = 0
    batches: int = 0
    rows: int = 0
    retiring: bool = False  # Whether it will take no more work.
    reason: str = ""  # Why its device is barred, or else why it last lost a worker.
    worker: int = 0  # The scheduler's number for its worker, if it has one.
    pid: int = 0  # Likewise.


class CacheUsage(Struct):
    """The response cache as a whole, since the scheduler started."""

    budget_bytes: int
    used_bytes: int = 0
    entries: int = 0
    hits: int = 0
    misses: int = 0
    evictions: int = 0  # To make room, and not because they were out of date.


class ModelState(StrEnum):
    READY = "READY"
    LOADING = "LOADING"
    UNLOADING = "UNLOADING"
    UNAVAILABLE = "UNAVAILABLE"


class IndexEntry(Struct, frozen=True):
    name: str
    version: int | None = None
    state: ModelState | None = None  # None for a model that nobody has tried to load.
    reason: str = ""


class Change(StrEnum):
    LOADED = "loaded"
    UPDATED = "updated"
    UNCHANGED = "unchanged"
    UNLOADED = "unloaded"
    FAILED = "failed"


class Outcome(Struct, frozen=True):
    """What came of loading, reloading or unloading one model."""

    model: str
    change: Change
    versions: tuple[int, ...] = ()  # Those that serve now.
    backend: str = ""
    instances: int = 0  # For each version.
    reason: str = ""  # Why it failed, or why it is not what the repository holds.
    release: str = ""  # The one that serves now.
