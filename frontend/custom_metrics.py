"""Prometheus text for the metrics that models define.

It is written here because prometheus-client renames counters and turns 1 into 1.0, where scripts
and dashboards expect what Triton prints.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Final

from shoal.ipc.metrics import Family, Labels, MetricKind

_HELP_ESCAPES: Final = {ord("\\"): r"\\", ord("\n"): r"\n"}
_LABEL_ESCAPES: Final = _HELP_ESCAPES | {ord('"'): r"\""}
_NOT_FINITE: Final = {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}


def render_families(families: list[Family]) -> bytes:
    lines = []
    for family in families:
        if not family.series:
            continue
        if family.description:
            lines.append(f"# HELP {family.name} {family.description.translate(_HELP_ESCAPES)}\n")
        lines.append(f"# TYPE {family.name} {family.kind.name.lower()}\n")
        lines += (f"{sample} {_number(value)}\n" for sample, value in samples(family))
    return "".join(lines).encode()


def samples(family: Family) -> Iterator[tuple[str, float]]:
    """Each line's name with its labels, and its value."""
    name = family.name
    for series in family.series:
        pairs = _pairs(series.labels)
        labels = f"{{{pairs}}}" if pairs else ""
        if family.kind is not MetricKind.HISTOGRAM:
            yield name + labels, series.value
            continue
        yield f"{name}_count{labels}", sum(series.counts)
        yield f"{name}_sum{labels}", series.value
        before = f"{pairs}," if pairs else ""
        for bound, count in zip(series.bounds, accumulate(series.counts), strict=True):
            yield f'{name}_bucket{{{before}le="{_number(bound)}"}}', count


def _pairs(labels: Labels) -> str:
    return ",".join(f'{name}="{value.translate(_LABEL_ESCAPES)}"' for name, value in labels)


def _number(value: float) -> str:
    text = repr(value).removesuffix(".0")
    return _NOT_FINITE.get(text, text)
