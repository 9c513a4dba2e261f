"""A worker's side of custom metrics. The scheduler has the values.

Updates are summed here, and sent together: before any response, and otherwise at intervals.
"""

import os
import threading
from bisect import bisect_left
from collections.abc import Callable
from typing import Protocol

from shoal.ipc.messages.workers import UpdateMetrics
from shoal.ipc.reports.metrics import Family, Labels, MetricUpdate, Series


class Wire(Protocol):
    lock: threading.RLock

    def send(self, message: UpdateMetrics) -> None: ...


class Meters:
    """`declare` returns a family as the scheduler has it, or raises `ShoalError`."""

    def __init__(self, wire: Wire, declare: Callable[[Family], Family]) -> None:
        # The wire's lock serves here too. With a second one, a model's `__del__` that updates a
        # metric could take the two in the wrong order.
        self._wire = wire
        self._pid = os.getpid()
        self._declare = declare
        self._families: dict[tuple[str, int], Family] = {}
        self._meters: dict[tuple[str, Labels, tuple[float, ...]], Meter] = {}
        self._unsent: dict[tuple[str, Labels], MetricUpdate] = {}

    def family(self, family: Family) -> Family:
        """Declare a family that has no series. Only the first time asks the scheduler."""
        key = family.name, family.kind
        if key not in self._families:
            self._families[key] = self._declare(family)
        return self._families[key]

    def meter(self, family: Family, labels: Labels, bounds: tuple[float, ...]) -> "Meter":
        """Declare a series. Only the first time asks the scheduler."""
        key = family.name, labels, bounds
        if key not in self._meters:
            series = self._look_up(family, Series(labels, bounds))
            self._meters[key] = Meter(self, family, series)
        return self._meters[key]

    def flush(self) -> None:
        if self._unsent and os.getpid() == self._pid:  # A model's fork has the parent's, too.
            with self._wire.lock:
                updates, self._unsent = self._unsent, {}
                self._wire.send(UpdateMetrics(list(updates.values())))

    def _look_up(self, family: Family, series: Series) -> Series:
        asked = Family(family.name, family.kind, family.description, [series])
        return self._declare(asked).series[0]


class Meter:
    """One series. It may be used from any thread, and does not check what suits its kind."""

    def __init__(self, meters: Meters, family: Family, series: Series) -> None:
        self.bounds = series.bounds
        self._meters = meters
        self._wire = meters._wire
        self._family = family
        self._series = Series(series.labels, series.bounds)
        self._key = family.name, series.labels

    def add(self, amount: float) -> None:
        with self._wire.lock:
            self._update().amount += amount

    def set(self, value: float) -> None:
        with self._wire.lock:
            update = self._update()
            update.amount, update.replaces = value, True

    def observe(self, value: float) -> None:
        bucket = bisect_left(self.bounds, value)
        with self._wire.lock:
            update = self._update()
            update.amount += value
            update.counts[bucket] = update.counts.get(bucket, 0) + 1

    def read(self) -> float:
        """The value for the whole server."""
        self._meters.flush()
        return self._meters._look_up(self._family, self._series).value

    def _update(self) -> MetricUpdate:
        unsent = self._meters._unsent
        return unsent.get(self._key) or unsent.setdefault(self._key, MetricUpdate(*self._key))
