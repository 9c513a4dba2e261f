"""What an operator asks of a rollout, and what the scheduler reports about it.

`RolloutReport` is the shape of `shoal rollout --json`. Add fields, and change none.
"""

from enum import StrEnum

from msgspec import Struct


class RolloutPlan(Struct, frozen=True):
    steps: tuple[int, ...] = (5, 25, 100)  # The new release's share at each, in per cent.
    step_secs: float = 10  # A step lasts at least this long,
    step_requests: int = 20  # and until the new release has answered this many requests,
    step_limit_secs: float = 3600  # or else the rollout goes back after this long.
    max_slowdown: float = 2  # How many times slower than the old release the new one may be.
    shadow: bool = False


class RolloutState(StrEnum):
    LOADING = "loading"
    RUNNING = "running"
    COMPLETED = "completed"  # The new release serves. Or, after shadowing, the report is whole.
    ROLLED_BACK = "rolled_back"


class ReleaseChange(Struct, frozen=True):
    model: str
    old: str
    new: str


class SideReport(Struct, frozen=True):
    """How one release has done since the rollout began."""

    requests: int = 0
    errors: int = 0
    p50_ms: float | None = None
    p95_ms: float | None = None


class OutputDifference(Struct, frozen=True):
    name: str
    # Between elements, where the two are numbers of one shape. Otherwise None.
    max_abs: float | None = None
    mean_abs: float | None = None


class OutputReport(Struct, frozen=True):
    name: str
    different: int  # How many of the compared requests it differed in.
    max_abs_difference: float | None
    mean_abs_difference: float | None  # Over those requests.


class ShadowReport(Struct, frozen=True):
    compared: int
    different: int
    outputs: list[OutputReport]


class RolloutReport(Struct, frozen=True):
    model: str
    state: RolloutState
    reason: str  # Why it went back.
    releases: list[ReleaseChange]  # The model's, and those of the models that are tied to it.
    steps: tuple[int, ...]
    step: int  # From 1. It is 0 while the new release loads.
    percent: int
    old: SideReport
    new: SideReport
    shadow: ShadowReport | None = None
