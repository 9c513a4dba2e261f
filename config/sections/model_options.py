"""Reads a model's *live* settings: those that can change without restarting its workers.

They are `instance_group`, `version_policy`, and the `shoal.*` parameters that are not among the
`SPEC_PARAMETERS`.
"""

import re
from collections.abc import Callable, Collection
from decimal import Decimal
from math import ceil
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shoal.config.model import Config, ModelOptions
from shoal.config.sections.batching import LONGEST_NS
from shoal.config.sections.parameters import (
    PLACEMENT_PARAMETERS,
    SPEC_PARAMETERS,
    read_parameter,
    switch,
)
from shoal.config.sections.platforms import runs_engine
from shoal.config.sections.steps import is_ensemble
from shoal.errors import ConfigError, did_you_mean

_PREFIX = "shoal."
_LIVE_FIELDS = ("instance_group", "version_policy")
_ENGINE_LOAD_TIMEOUT_NS = 3600 * 10**9  # An engine may first have to download its model.


def live_part(config: Config) -> Config:
    fields = {name: config[name] for name in _LIVE_FIELDS if name in config}
    return fields | {"parameters": _parameters(config, live=True)}


def without_live_part(config: Config) -> Config:
    fields = {name: value for name, value in config.items() if name not in _LIVE_FIELDS}
    return fields | {"parameters": _parameters(config, live=False)}


def load_timeout_ns(config: Config) -> int:
    written = read_parameter(config, "shoal.load_timeout_ms", _time_limit_ns)
    default = _ENGINE_LOAD_TIMEOUT_NS if runs_engine(config) else ModelOptions().load_timeout_ns
    return default if written is None else written


def read_options(config: Config) -> ModelOptions:
    """Read the live `shoal.*` parameters. Raises `ConfigError` for a bad value or unknown name."""
    values: dict[str, Any] = {"load_timeout_ns": load_timeout_ns(config)}
    for key in _parameters(config, live=True):
        if key in PLACEMENT_PARAMETERS:
            continue
        if key not in _OPTIONS:
            known = (*_OPTIONS, *PLACEMENT_PARAMETERS, *SPEC_PARAMETERS)
            hint = did_you_mean(key, known, cutoff=0.75) or f"use one of {', '.join(known)}"
            raise ConfigError(f"unknown parameter {key!r}", ("parameters", key), hint)
        attribute, parse = _OPTIONS[key]
        values[attribute] = read_parameter(config, key, parse)

    options = ModelOptions(**values)
    if options.idle_unload_ns and is_ensemble(config):
        raise ConfigError(
            "an ensemble has no workers of its own to stop",
            ("parameters", "shoal.idle_unload_secs"),
            "put shoal.idle_unload_secs on the models of its steps",
        )
    return options


def with_served_traffic(
    options: ModelOptions, served: Collection[int], directory: Path, warnings: list[ConfigError]
) -> ModelOptions:
    """Leave out of `shoal.traffic` any version whose folder has gone, which ends its canary."""
    field = ("parameters", "shoal.traffic", "string_value")
    for version, _ in options.traffic:
        if version in served:
            continue
        if (directory / str(version)).is_dir():
            listed = ", ".join(map(str, sorted(served)))
            message = (
                f"shoal.traffic names version {version}, which is not among those served: {listed}"
            )
            raise ConfigError(message, field, "select it in version_policy")
        message = (
            f"shoal.traffic names version {version}, which has no folder, and so gets no share"
        )
        warnings.append(ConfigError(message, field))
    return replace(options, traffic=tuple(one for one in options.traffic if one[0] in served))


def _parameters(config: Config, *, live: bool) -> Config:
    return {
        key: value
        for key, value in config.get("parameters", {}).items()
        if (key.startswith(_PREFIX) and key not in SPEC_PARAMETERS) == live
    }


def _time_limit_ns(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", text):
        raise ValueError('give a whole number of milliseconds, such as "30000"')
    return int(text) * 10**6


def _duration_ns(unit: str, unit_ns: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{0,18})?|\.[0-9]{1,18}", text):
            raise ValueError(f'give a number of {unit}, such as "30" or "2.5", or "0" for off')
        # Rounded up, so that only 0 turns it off.
        return min(ceil(Decimal(text) * unit_ns), LONGEST_NS)

    return parse


def _stops_first(text: str) -> bool:
    if text.lower() not in ("start_first", "stop_first"):
        raise ValueError('use "start_first" or "stop_first"')
    return text.lower() == "stop_first"


def _traffic(text: str) -> tuple[tuple[int, int], ...]:
    weights: dict[int, int] = {}
    for share in text.split(","):
        if not (match := re.fullmatch(r"\s*([0-9]{1,19})\s*=\s*([0-9]{1,9})\s*", share)):
            raise ValueError('give a whole-number weight for each version, such as "1=90,2=10"')
        if int(match[1]) in weights:
            raise ValueError(f"name version {match[1]} only once")
        weights[int(match[1])] = int(match[2])
    if not any(weights.values()):
        raise ValueError("give at least one version a weight above 0")
    return tuple(sorted((version, weight) for version, weight in weights.items() if weight))


# For each parameter, its attribute of `ModelOptions` and its parser (see `read_parameter`).
_OPTIONS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "shoal.execution_timeout_ms": ("execution_timeout_ns", _time_limit_ns),
    "shoal.load_timeout_ms": ("load_timeout_ns", _time_limit_ns),
    "shoal.retry": ("retry", switch),
    "shoal.reload": ("stop_first", _stops_first),
    "shoal.traffic": ("traffic", _traffic),
    "shoal.latency_target_ms": ("latency_target_ns", _duration_ns("milliseconds", 10**6)),
    "shoal.idle_unload_secs": ("idle_unload_ns", _duration_ns("seconds", 10**9)),
    "shoal.sequence_drain_ms": ("sequence_drain_ns", _time_limit_ns),
    "shoal.stream_drain_ms": ("stream_drain_ns", _time_limit_ns),
    "shoal.send_ahead": ("send_ahead", switch),
}
