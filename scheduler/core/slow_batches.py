"""When a batch has run for so much longer than usual that its model may be stuck."""

from typing import Final

from shoal.ipc.reports import Statistics
from shoal.scheduler.core.agenda import SECOND_NS

MIN_SLOW_NS: Final = 5 * SECOND_NS
FIRST_BATCH_NS: Final = 60 * SECOND_NS  # With nothing to compare it with. It may compile kernels.
TIMES_USUAL: Final = 20


def usual_ns(statistics: Statistics) -> int | None:
    """The mean time of the slowest size of batch. None until a batch has finished."""
    totals = statistics.batches.values()
    means = ((one.input_ns + one.infer_ns + one.output_ns) // one.count for one in totals)
    return max(means, default=None)


def slow_after_ns(usual: int | None) -> int:
    return FIRST_BATCH_NS if usual is None else max(MIN_SLOW_NS, TIMES_USUAL * usual)
