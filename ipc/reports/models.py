"""What the scheduler reports about its models: counters, instances, and the results of loads."""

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
    """Why a request was refused with 503. The values are the `cause` labels of the metrics.

    Triton's metrics count every one of them as `FailureCause.REJECTED`.
    """

    QUEUE_FULL = "queue_full"
    QUEUE_TIMEOUT = "queue_timeout"
    DEADLINE = "deadline"  # It could not have finished by its timeout or the latency target.
    PRIORITY = "priority"  # A request of higher priority took its place in a full queue.
    ORDERING = "ordering"  # Too many responses were waiting for an earlier one.
    MEMORY = "memory"  # Shared memory had no room for it.
    STEP = "step"  # One of the ensemble's steps was refused.
    UNAVAILABLE = "unavailable"  # The model could not serve, or had just been unloaded.
    CONNECTIONS = "connections"  # A frontend had reached its limit on connections.
    UPLOADS = "uploads"  # A frontend had reached --max-buffered-bytes.
    LOADING = "loading"  # No version of the model had loaded yet.


# Which causes are counted for the whole server, and which for each model version.
_WITHOUT_A_MODEL: Final = (Refusal.CONNECTIONS, Refusal.UPLOADS, Refusal.LOADING)
SERVER_REFUSALS: Final = (*_WITHOUT_A_MODEL, Refusal.UNAVAILABLE)
MODEL_REFUSALS: Final = tuple(one for one in Refusal if one not in _WITHOUT_A_MODEL)


class SummaryKind(IntEnum):
    """The durations that Triton's summaries cover. Each is an index into `Latencies.present`."""

    REQUEST = 0
    QUEUE = 1
    INPUT = 2
    INFER = 3
    OUTPUT = 4
    CACHE_HIT = 5
    CACHE_MISS = 6


class Latencies(Struct, array_like=True):
    """The counts behind the histogram and the summaries that `--metrics-config` can turn on."""

    # The histogram of times to the first response. `counts` is empty if it is off.
    bounds_ms: tuple[float, ...] = ()
    counts: list[int] = []
    first_response_ns: int = 0  # The sum of those times.
    # The summaries' quantiles cover two windows of time. Each window has a histogram for every
    # `SummaryKind`. Both lists are empty if summaries are off.
    present: list[list[int]] = []
    previous: list[list[int]] = []
    window: int = 0  # The number of the present window.
    cached: bool = False  # Whether the model uses the response cache.


class ComputeTimes(Struct):
    """A number of requests or batches, and their total time in each phase of running."""

    count: int = 0
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0


class InstanceCounts(Struct, array_like=True):
    """An instance's counters. They go by its name, so they outlast restarts and reloads."""

    restarts: int = 0
    batches: int = 0
    rows: int = 0
    ended_cpu_ns: int = 0  # The CPU time of its workers that have exited.


class Statistics(Struct):
    """The counters of one model version, which last until the version is unloaded.

    The scheduler updates this very struct as requests end, and sends it when it is asked.
    """

    model: str
    version: int
    # Totals over the requests that succeeded. Only `request_ns` includes cache hits.
    rows: int = 0
    request_ns: int = 0  # From arrival in the scheduler to the last reply.
    queue_ns: int = 0
    successes: ComputeTimes = field(default_factory=ComputeTimes)
    failures: dict[FailureCause, int] = field(
        default_factory=lambda: dict.fromkeys(FailureCause, 0)
    )
    failure_ns: int = 0  # The total time of the requests that failed.
    batches: dict[int, ComputeTimes] = {}  # The batches that ran, by their number of rows.
    pending: int = 0  # The requests that are waiting now.
    last_request_ns: int = 0  # When the latest request arrived, on the monotonic clock.
    cache_hits: int = 0  # These requests succeeded too, but are not among `successes`.
    cache_hit_ns: int = 0  # This and `cache_miss_ns` are the time spent hashing inputs.
    cache_misses: int = 0
    cache_miss_ns: int = 0
    # With length buckets: the total length of all rows as they came, and what padding added.
    given_positions: int = 0
    padding_positions: int = 0
    kept_apart: int = 0  # How often a request was left out of a batch only because of its shape.
    # Histograms of the requests that succeeded: see `shoal.ipc.reports.histograms`.
    request_times: list[int] = field(default_factory=histograms.empty)
    queue_times: list[int] = field(default_factory=histograms.empty)  # Without cache hits.
    instance_counts: dict[str, InstanceCounts] = {}  # By the instance's name.
    refusals: dict[Refusal, int] = {}
    load_ns: int = 0  # How long the version's last load took.
    latencies: Latencies | None = None  # None unless `--metrics-config` asks for some.
    # Failures in the model itself, of requests that named no version. A canary is judged by these.
    unversioned_failures: int = 0

    def count_refusal(self, refusal: Refusal) -> None:
        self.failures[FailureCause.REJECTED] += 1
        self.refusals[refusal] = self.refusals.get(refusal, 0) + 1

    @property
    def restarts(self) -> int:
        return sum(counts.restarts for counts in self.instance_counts.values())

    @property
    def succeeded(self) -> int:
        return self.successes.count + self.cache_hits

    @property
    def executions(self) -> int:
        return sum(times.count for times in self.batches.values())


class InstanceState(StrEnum):
    """What an instance is doing, as `shoal status` shows it."""

    LOADING = "loading"
    IDLE = "idle"
    BUSY = "busy"
    STOPPING = "stopping"
    # In these three states the instance has no worker.
    WAITING = "waiting"  # It waits for its turn to load, or for a short back-off to end.
    BENCHED = "benched"  # Its workers keep failing, so it waits for a long back-off to end.
    QUARANTINED = "quarantined"  # Its device is quarantined.


class InstanceReport(Struct, array_like=True):
    """One instance. During a reload, an old and a new one may share a name and its counters."""

    model: str
    version: int
    name: str
    state: InstanceState
    devices: tuple[str, ...] = ()  # The UUIDs of its devices. Empty if it runs on the CPU.
    restarts: int = 0
    batches: int = 0
    rows: int = 0
    retiring: bool = False  # Whether it is only finishing its work before it stops.
    reason: str = ""  # Why its device cannot be used, or else why it last lost a worker.
    worker: int = 0  # The scheduler's number for its worker. 0 if it has no worker.
    pid: int = 0  # The worker's process id. 0 if it has no worker, or that has just exited.


class CacheUsage(Struct):
    """The response cache as a whole, since the scheduler started."""

    budget_bytes: int
    used_bytes: int = 0
    entries: int = 0
    hits: int = 0
    misses: int = 0
    evictions: int = 0  # Entries dropped to make room, and not for being out of date.


class ModelState(StrEnum):
    """A version's state in Triton's repository index."""

    READY = "READY"
    LOADING = "LOADING"
    UNLOADING = "UNLOADING"
    UNAVAILABLE = "UNAVAILABLE"


class IndexEntry(Struct, frozen=True):
    """One line of the repository index: a version, or a model that has none loaded."""

    name: str
    version: int | None = None
    state: ModelState | None = None  # None for a model that nobody has tried to load.
    reason: str = ""


class Change(StrEnum):
    """What a load, reload or unload did to a model."""

    LOADED = "loaded"
    UPDATED = "updated"
    UNCHANGED = "unchanged"
    UNLOADED = "unloaded"
    FAILED = "failed"


class Outcome(Struct, frozen=True):
    """The result of loading, reloading or unloading one model."""

    model: str
    change: Change
    versions: tuple[int, ...] = ()  # The versions that serve now.
    backend: str = ""
    instances: int = 0  # How many each version has.
    reason: str = ""  # Why the change failed, or why the model differs from the repository.
    release: str = ""  # The release that serves now.
