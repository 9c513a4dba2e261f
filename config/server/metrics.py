"""What `--metrics-config` says, and a configuration's `metric_tags` and `model_metrics`.

They concern observability only, so a part of a configuration that cannot be used is a warning.
"""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, Final

from msgspec import Struct

from shoal.config.server.options import BOOLEAN, checked_by
from shoal.errors import ConfigError, ShoalError

FIRST_RESPONSE: Final = "nv_inference_first_response_histogram_ms"
MAX_BUCKETS: Final = 256
MAX_QUANTILES: Final = 32

_DEFAULT_BOUNDS_MS: Final[tuple[float, ...]] = (100.0, 500.0, 2000.0, 5000.0)
_TAG: Final = re.compile(r"(?!_)[a-zA-Z0-9_]*")  # Its label is `_TAG`, and `__` is reserved.


class MetricsConfig(Struct, frozen=True):
    """Each field is named as its key."""

    counter_latencies: bool = True
    histogram_latencies: bool = False
    summary_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)


_KEYS: Final = MetricsConfig.__struct_fields__


def metrics_config(entries: Iterable[str]) -> MetricsConfig:
    """The last mention of a key wins."""
    return MetricsConfig(**{key: value for key, value in map(_setting, entries) if key in _KEYS})


def metrics_config_notices(entries: tuple[str, ...], origin: str) -> Iterator[str]:
    keys = dict(map(_setting, entries))
    for key in keys:
        if key not in _KEYS:
            yield f"{origin} has no effect for the key {key!r}: the keys are {', '.join(_KEYS)}"
    if "summary_quantiles" in keys and not keys.get("summary_latencies"):
        yield f"{origin} has no effect for summary_quantiles: it needs summary_latencies=true"


def _setting(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    if not key or not value or "," in key:
        raise ShoalError("expected KEY=VALUE, such as summary_latencies=true")
    try:
        if key == "summary_quantiles":
            return key, _quantiles(value)
        return key, BOOLEAN.read(value) if key in _KEYS else value
    except ShoalError as error:
        raise ShoalError(f"{key}: {error.message}") from None


def _quantiles(text: str) -> tuple[float, ...]:
    """Each one's error is checked and then dropped: the buckets decide the precision."""
    try:
        pairs = [tuple(map(float, pair.split(":"))) for pair in text.strip("\"',").split(",")]
    except ValueError:
        pairs = []
    if not pairs or not all(len(pair) == 2 and all(0 <= x <= 1 for x in pair) for pair in pairs):
        raise ShoalError(
            "expected QUANTILE:ERROR pairs of numbers from 0 to 1, such as 0.5:0.05,0.99:0.001, "
            f"got {text!r}"
        )
    if len(pairs) > MAX_QUANTILES:
        raise ShoalError(f"expected at most {MAX_QUANTILES} quantiles")
    return tuple(dict.fromkeys(pair[0] for pair in pairs))


METRICS_SETTING: Final = checked_by("KEY=VALUE", _setting)


def tag_labels(config: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    """As in Triton, an underscore keeps a tag apart from the server's own labels."""
    tags = sorted(config.get("metric_tags", {}).items())
    return tuple([(f"_{key}", value) for key, value in tags if _TAG.fullmatch(key)])


def first_response_bounds_ms(config: dict[str, Any]) -> tuple[float, ...]:
    chosen = _DEFAULT_BOUNDS_MS
    for family, bounds in _controls(config):
        if family == FIRST_RESPONSE and _usable(bounds):
            chosen = bounds
    return chosen


def metric_doubts(config: dict[str, Any]) -> Iterator[ConfigError]:
    for key in config.get("metric_tags", {}):
        if not _TAG.fullmatch(key):
            hint = "it is left out; use letters, digits and '_', and no '_' first"
            yield ConfigError(f"the tag {key!r} cannot name a label", ("metric_tags", key), hint)
    for index, (family, bounds) in enumerate(_controls(config)):
        field = ("model_metrics", "metric_control", index)
        if family != FIRST_RESPONSE:
            message = f"the buckets of {family!r} cannot be chosen"
            yield ConfigError(message, field, f"only those of {FIRST_RESPONSE} can")
        elif not _usable(bounds):
            message = f"buckets must be at most {MAX_BUCKETS} finite numbers that rise strictly"
            yield ConfigError(message, field, "these are not used")


def _controls(config: dict[str, Any]) -> Iterator[tuple[str, tuple[float, ...]]]:
    for control in config.get("model_metrics", {}).get("metric_control", ()):
        buckets = control.get("histogram_options", {}).get("buckets", ())
        # A configuration passes through JSON, which has null for what is not finite.
        bounds = tuple(math.nan if bound is None else float(bound) for bound in buckets)
        yield control.get("metric_identifier", {}).get("family", ""), bounds


def _usable(bounds: tuple[float, ...]) -> bool:
    rising = all(low < high for low, high in pairwise((-math.inf, *bounds, math.inf)))
    return rising and len(bounds) <= MAX_BUCKETS
