"""The settings of a model that change without restarting its workers, such as `shoal.` ones."""

import re
from collections.abc import Callable, Collection
from typing import Any

from shoal.config.diagnostics import did_you_mean
from shoal.config.errors import ConfigError
from shoal.config.model import Config, ModelOptions

_PREFIX = "shoal."
_LIVE_FIELDS = ("instance_group", "version_policy")
_SWITCH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def live_part(config: Config) -> Config:
    fields = {name: config[name] for name in _LIVE_FIELDS if name in config}
    return fields | {"parameters": _parameters(config, ours=True)}


def without_live_part(config: Config) -> Config:
    fields = {name: value for name, value in config.items() if name not in _LIVE_FIELDS}
    return fields | {"parameters": _parameters(config, ours=False)}


def read_options(config: Config, versions: Collection[int]) -> ModelOptions:
    """The `shoal.` parameters of a model that serves `versions`."""
    values = {}
    for key, parameter in _parameters(config, ours=True).items():
        if key not in _OPTIONS:
            near = did_you_mean(key, _OPTIONS, cutoff=0.75)
            mend = near or f"use one of {', '.join(_OPTIONS)}"
            raise ConfigError(f"unknown parameter {key!r}", ("parameters", key), mend)
        attribute, parse = _OPTIONS[key]
        text = parameter["string_value"]
        try:
            values[attribute] = parse(text.strip().lower())
        except ValueError as mend:
            path = ("parameters", key, "string_value")
            raise ConfigError(f"{key} cannot be {text!r}", path, str(mend)) from None

    options = ModelOptions(**values)
    for version, _ in options.traffic:
        if version not in versions:
            served = ", ".join(map(str, sorted(versions)))
            raise ConfigError(
                f"shoal.traffic names version {version}, which is not among those served: {served}",
                ("parameters", "shoal.traffic", "string_value"),
                "add its folder, and select it in version_policy",
            )
    return options


def _parameters(config: Config, *, ours: bool) -> Config:
    parameters = config.get("parameters", {})
    return {key: value for key, value in parameters.items() if key.startswith(_PREFIX) == ours}


def _time_limit_ns(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", text):
        raise ValueError('give a whole number of milliseconds, such as "30000"')
    return int(text) * 10**6


def _switch(text: str) -> bool:
    if text not in _SWITCH:
        raise ValueError('use "true" or "false"')
    return _SWITCH[text]


def _stops_first(text: str) -> bool:
    if text not in ("start_first", "stop_first"):
        raise ValueError('use "start_first" or "stop_first"')
    return text == "stop_first"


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


# Each parameter's attribute of `ModelOptions`, and a parser whose `ValueError` is the mend.
_OPTIONS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "shoal.execution_timeout_ms": ("execution_timeout_ns", _time_limit_ns),
    "shoal.load_timeout_ms": ("load_timeout_ns", _time_limit_ns),
    "shoal.retry": ("retry", _switch),
    "shoal.reload": ("stop_first", _stops_first),
    "shoal.traffic": ("traffic", _traffic),
}
