"""What an operator asks of a rollout, and what the scheduler reports about it.

A rollout moves a model's traffic from its old release to a new one in steps, and goes back if the
new one does worse. `shoal rollout --json` prints `RolloutReport` as it is, so fields may be added
to it and to the structs that it holds, but none may be renamed or removed.
"""

from enum import StrEnum

from msgspec import Struct


class RolloutPlan(Struct, frozen=True):
    """The options of `shoal rollout`."""

    steps: tuple[int, ...] = (5, 25, 100)  # The new release's share at each step, in per cent.
    step_secs: float = 10  # A step lasts at least this long.
    step_requests: int = 20  # A step also lasts until the new release has answered this many.
    step_limit_secs: float = 3600  # If a step takes longer than this, the rollout goes back.
    max_slowdown: float = 2  # How many times slower than the old release the new one may be.
    shadow: bool = False  # Only send the new release copies of requests, and compare outputs.


class RolloutState(StrEnum):
    LOADING = "loading"
    RUNNING = "running"
    COMPLETED = "completed"  # The new release serves, or a shadow rollout's report is complete.
    ROLLED_BACK = "rolled_back"


class ReleaseChange(Struct, frozen=True):
    """The releases between which a rollout moves one model."""

    model: str
    old: str
    new: str


class SideReport(Struct, frozen=True):
    """How the old or the new release has performed since the rollout began."""

    requests: int = 0
    errors: int = 0
    p50_ms: float | None = None
    p95_ms: float | None = None


class OutputDifference(Struct, frozen=True):
    """How one output of one request differed between the two releases."""

    name: str
    # The differences between elements. None unless both tensors are numbers, of the same shape.
    max_abs: float | None = None
    mean_abs: float | None = None


class OutputReport(Struct, frozen=True):
    """How one output has differed over all the requests that were compared."""

    name: str
    different: int  # The number of requests in which it differed.
    max_abs_difference: float | None
    mean_abs_difference: float | None  # Over only the requests in which it differed.


class ShadowReport(Struct, frozen=True):
    """What a shadow rollout has found by comparing the two releases' outputs."""

    compared: int  # The number of requests that were compared.
    different: int  # The number in which any output differed.
    outputs: list[OutputReport]


class RolloutReport(Struct, frozen=True):
    """A rollout's progress, or its result."""

    model: str
    state: RolloutState
    reason: str  # Why it was rolled back, if it was.
    releases: list[ReleaseChange]  # The model's, and those of the models that are tied to it.
    steps: tuple[int, ...]
    step: int  # The present step, counting from 1. It is 0 while the new release loads.
    percent: int  # The new release's share of the requests at this step.
    old: SideReport
    new: SideReport
    shadow: ShadowReport | None = None
