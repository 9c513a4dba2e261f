"""Reading a model's configuration, and adding to it in `auto_complete_config`."""

import json
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Final

from shoal.config.model import Config

_REQUIRED_KEYS: Final = ("name", "data_type", "dims")
_UNSET: Final[tuple[object, ...]] = (None, "TYPE_INVALID", [], False)


class ModelConfig:
    """The argument of `auto_complete_config`. Contradicting config.pbtxt raises ValueError."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Config = json.loads(model_config)

    def as_dict(self) -> Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        configured = self._model_config.get("max_batch_size", 0)
        if configured > max_batch_size:
            raise ValueError(
                f"the configuration has max_batch_size {configured}, "
                f"but the model allows only {max_batch_size}"
            )
        self._model_config["max_batch_size"] = operator.index(max_batch_size)

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise ValueError(
                    f"the configuration has {scheduler}, but the model asks for dynamic_batching"
                )
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Mapping[str, Any]) -> None:
        """Declare an input by its `name`, `data_type`, `dims` and perhaps `optional`."""
        self._add_tensor("input", input, (*_REQUIRED_KEYS, "optional"))

    def add_output(self, output: Mapping[str, Any]) -> None:
        """Declare an output by its `name`, `data_type` and `dims`."""
        self._add_tensor("output", output, _REQUIRED_KEYS)

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        what = "model_transaction_policy"
        _check_keys(what, transaction_policy_dict, ("decoupled",))
        _merge(what, self._model_config.setdefault(what, {}), transaction_policy_dict)

    def _add_tensor(self, kind: str, given: Mapping[str, Any], allowed: tuple[str, ...]) -> None:
        what = f"{kind} {given['name']!r}" if "name" in given else f"an {kind}"
        _check_keys(what, given, allowed)
        for key in _REQUIRED_KEYS:
            if key not in given:
                raise ValueError(f"{what} needs {key!r}")
        tensor = {**given, "dims": [operator.index(size) for size in given["dims"]]}
        tensors = self._model_config.setdefault(kind, [])
        if configured := _find(tensors, tensor["name"]):
            _merge(what, configured, tensor)
        else:
            tensors.append(tensor)


def _check_keys(what: str, given: Iterable[str], allowed: tuple[str, ...]) -> None:
    for key in given:
        if key not in allowed:
            raise ValueError(f"{what} cannot have {key!r}, only {', '.join(allowed)}")


def _merge(what: str, configured: Config, given: Mapping[str, Any]) -> None:
    for key, value in given.items():
        if configured.get(key) not in (*_UNSET, value):
            raise ValueError(
                f"{what} has {key} {configured[key]} in the configuration, but {value} in the model"
            )
    configured.update(given)


def _find(tensors: Iterable[Config], name: str) -> Config | None:
    return next((tensor for tensor in tensors if tensor["name"] == name), None)


def get_input_config_by_name(model_config: Config, name: str) -> Config | None:
    return _find(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: Config, name: str) -> Config | None:
    return _find(model_config.get("output", ()), name)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))
