"""Renders metrics with prometheus-client, a little at a time, in Triton's spelling.

Only the library's metric families and `generate_latest` are used. They keep no global state, so the
library's default registry and PROMETHEUS_MULTIPROC_DIR have no effect on the text.

Dashboards and scripts that were written for Triton match the text itself, so `_spell_as_triton`
undoes the few things that the library writes differently:

| prometheus-client | Triton |
|---|---|
| Adds `_total` to a counter's name | Leaves the name alone |
| `3.0`, `1.234567e+06` | `3`, `1234567` |
| Sorts `le` and `quantile` among the other labels | Puts them last |
| Writes a HELP line even without a description | Leaves it out |
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, Final, Literal

from msgspec import Struct
from prometheus_client import Metric, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    SummaryMetricFamily,
)

from shoal.ipc.reports.metrics import Family, MetricKind

STEP_SAMPLES: Final = 100  # About a millisecond of work for `render_step`.

LabelValues = dict[str, str]  # By the label's name.
MetricType = Literal["counter", "gauge", "histogram", "summary"]

_FAMILY_CLASSES: Final = {
    "counter": CounterMetricFamily,
    "gauge": GaugeMetricFamily,
    "histogram": HistogramMetricFamily,
    "summary": SummaryMetricFamily,
}
_TYPES: Final[dict[MetricKind, MetricType]] = {
    MetricKind.COUNTER: "counter",
    MetricKind.GAUGE: "gauge",
    MetricKind.HISTOGRAM: "histogram",
}
_EXPONENT_VALUE: Final = re.compile(r" ([\d.]+e\+\d+)\n")
# Matches the label that belongs last, and the labels after it. It cannot match inside a label's
# value, where every quote is escaped. It begins with plain text because `re` finds that fastest.
_MISPLACED_LABEL: Final = {
    kind: re.compile(rf'({label}="(?<=[{{,]{label}=")[\w.+-]+"),(.*)(?=}})')
    for kind, label in (("histogram", "le"), ("summary", "quantile"))
}


class MetricSpec(Struct, frozen=True):
    """A metric's name, type and help text, exactly as /metrics shows them."""

    name: str
    kind: MetricType
    description: str


class Exposition:
    """The text of one scrape, while it is being built.

    Samples may be added in any order, and rendered in any number of steps. The finished text has
    all the lines of each metric together under one header, as Prometheus requires.
    """

    def __init__(self) -> None:
        self._unrendered: deque[Metric] = deque()
        # The unrendered family that takes further samples, by the metric's name and label names.
        self._filling: dict[tuple[str, ...], Metric] = {}
        self._rendered: dict[str, list[bytes]] = {}  # The pieces of each metric's text, by name.

    def add(self, metric: MetricSpec, labels: LabelValues, value: float) -> None:
        """Add one series of a counter or a gauge."""
        self._family_for(metric, labels).add_metric(labels.values(), value)

    def add_histogram(
        self,
        metric: MetricSpec,
        labels: LabelValues,
        bounds: Iterable[str],
        cumulative_counts: list[int],
        total: float,
    ) -> None:
        """`bounds` are the `le` labels, ending in "+Inf". `total` is the sum of what was seen."""
        family = self._family_for(metric, labels)
        # The library would put these after the buckets, and omit them if a bound is negative.
        family.add_sample(f"{metric.name}_count", labels, cumulative_counts[-1])
        family.add_sample(f"{metric.name}_sum", labels, total)
        family.add_metric(labels.values(), list(zip(bounds, cumulative_counts, strict=True)), None)

    def add_summary(
        self,
        metric: MetricSpec,
        labels: LabelValues,
        quantiles: Mapping[float, float],
        count: int,
        total: float,
    ) -> None:
        family = self._family_for(metric, labels)
        family.add_metric(labels.values(), count, total)
        for quantile, value in quantiles.items():  # The library's summaries have no quantiles.
            family.add_sample(metric.name, labels | {"quantile": number_text(quantile)}, value)

    def add_families(self, families: Iterable[Family]) -> None:
        """Add metrics that come with their own names, as those that models define do."""
        for family in families:
            metric = MetricSpec(family.name, _TYPES[family.kind], family.description)
            for series in family.series:
                labels = dict(series.labels)
                if family.kind is MetricKind.HISTOGRAM:
                    bounds, counts = map(number_text, series.bounds), accumulate(series.counts)
                    self.add_histogram(metric, labels, bounds, list(counts), series.value)
                else:
                    self.add(metric, labels, series.value)

    def render_step(self) -> bool:
        """Render about `STEP_SAMPLES` of the samples added so far. Return whether any are left."""
        self._filling.clear()
        rendered_samples = 0
        while self._unrendered and rendered_samples < STEP_SAMPLES:
            family = self._unrendered.popleft()
            rendered_samples += len(family.samples)
            header, lines = _spell_as_triton(generate_latest(_OneFamily(family)).decode(), family)
            self._rendered.setdefault(family.name, [header.encode()]).append(lines.encode())
        return bool(self._unrendered)

    def text(self) -> bytes:
        """Render whatever is left, and return the whole text."""
        while self.render_step():
            pass
        return b"".join([piece for pieces in self._rendered.values() for piece in pieces])

    def _family_for(self, metric: MetricSpec, labels: LabelValues) -> Any:
        """A metric may need several families: each has one set of label names, and fits a step."""
        key = (metric.name, *labels)
        family = self._filling.get(key)
        if family is None or len(family.samples) >= STEP_SAMPLES:
            # Every counter gets one more `_total`, so that there is always one to remove later.
            name = f"{metric.name}_total" if metric.kind == "counter" else metric.name
            family = _FAMILY_CLASSES[metric.kind](name, metric.description, labels=list(labels))
            self._filling[key] = family
            self._unrendered.append(family)
        return family


class _OneFamily:
    """A collector, which is what `generate_latest` takes."""

    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> Iterable[Metric]:
        return [self._family]


def _spell_as_triton(text: str, family: Metric) -> tuple[str, str]:
    """Respell the library's text of one family. Return its header, and its samples' lines."""
    if family.type == "counter":
        for start in (f"# HELP {family.name}", f"\n# TYPE {family.name}"):
            text = text.replace(f"{start}_total", start, 1)
        text = text.replace(f"\n{family.name}_total", f"\n{family.name}")
    help_line, type_line, lines = text.split("\n", 2)
    lines = lines.replace(".0\n", "\n")
    if "e+" in lines:
        lines = _EXPONENT_VALUE.sub(lambda value: f" {number_text(float(value[1]))}\n", lines)
    if misplaced := _MISPLACED_LABEL.get(family.type):
        lines = misplaced.sub(lambda labels: f"{labels[2]},{labels[1]}", lines)
    return f"{help_line}\n{type_line}\n" if family.documentation else f"{type_line}\n", lines


def number_text(value: float) -> str:
    """A positive value, a bucket's bound or a quantile, as Triton writes it."""
    return repr(value).removesuffix(".0").replace("inf", "+Inf")


def samples(family: Family) -> Iterator[tuple[str, float]]:
    """Yield the name with its labels, and the value, of each line that /metrics would show."""
    exposition = Exposition()
    exposition.add_families([family])
    for line in exposition.text().splitlines():
        if not line.startswith(b"#"):
            series, _, value = line.rpartition(b" ")
            yield series.decode(), float(value)
