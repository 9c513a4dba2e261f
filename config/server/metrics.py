"""Parses `--metrics-config`, which chooses among Triton's latency metrics."""

from collections.abc import Iterable, Iterator
from typing import Any, Final

from msgspec import Struct

from shoal.config.server.options import BOOLEAN, checked_by
from shoal.errors import ShoalError

MAX_QUANTILES: Final = 32


class MetricsConfig(Struct, frozen=True):
    """The values of `--metrics-config`. Each field has the name of its key."""

    counter_latencies: bool = True
    histogram_latencies: bool = False
    summary_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)


_KEYS: Final = MetricsConfig.__struct_fields__


def metrics_config(entries: Iterable[str]) -> MetricsConfig:
    """Combine the flag's values. The last mention of a key wins."""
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
    """Parse QUANTILE:ERROR pairs. The errors are checked and dropped, as precision is fixed."""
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
