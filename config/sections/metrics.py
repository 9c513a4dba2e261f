"""The `metric_tags` and `model_metrics` sections: a model's extra labels and histogram buckets.

These affect only monitoring, so a value that cannot be used gives a warning and the model loads.
"""

import math
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Final

from shoal.config.model import Config
from shoal.errors import ConfigError

FIRST_RESPONSE: Final = "nv_inference_first_response_histogram_ms"
MAX_BUCKETS: Final = 256

_DEFAULT_BOUNDS_MS: Final[tuple[float, ...]] = (100.0, 500.0, 2000.0, 5000.0)
# A tag's label is its key with `_` in front, and Prometheus reserves labels that start with `__`.
_TAG: Final = re.compile(r"(?!_)[a-zA-Z0-9_]*")


def tag_labels(config: Config) -> tuple[tuple[str, str], ...]:
    """The Prometheus labels for `metric_tags`. As in Triton, each name starts with `_`."""
    tags = sorted(config.get("metric_tags", {}).items())
    return tuple([(f"_{key}", value) for key, value in tags if _TAG.fullmatch(key)])


def first_response_bounds_ms(config: Config) -> tuple[float, ...]:
    """The bucket bounds of the model's histogram of times to the first response."""
    chosen = _DEFAULT_BOUNDS_MS
    for family, bounds in _controls(config):
        if family == FIRST_RESPONSE and _usable(bounds):
            chosen = bounds
    return chosen


def metric_warnings(config: Config) -> Iterator[ConfigError]:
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


def _controls(config: Config) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Yield the metric family and the bucket bounds of each `metric_control` entry."""
    for control in config.get("model_metrics", {}).get("metric_control", ()):
        buckets = control.get("histogram_options", {}).get("buckets", ())
        # A configuration passes through JSON, which has null for what is not finite.
        bounds = tuple(math.nan if bound is None else float(bound) for bound in buckets)
        yield control.get("metric_identifier", {}).get("family", ""), bounds


def _usable(bounds: tuple[float, ...]) -> bool:
    rising = all(low < high for low, high in pairwise((-math.inf, *bounds, math.inf)))
    return rising and len(bounds) <= MAX_BUCKETS
