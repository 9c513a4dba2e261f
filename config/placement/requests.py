"""Reads where each of a model's instance groups asks to run: its kind, and its MIG slices."""

import re
from collections.abc import Sequence
from importlib import metadata
from typing import Final

from shoal.config.devices import MIG_PROFILE_PATTERN, names_slice
from shoal.config.model import Config, PlacementRequest, SliceChoice
from shoal.config.sections.parameters import MIG, MIG_EXCLUSIVE, read_parameter, switch
from shoal.config.sections.platforms import ENGINES, effective_backend
from shoal.errors import ConfigError

_CPU_ONLY_BACKENDS: Final = ("fil", "identity", "openvino")
_PROFILE: Final = re.compile(rf"(?:MIG[- ])?({MIG_PROFILE_PATTERN})", re.IGNORECASE)
_USUAL_UUID: Final = re.compile(r"MIG-([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)
# NVML promises no format for a UUID, and has also used MIG-GPU-.../7/0. So this accepts anything
# except half a profile or a plain word. Placement later looks for it among the real slices.
_UUID: Final = re.compile(r"MIG-(?![0-9]+[cg]$|[a-z]+$)[\w/-]+")


def written_kinds(config: Config) -> list[str]:
    """Each group's kind. Call this before `with_defaults`, which turns KIND_AUTO into KIND_CPU."""
    groups = config.get("instance_group") or [{}]
    return [group.get("kind", "KIND_AUTO").removeprefix("KIND_") for group in groups]


def read_placement_requests(config: Config, kinds: Sequence[str]) -> tuple[PlacementRequest, ...]:
    """One request for each group. `kinds` comes from `written_kinds`. Raises `ConfigError`."""
    backend = effective_backend(config)
    default_slices = read_parameter(config, MIG, lambda text: _choices(text.split(","))) or ()
    exclusive = bool(read_parameter(config, MIG_EXCLUSIVE, switch))
    placement_requests = []
    default_is_used = False
    for index, group in enumerate(config["instance_group"]):
        kind = _kind(index, group, kinds[index], backend)
        slices, profiles = _profiles(index, group, kind, backend)
        if kind != "CPU" and not slices:
            slices, default_is_used = default_slices, True
        if kind == "AUTO" and backend in _CPU_ONLY_BACKENDS and not (slices or group["gpus"]):
            kind = "CPU"  # A worker for each GPU would only cost memory.
        if backend in ENGINES and len(group["gpus"]) > 1 and not slices:
            kind = "MODEL"  # One language-model engine uses all of these GPUs.
        no_gpu_reason = None if kind == "CPU" else _no_gpu_reason(backend)
        placement_requests.append(
            PlacementRequest(kind, slices, exclusive and bool(slices), profiles, no_gpu_reason)
        )
    if default_slices and not default_is_used:
        message = f"{MIG} applies to no instance group"
        hint = "remove it, or add a group of KIND_GPU that names no slices in 'profile'"
        raise ConfigError(message, ("parameters", MIG), hint)
    if exclusive and not any(request.slices for request in placement_requests):
        message = f"{MIG_EXCLUSIVE} reserves a model's MIG slices, and this one names none"
        hint = f'name them in the parameter {MIG}, such as "1g.10gb:2"'
        raise ConfigError(message, ("parameters", MIG_EXCLUSIVE), hint)
    return tuple(placement_requests)


def _kind(index: int, group: Config, kind: str, backend: str) -> str:
    if backend == "tensorrt":
        if kind not in ("AUTO", "GPU"):
            message = f"TensorRT runs each instance on one GPU, so it cannot have KIND_{kind}"
            raise ConfigError(message, ("instance_group", index, "kind"), "use kind: KIND_GPU")
        return "GPU"
    if backend == "tensorrtllm" and kind == "CPU":
        return "MODEL"  # Triton's templates say KIND_CPU, and mean that the engine chooses.
    if kind == "CPU" and group["gpus"]:
        hint = "remove 'gpus', or use kind: KIND_GPU"
        raise ConfigError("a group of KIND_CPU names GPUs", ("instance_group", index, "gpus"), hint)
    return kind


def _profiles(
    index: int, group: Config, kind: str, backend: str
) -> tuple[tuple[SliceChoice, ...], tuple[str, ...]]:
    """The MIG slices in a group's `profile`, and the rest, which are TensorRT's."""
    field = ("instance_group", index, "profile")
    slices = [name for name in group["profile"] if names_slice(name)]
    profiles = tuple(name for name in group["profile"] if name not in slices)
    if profiles and backend != "tensorrt":
        message = f"only TensorRT models have optimisation profiles, such as {profiles[0]!r}"
        raise ConfigError(message, field, 'remove it; a MIG slice is written as "MIG-3g.40gb"')
    if slices and kind == "CPU":
        hint = "remove 'profile', or use kind: KIND_GPU"
        raise ConfigError("a group of KIND_CPU names MIG slices", field, hint)
    try:
        return _choices(slices), profiles
    except ValueError as hint:
        raise ConfigError("'profile' names MIG slices wrongly", field, str(hint)) from None


def _choices(entries: Sequence[str]) -> tuple[SliceChoice, ...]:
    """Parse entries such as "1g.10gb:2" or a UUID. Raises `ValueError` with a hint."""
    choices: dict[str, SliceChoice] = {}
    for entry in entries:
        name, colon, count = (part.strip() for part in entry.partition(":"))
        if colon and not re.fullmatch(r"[1-9][0-9]{0,3}", count):
            raise ValueError('after a colon, give a number of slices from 1, as in "1g.10gb:2"')
        if usual := _USUAL_UUID.fullmatch(name):
            name = f"MIG-{usual[1].lower()}"
        if _UUID.fullmatch(name):
            if count not in ("", "1"):
                raise ValueError("a UUID is one slice; for more instances on it, raise 'count'")
        elif profile := _PROFILE.fullmatch(name):
            name = profile[1].lower()
        else:
            raise ValueError(
                'name each slice by its profile, such as "MIG-1g.10gb", or by its whole UUID, '
                "as `shoal gpus` shows them"
            )
        if name in choices:
            raise ValueError(f'name {name} only once; two of a profile are written "1g.10gb:2"')
        choices[name] = SliceChoice(name, int(count or 0))
    return tuple(choices.values())


def _no_gpu_reason(backend: str) -> str | None:
    """Why the backend's library cannot use a GPU as it is installed, or None if it can.

    This reads the packages' metadata, because only a worker may import them.
    """
    if backend == "onnxruntime" and _installed("onnxruntime") and not _installed("onnxruntime-gpu"):
        return (
            "ONNX Runtime is installed for the CPU only (for GPUs, uninstall onnxruntime, "
            "then install Shoal's extra `gpu`)"
        )
    if backend == "pytorch" and (torch := _installed("torch")) and "+cpu" in torch.version:
        return f"torch {torch.version} is built for the CPU only (for GPUs, install a CUDA build)"
    if backend == "tensorflow" and _installed("tensorflow-cpu") and not _installed("tensorflow"):
        return "TensorFlow is installed for the CPU only (for GPUs, use tensorflow[and-cuda])"
    return None


def _installed(package: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return None
