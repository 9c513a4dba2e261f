"""Reads the backend's options from a model's configuration and from `--backend-config`."""

import logging
from typing import Final

from msgspec import Struct

from shoal.config.model import Config
from shoal.errors import ConfigError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.options import OptionReader, boolean
from shoal.workers.cuda.runtime import Priority

_log: Final = logging.getLogger(__name__)

_PRIORITIES: Final[dict[str, Priority]] = {"PRIORITY_MAX": "max", "PRIORITY_MIN": "min"}
_MULTI_DEVICE: Final = "enable_multi_device"
_TUNING_SETTINGS: Final = ("coalesce-request-input", "execution-policy")


class TensorRtOptions(Struct, frozen=True):
    """What a TensorRT model's configuration and the backend's settings ask for."""

    plugins: tuple[str, ...]
    version_compatible: bool  # Whether a plan may bring host code of its own.
    spin: bool  # Whether the worker spins, and does not sleep, while it waits for the GPU.
    priority: Priority


def read_options(context: Context, config: Config) -> TensorRtOptions:
    reader = OptionReader(context, config)
    if reader.parameter(_MULTI_DEVICE, boolean):
        message = "Shoal runs each instance of a TensorRT model on one GPU"
        raise ConfigError(message, ("parameters", _MULTI_DEVICE), "build the plan for one GPU")
    reader.ignore_unread()

    optimization = config.get("optimization", {})
    cuda = optimization.get("cuda", {})
    ignored = [f"--backend-config's {key}" for key in context.settings if key in _TUNING_SETTINGS]
    if cuda.get("output_copy_stream"):
        ignored.append("output_copy_stream")
    if cuda.get("graph_spec") and not cuda.get("graphs"):
        ignored.append("graph_spec, without graphs: true,")
    for subject in ignored:
        _log.warning("%s is ignored: the TensorRT backend has no use for it", subject)

    return TensorRtOptions(
        plugins=tuple(filter(None, map(str.strip, reader.setting("plugins", str, "").split(";")))),
        version_compatible=reader.setting("version-compatible", boolean, False),
        spin=bool(cuda.get("busy_wait_events")),
        priority=_PRIORITIES.get(optimization.get("priority", ""), "default"),
    )
