"""Which file of a version an instance loads: the default, or the one for its kind of GPU."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from shoal.config.files import confined_path
from shoal.config.model import Config, InstanceSpec
from shoal.config.sections.platforms import PYTHON_RUNTIME
from shoal.errors import ConfigError

_DEFAULT = "default_model_filename"
_BY_CAPABILITY = "cc_model_filenames"
# Other backends decide for themselves whether they need a file.
_BUILT_IN_BACKENDS = ("onnxruntime", "python")


def model_filenames(config: Config) -> list[str]:
    """Every model file that the configuration names, each once, with the default first."""
    return list(dict.fromkeys([config[_DEFAULT], *config[_BY_CAPABILITY].values()]))


def present_filenames(config: Config, version_directory: Path) -> list[str]:
    """The `model_filenames` that exist in a version's folder, or the default if none does."""
    present = [name for name in model_filenames(config) if (version_directory / name).exists()]
    return present or [config[_DEFAULT]]


def check_model_files(
    directory: Path, config: Config, versions: Sequence[int]
) -> Iterator[ConfigError]:
    """Yield a warning for each missing file, and raise `ConfigError` if a version has none.

    A missing file is only a warning because a machine needs just the files for its own GPUs.
    """
    for capability, name in config[_BY_CAPABILITY].items():
        field = (_BY_CAPABILITY, capability)
        if not name:
            raise ConfigError(f"no file is named for {capability!r}", field, "give it a 'value'")
        if not re.fullmatch(r"[1-9][0-9]?\.[0-9]", capability):
            message = f"no GPU has the compute capability {capability!r}"
            yield ConfigError(message, field, 'write it as `shoal gpus` does, such as "8.0"')

    needs_file = config["backend"] in _BUILT_IN_BACKENDS and config["runtime"] != PYTHON_RUNTIME
    for version in versions:
        found = confined_path(directory, str(version), config[_DEFAULT], (_DEFAULT,)).exists()
        for capability, name in config[_BY_CAPABILITY].items():
            field = (_BY_CAPABILITY, capability)
            if confined_path(directory, str(version), name, field).exists():
                found = True
            else:
                hint = f"the model will not load on a GPU of compute capability {capability}"
                yield ConfigError(f"model file missing: {version}/{name}", field, hint)
        if needs_file and not found:
            message = f"model file missing: {version}/{config[_DEFAULT]}"
            raise ConfigError(message, (_DEFAULT,), f"add it, or give its name in {_DEFAULT}")


def with_own_file(config: Config, instance: InstanceSpec, version_directory: Path) -> Config:
    """`config`, with the file that `instance` is to load as its default.

    As in Triton, only an instance of KIND_GPU chooses its file by compute capability.
    """
    if not (names := config.get(_BY_CAPABILITY)):
        return config
    capability = instance.devices[0].capability if instance.devices else ""
    if instance.kind == "GPU" and capability in names:
        name, field = names[capability], (_BY_CAPABILITY, capability)
        why, hint = f"compute capability {capability}", "add it"
    else:
        name, field = config[_DEFAULT], (_BY_CAPABILITY, next(iter(names)))
        by_device = instance.kind == "GPU" and capability
        place = f"compute capability {capability}" if by_device else f"KIND_{instance.kind}"
        why = f"{place}, which {_BY_CAPABILITY} does not cover"
        hint = f"add it, or list a file for {capability!r}" if by_device else "add it"
    if not (version_directory / name).exists():
        message = f"model file missing: {version_directory.name}/{name}, for {why}"
        raise ConfigError(message, field, hint)
    return config | {_DEFAULT: name}
