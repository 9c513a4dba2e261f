"""What `shoal status` needs besides the counters and the instances."""

from enum import StrEnum

from msgspec import Struct

from shoal.ipc.reports.rollouts import RolloutReport


class VersionState(StrEnum):
    READY = "ready"
    ASLEEP = "asleep"  # Ready too: its next request starts its workers.
    RELOADING = "reloading"  # Its old workers serve meanwhile, or else its requests wait.
    LOADING = "loading"
    CANDIDATE = "candidate"  # A rollout is trying it.
    UNLOADING = "unloading"
    UNAVAILABLE = "unavailable"
    QUARANTINED = "quarantined"  # Unavailable, because the devices of all its instances are.


class VersionStatus(Struct, frozen=True):
    model: str
    version: int
    state: VersionState
    backend: str
    reason: str = ""
    release: str = ""
    share: float = 0  # Of the model's requests that name no version, from 0 to 1.
    demotion: str = ""  # Why it gets none of them, though `shoal.traffic` gives it some.


class SnapshotReport(Struct, frozen=True):
    """A model whose files are being read into the release store."""

    model: str
    done_bytes: int
    total_bytes: int


class HoldReport(Struct, frozen=True):
    """A model that serves an earlier release than the repository's."""

    model: str
    release: str


class LoadFailure(Struct, frozen=True):
    model: str
    version: int | None  # None if the model could not even be read.
    reason: str


class Overview(Struct, frozen=True):
    now_ns: int
    unready_reasons: list[str]  # Why the server is not ready. With none, it is.
    frontends: int
    weight: int | None  # What the agent check reports, in per cent, if it is on.
    versions: list[VersionStatus]
    failures: list[LoadFailure]
    snapshots: list[SnapshotReport] = []
    holds: list[HoldReport] = []
    rollouts: list[RolloutReport] = []  # Those that are running.
