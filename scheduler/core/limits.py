"""The server's settings, as the core needs them."""

from typing import Literal

from msgspec import Struct

from shoal.config.devices import GpuRules
from shoal.config.server.metrics import MetricsConfig
from shoal.config.server.tracing import Tracing
from shoal.scheduler.core.timers import SECOND_NS


class Limits(Struct, frozen=True, kw_only=True):
    shm_budget_bytes: int
    queue_requests: int  # For one model version, unless its config says otherwise.
    queue_bytes: int
    concurrent_loads: int = 4
    max_instances: int | None = None  # To start for one version. `shoal check --load` sets 1.
    drain_ns: int = 0
    exit_timeout_ns: int = 30 * SECOND_NS
    stall_ns: int = 60 * SECOND_NS  # How long a rescheduled request waits for its reader.
    cache_bytes: int = 0  # 0 is no cache.
    cache_secret: bytes = b""
    # What `--rate-limit-resource` states, by name and device. None if there is no rate limiter.
    resources: dict[tuple[str, int | None], int] | None = None
    gpus: GpuRules = GpuRules()
    metrics: MetricsConfig = MetricsConfig()
    tracing: Tracing = Tracing()
    epoch_ns: int = 0  # Added to the core's time, it gives the time since 1970.

    @property
    def input_budget_bytes(self) -> int:
        """Frontends get half, so that a backlog of inputs cannot leave no room for outputs."""
        return self.shm_budget_bytes // 2

    @property
    def state_budget_bytes(self) -> int:
        """With the inputs' half and the cache's quarter, that leaves an eighth for outputs."""
        return self.shm_budget_bytes // 8


class ControlPolicy(Struct, frozen=True, kw_only=True):
    mode: Literal["none", "poll", "explicit"] = "none"
    startup_models: tuple[str, ...] = ()  # In explicit mode; "*" is all.
    poll_interval_ns: int = 15 * SECOND_NS
    strict_readiness: bool = True
    allow_upload: bool = False
    agent: bool = False  # Whether HAProxy's agent check is answered.
