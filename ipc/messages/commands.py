"""Commands to the scheduler, from a frontend, a model or the command line, and their replies.

A command travels in an `Ask`. Exactly one `Answer` comes back, with the reply or a `Failure`.
"""

from typing import Generic, TypeVar, cast

from msgspec import field

from shoal.config.server.tracing import Tracing
from shoal.ipc.messages.base import Failure, TaggedStruct
from shoal.ipc.reports.devices import GpuReport
from shoal.ipc.reports.history import HistoryReport
from shoal.ipc.reports.metrics import Family
from shoal.ipc.reports.models import (
    IndexEntry,
    InstanceReport,
    Outcome,
    Statistics,
)
from shoal.ipc.reports.overview import Overview
from shoal.ipc.reports.regions import Region
from shoal.ipc.reports.rollouts import RolloutPlan, RolloutReport
from shoal.ipc.reports.scrapes import MetricsPage, PageCursor
from shoal.log.settings import LogChange, LogSettings


class EmptyReply(TaggedStruct):
    """The command succeeded, and has nothing more to report."""


class StatisticsReply(TaggedStruct):
    statistics: list[Statistics]


class StatusReply(TaggedStruct):
    statistics: list[Statistics]
    instances: list[InstanceReport]
    overview: Overview


class MetricsReply(TaggedStruct):
    page: MetricsPage


class IndexReply(TaggedStruct):
    index: list[IndexEntry]


class ChangeReply(TaggedStruct):
    """One outcome for each model. A model that failed to load is an outcome, not a `Failure`."""

    outcomes: list[Outcome]


class HistoryReply(TaggedStruct):
    history: HistoryReport


class RolloutReply(TaggedStruct):
    rollout: RolloutReport


class LoggingReply(TaggedStruct):
    logging: LogSettings


class TracingReply(TaggedStruct):
    tracing: Tracing


class GpusReply(TaggedStruct):
    gpus: GpuReport


class FamilyReply(TaggedStruct):
    """Answers a worker's `DeclareMetric`, with the family and its series as they now stand."""

    family: Family


CommandReply = (
    EmptyReply
    | StatisticsReply
    | StatusReply
    | MetricsReply
    | IndexReply
    | ChangeReply
    | HistoryReply
    | RolloutReply
    | LoggingReply
    | TracingReply
    | GpusReply
    | FamilyReply
)
ReplyT = TypeVar("ReplyT", bound=CommandReply)


class Command(TaggedStruct, Generic[ReplyT]):
    """The type parameter is the reply that the command gets if it succeeds."""

    def unwrap(self, result: CommandReply | Failure) -> ReplyT:
        """Return the scheduler's reply to this command, or raise its failure as a `ShoalError`."""
        if isinstance(result, Failure):
            raise result.as_error()
        return cast(ReplyT, result)


class GetStatistics(Command[StatisticsReply]):
    """The counters of each model version."""


class GetStatus(Command[StatusReply]):
    """Everything that `shoal status` shows."""


class GetMetrics(Command[MetricsReply]):
    start: PageCursor = PageCursor()


class GetIndex(Command[IndexReply]):
    pass


class LoadModel(Command[ChangeReply]):
    name: str
    config_json: str = ""
    files: dict[str, bytes] = field(default_factory=dict)  # By path inside the model's folder.


class LoadModels(Command[ChangeReply]):
    """From the repository, as one change: those that are tied switch together."""

    names: tuple[str, ...]


class UnloadModel(Command[ChangeReply]):
    name: str
    dependents: bool = False  # Whether the steps that only this ensemble needs go too.
    by_operator: bool = False  # Whether it came from the command, and not over the network.


class CheckReady(Command[EmptyReply]):
    """Answered by a failure that says why not, or by none."""

    name: str
    version: int | None


class Reload(Command[ChangeReply]):
    names: tuple[str, ...] = ()  # With none, all.


class Rollback(Command[ChangeReply]):
    """Also ends the model's rollout, if it has one."""

    name: str
    release: str = ""  # The start of one in its history. By default, the previous one.


class GetHistory(Command[HistoryReply]):
    name: str


class StartRollout(Command[RolloutReply]):
    """Answered once the rollout has begun to load its releases."""

    name: str
    plan: RolloutPlan


class GetRollout(Command[RolloutReply]):
    """The model's latest, running or ended."""

    name: str


class ChangeLogging(Command[LoggingReply]):
    change: LogChange  # An empty one only asks.


class SetTracing(Command[TracingReply]):
    model: str  # Empty for the server.
    changes: dict[str, int | None] = field(
        default_factory=dict
    )  # By field of `TraceRule`. Without any, it only asks.


class SetDraining(Command[EmptyReply]):
    draining: bool


class GetGpus(Command[GpusReply]):
    restore: str = ""  # First end this device's quarantine: a UUID, a number, or "all".


class RegisterRegion(Command[EmptyReply]):
    region: Region


class UnregisterRegion(Command[EmptyReply]):
    name: str  # Empty for all.


AnyCommand = (
    GetStatistics
    | GetStatus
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
    | ChangeLogging
    | SetTracing
    | SetDraining
    | GetGpus
    | RegisterRegion
    | UnregisterRegion
)


class Ask(TaggedStruct):
    id: int  # Chosen by the sender, and repeated in the `Answer`.
    command: AnyCommand

    @classmethod
    def of(cls, id: int, command: Command[ReplyT]) -> "Ask":
        return cls(id, cast(AnyCommand, command))


class Answer(TaggedStruct):
    id: int
    result: CommandReply | Failure
