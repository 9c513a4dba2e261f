"""A worker's side of the metrics that a model defines. The scheduler keeps their values.

Updates are summed here and sent together: before each response, and otherwise at intervals.
"""

import os
import threading
from bisect import bisect_left
from collections.abc import Callable
from typing import Protocol

from shoal.ipc.messages.workers import UpdateMetrics
from shoal.ipc.reports.metrics import Family, Labels, MetricUpdate, Series


class MetricsSink(Protocol):
    """Where updates go: the link to the scheduler, or a registry under `shoal.testing`."""

    lock: threading.RLock

    def send(self, message: UpdateMetrics) -> None: ...


class Meters:
    """The metric families and series that a model has declared, and their unsent updates."""

    def __init__(self, sink: MetricsSink, declare: Callable[[Family], Family]) -> None:
        """`declare` registers a family with the scheduler and returns it with its current values.

        It raises `ShoalError` if the scheduler refuses the family.
        """
        # The sink's lock also guards this object. With a second lock, a model's `__del__` that
        # updates a metric could take the two in the wrong order.
        self._sink = sink
        self._pid = os.getpid()
        self._declare = declare
        self._families: dict[tuple[str, int], Family] = {}
        self._meters: dict[tuple[str, Labels, tuple[float, ...]], Meter] = {}
        self._unsent: dict[tuple[str, Labels], MetricUpdate] = {}

    def family(self, family: Family) -> Family:
        """Declare a family, without any series. Only the first call asks the scheduler."""
        key = family.name, family.kind
        if key not in self._families:
            self._families[key] = self._declare(family)
        return self._families[key]

    def meter(self, family: Family, labels: Labels, bounds: tuple[float, ...]) -> "Meter":
        """Declare a series. Only the first call asks the scheduler."""
        key = family.name, labels, bounds
        if key not in self._meters:
            series = self.look_up(family, Series(labels, bounds))
            self._meters[key] = Meter(self, self._sink, family, series)
        return self._meters[key]

    def flush(self) -> None:
        # A child that the model forks has a copy of the unsent updates, and must not send it.
        if self._unsent and os.getpid() == self._pid:
            with self._sink.lock:
                updates, self._unsent = self._unsent, {}
                self._sink.send(UpdateMetrics(list(updates.values())))

    def unsent_update(self, key: tuple[str, Labels]) -> MetricUpdate:
        """The update that the next flush sends for this series. The caller holds the lock."""
        return self._unsent.get(key) or self._unsent.setdefault(key, MetricUpdate(*key))

    def look_up(self, family: Family, series: Series) -> Series:
        """Return the series as the scheduler has it, declaring it if it is new."""
        asked = Family(family.name, family.kind, family.description, [series])
        return self._declare(asked).series[0]


class Meter:
    """One series, usable from any thread. The caller checks that an operation suits its kind."""

    def __init__(self, meters: Meters, sink: MetricsSink, family: Family, series: Series) -> None:
        self.bounds = series.bounds
        self._meters = meters
        self._sink = sink  # Not just its lock, which the link replaces in a forked child.
        self._family = family
        self._series = Series(series.labels, series.bounds)
        self._key = family.name, series.labels

    def add(self, amount: float) -> None:
        with self._sink.lock:
            self._meters.unsent_update(self._key).amount += amount

    def set(self, value: float) -> None:
        with self._sink.lock:
            update = self._meters.unsent_update(self._key)
            update.amount, update.replaces = value, True

    def observe(self, value: float) -> None:
        bucket = bisect_left(self.bounds, value)
        with self._sink.lock:
            update = self._meters.unsent_update(self._key)
            update.amount += value
            update.counts[bucket] = update.counts.get(bucket, 0) + 1

    def read(self) -> float:
        """Ask the scheduler for the value, which includes every other worker's updates."""
        self._meters.flush()
        return self._meters.look_up(self._family, self._series).value
