"""Prometheus's text format.

It is written here because prometheus-client renames counters and turns 1 into 1.0, where scripts
and dashboards expect what Triton prints, and because it cannot write a text a part at a time.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Final, Literal

from msgspec import Struct

from shoal.ipc.reports.metrics import Family, Labels, MetricKind

_HELP_ESCAPES: Final = {ord("\\"): r"\\", ord("\n"): r"\n"}
_LABEL_ESCAPES: Final = _HELP_ESCAPES | {ord('"'): r"\""}
_NOT_FINITE: Final = {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}


class Metric(Struct, frozen=True):
    name: str
    kind: Literal["counter", "gauge", "histogram", "summary"]
    description: str


class Exposition:
    """Takes samples in any order, and keeps each family's together, as the format requires.

    Wherever a method takes `labels`, they are a text that `label_text` made.
    """

    def __init__(self) -> None:
        self._families: dict[str, list[str]] = {}  # What was added since the last `settle`.
        self._settled: dict[str, list[bytes]] = {}

    def add(self, metric: Metric, labels: str, value: float) -> None:
        series = f"{metric.name}{{{labels}}}" if labels else metric.name
        text = value if type(value) is int else number(value)
        self._lines(metric.name, metric.kind, metric.description).append(f"{series} {text}\n")

    def add_histogram(
        self, metric: Metric, labels: str, bounds: Iterable[str], totals: list[int], total: float
    ) -> None:
        """`totals` has how many were at most each bound. The last bound is infinite."""
        lines = self._count_and_sum(metric, labels, totals[-1], total)
        start = f'{metric.name}_bucket{{{labels},le="'
        lines += [f'{start}{bound}"}} {n}\n' for bound, n in zip(bounds, totals, strict=True)]

    def add_summary(
        self, metric: Metric, labels: str, quantiles: dict[float, float], count: int, total: float
    ) -> None:
        lines = self._count_and_sum(metric, labels, count, total)
        start = f'{metric.name}{{{labels},quantile="'
        lines += [f'{start}{number(one)}"}} {number(value)}\n' for one, value in quantiles.items()]

    def add_families(self, families: Iterable[Family]) -> None:
        for family in families:
            if family.series:
                lines = self._lines(family.name, family.kind.name.lower(), family.description)
                lines += [f"{sample} {number(value)}\n" for sample, value in samples(family)]

    def settle(self) -> None:
        """Encode what has been added, so that `text` is left with little to do."""
        for name, lines in self._families.items():
            self._settled.setdefault(name, []).append("".join(lines).encode())
        self._families.clear()

    def text(self) -> bytes:
        self.settle()
        return b"".join([part for parts in self._settled.values() for part in parts])

    def _count_and_sum(self, metric: Metric, labels: str, count: int, total: float) -> list[str]:
        name = metric.name
        lines = self._lines(name, metric.kind, metric.description)
        lines.append(f"{name}_count{{{labels}}} {count}\n{name}_sum{{{labels}}} {number(total)}\n")
        return lines

    def _lines(self, name: str, kind: str, description: str) -> list[str]:
        if (lines := self._families.get(name)) is None:
            lines = self._families[name] = []
            if name not in self._settled:
                if description:
                    lines.append(f"# HELP {name} {description.translate(_HELP_ESCAPES)}\n")
                lines.append(f"# TYPE {name} {kind}\n")
        return lines


def samples(family: Family) -> Iterator[tuple[str, float]]:
    """Each line's name with its labels, and its value."""
    name = family.name
    for series in family.series:
        pairs = label_text(series.labels)
        labels = f"{{{pairs}}}" if pairs else ""
        if family.kind is not MetricKind.HISTOGRAM:
            yield name + labels, series.value
            continue
        yield f"{name}_count{labels}", sum(series.counts)
        yield f"{name}_sum{labels}", series.value
        before = f"{pairs}," if pairs else ""
        for bound, count in zip(series.bounds, accumulate(series.counts), strict=True):
            yield f'{name}_bucket{{{before}le="{number(bound)}"}}', count


def label_text(labels: Labels) -> str:
    return ",".join([f'{name}="{value.translate(_LABEL_ESCAPES)}"' for name, value in labels])


def number(value: float) -> str:
    text = repr(value).removesuffix(".0")
    return _NOT_FINITE.get(text, text)
