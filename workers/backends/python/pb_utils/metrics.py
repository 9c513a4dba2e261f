"""Metrics that a model defines for itself."""

import math
from collections.abc import Iterable, Mapping
from typing import Final, SupportsFloat

from shoal.errors import ShoalError
from shoal.ipc.reports.metrics import Family, Labels, MetricKind
from shoal.workers.backends.python.pb_utils.errors import (
    TritonModelException,
    as_name,
    as_text,
    wrong_type,
)
from shoal.workers.backends.python.pb_utils.runtime import asking_host
from shoal.workers.backends.python.pb_utils.server import Logger
from shoal.workers.meters import Meter

_COUNTER, _GAUGE, _HISTOGRAM = MetricKind


class Metric:
    """One series, shared by every model and instance that gives the same name and labels."""

    __slots__ = ("__weakref__", "_kind", "_meter", "_name")

    def __init__(self, family: Family, meter: Meter) -> None:
        self._name = family.name
        self._kind = family.kind
        self._meter = meter

    def increment(self, value: SupportsFloat) -> None:
        """Add to a counter or a gauge. Only a gauge can go down."""
        amount = _number(value)
        if self._kind is _HISTOGRAM:
            raise self._cannot("increment")
        if self._kind is _COUNTER and not amount >= 0:
            message = f"metric {self._name!r} is a counter, and cannot be incremented by {value}"
            raise TritonModelException(message)
        self._meter.add(amount)

    def set(self, value: SupportsFloat) -> None:
        """Replace a gauge's value."""
        if self._kind is not _GAUGE:
            raise self._cannot("set")
        self._meter.set(_number(value))

    def observe(self, value: SupportsFloat) -> None:
        """Count a value in a histogram."""
        if self._kind is not _HISTOGRAM:
            raise self._cannot("observe")
        number = _number(value)
        if math.isnan(number):  # NaN would make the histogram's sum NaN for ever.
            raise TritonModelException(f"metric {self._name!r} has no bucket for NaN")
        self._meter.observe(number)

    def value(self) -> float:
        """Ask the server for a counter's or a gauge's value."""
        if self._kind is _HISTOGRAM:
            raise self._cannot("value")
        return self._meter.read()

    def _cannot(self, method: str) -> TritonModelException:
        kind = self._kind.name.lower()
        return TritonModelException(f"metric {self._name!r} is a {kind}, which has no {method}()")


class MetricFamily:
    """A metric's name on `/metrics`. Its series last until the model is unloaded."""

    COUNTER: Final = MetricKind.COUNTER
    GAUGE: Final = MetricKind.GAUGE
    HISTOGRAM: Final = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        if kind not in tuple(MetricKind):
            raise wrong_type("kind", "MetricFamily.COUNTER, GAUGE or HISTOGRAM", kind)
        description = as_text(description, "a metric's description")
        family = Family(as_name(name, "a metric's name"), MetricKind(kind), description)
        with asking_host() as host:
            self._meters = host.meters
            self._family = self._meters.family(family)

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        """The series with these labels. A histogram needs the upper bounds of its buckets."""
        bounds = _bounds(buckets)
        try:
            meter = self._meters.meter(self._family, _labels(labels), bounds)
        except ShoalError as error:
            raise TritonModelException(error.message) from None
        if meter.bounds != bounds:
            name = self._family.name
            Logger.log_warn(f"metric {name!r} keeps the buckets that it was first given")
        return Metric(self._family, meter)


def _number(value: SupportsFloat) -> float:
    if not hasattr(value, "__float__"):
        raise wrong_type("a metric's value", "a number", value)
    return float(value)


def _labels(labels: Mapping[str, str] | None) -> Labels:
    if labels is None:
        return ()
    if not isinstance(labels, Mapping):
        raise TritonModelException(f"labels must be a dict, not {type(labels).__name__}")
    for name, value in labels.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TritonModelException(f"labels must be strings, unlike {name!r}: {value!r}")
    # Prometheus treats an empty label as absent, and refuses a series that appears twice.
    return tuple(sorted((str(name), str(value)) for name, value in labels.items() if value))


def _bounds(buckets: Iterable[float] | None) -> tuple[float, ...]:
    if buckets is None:
        return ()
    try:
        bounds = tuple(map(_number, buckets))
    except TypeError:
        raise TritonModelException("buckets must be a list of numbers") from None
    return bounds if bounds[-1:] == (math.inf,) else (*bounds, math.inf)
