"""Reads the backend's options from a model's configuration and from `--backend-config`."""

import logging
from typing import Final

from msgspec import Struct

from shoal.config.model import Config
from shoal.config.sections.parameters import SWITCHES
from shoal.errors import ConfigError, ShoalError
from shoal.workers.cuda.runtime import Priority

_log: Final = logging.getLogger(__name__)

_PRIORITIES: Final[dict[str, Priority]] = {"PRIORITY_MAX": "max", "PRIORITY_MIN": "min"}
_MULTI_DEVICE: Final = "enable_multi_device"
_TUNING_SETTINGS: Final = ("coalesce-request-input", "execution-policy")


class Options(Struct, frozen=True):
    plugins: tuple[str, ...]
    version_compatible: bool
    spin: bool
    priority: Priority


def read_options(settings: dict[str, str], config: Config) -> Options:
    optimization = config.get("optimization", {})
    cuda = optimization.get("cuda", {})
    compatible = settings.get("version-compatible", "false")
    if compatible.lower() not in SWITCHES:
        problem = f"version-compatible cannot be {compatible!r}; write true or false"
        raise ShoalError(f"--backend-config: {problem}")

    ignored = [f"--backend-config's {key}" for key in settings if key in _TUNING_SETTINGS]
    for key, value in config.get("parameters", {}).items():
        text = value.get("string_value", "").strip().lower()
        if key == _MULTI_DEVICE and text and SWITCHES.get(text, True):
            message = "Shoal runs each instance of a TensorRT model on one GPU"
            raise ConfigError(message, ("parameters", key), "build the plan for one GPU")
        if not key.startswith("shoal."):
            ignored.append(f"parameter {key!r}")
    if cuda.get("output_copy_stream"):
        ignored.append("output_copy_stream")
    if cuda.get("graph_spec") and not cuda.get("graphs"):
        ignored.append("graph_spec, without graphs: true,")
    for subject in ignored:
        _log.warning("%s is ignored: the TensorRT backend has no use for it", subject)

    return Options(
        plugins=tuple(filter(None, map(str.strip, settings.get("plugins", "").split(";")))),
        version_compatible=SWITCHES[compatible.lower()],
        spin=bool(cuda.get("busy_wait_events")),
        priority=_PRIORITIES.get(optimization.get("priority", ""), "default"),
    )
