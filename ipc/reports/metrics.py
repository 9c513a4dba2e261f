"""The metrics that models define for themselves, as they pass between processes.

Workers send changes, the scheduler keeps the values, and a frontend renders them at each scrape.
"""

from enum import IntEnum

from msgspec import Struct

Labels = tuple[tuple[str, str], ...]  # Each label's name and value, sorted by name.


class MetricKind(IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class Series(Struct, array_like=True):
    """The value of a metric for one set of labels."""

    labels: Labels
    bounds: tuple[float, ...] = ()  # A histogram's upper bounds. The last is infinite.
    value: float = 0.0  # For a histogram, the sum of what it has observed.
    counts: list[int] = []  # A histogram's count for each bucket. They are not cumulative.


class Family(Struct, array_like=True):
    """One named metric, with some or all of its series."""

    name: str
    kind: MetricKind
    description: str
    series: list[Series] = []


class MetricUpdate(Struct, array_like=True, gc=False):
    """The net change that a worker has made to one series since its last update."""

    name: str
    labels: Labels
    amount: float = 0.0
    replaces: bool = False  # Whether `amount` is the new value, or is added to the old.
    counts: dict[int, int] = {}  # What to add to a histogram's counts, by the bucket's index.
