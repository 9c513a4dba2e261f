"""The metrics that models define for themselves, as they pass between processes."""

from enum import IntEnum

from msgspec import Struct

Labels = tuple[tuple[str, str], ...]  # Sorted by name.


class MetricKind(IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class Series(Struct, array_like=True):
    labels: Labels
    bounds: tuple[float, ...] = ()  # Of a histogram's buckets. The last is infinite.
    value: float = 0.0  # For a histogram, the sum of what it has observed.
    counts: list[int] = []  # For each bucket, leaving out those below it.


class Family(Struct, array_like=True):
    name: str
    kind: MetricKind
    description: str
    series: list[Series] = []


class MetricUpdate(Struct, array_like=True, gc=False):
    """All that a worker has done to one series since it last said."""

    name: str
    labels: Labels
    amount: float = 0.0
    replaces: bool = False  # Whether `amount` is the new value, or is added to the old.
    counts: dict[int, int] = {}  # By the bucket's index.
