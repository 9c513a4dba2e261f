"""What a scrape asks of the scheduler. It comes in pages, so that none holds up either loop."""

from enum import IntEnum

from msgspec import Struct

from shoal.ipc.reports.devices import GpuReport
from shoal.ipc.reports.metrics import Family, Labels
from shoal.ipc.reports.models import CacheUsage, InstanceReport, Refusal, Statistics


class PageSection(IntEnum):
    """In the order that they come."""

    MODELS = 0
    SERVER = 1
    CUSTOM = 2


class PageCursor(Struct, array_like=True, frozen=True):
    """Where a page begins."""

    part: PageSection = PageSection.MODELS
    name: str = ""  # Of a model, or of a family of custom metrics.
    position: int = 0  # The model's version, or how many of the family's series to pass over.


class VersionMetrics(Struct, array_like=True):
    statistics: Statistics
    tags: Labels = ()
    ready: bool = True
    queue_limit: int = 0
    working_instances: int = 0
    wanted_instances: int = 0
    instances: list[InstanceReport] = []
    release: str = ""
    share: float = 0
    demoted: bool = False


class ReloadCounts(Struct, array_like=True):
    succeeded: int = 0
    failed: int = 0


class ServerMetrics(Struct, array_like=True):
    uptime_ns: int
    frontends: int
    frontend_exits: int
    reloads: ReloadCounts
    refusals: dict[Refusal, int]  # Those that no model version was charged with.
    shared_bytes: int
    shared_budget_bytes: int
    cache: CacheUsage | None
    gpus: GpuReport


class MetricsPage(Struct, array_like=True):
    following: PageCursor | None
    versions: list[VersionMetrics] = []
    reloads: dict[str, ReloadCounts] = {}  # By model. Each comes with its first version.
    server: ServerMetrics | None = None
    families: list[Family] = []
