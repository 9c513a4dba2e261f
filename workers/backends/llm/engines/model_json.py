"""Reads `model.json`, which names the model to load and holds the engine's own options.

The options become flags on the engine's command line, so the engine checks their values.
"""

import json
import math
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Final

from shoal.config.files import confined_path, read_text
from shoal.config.model import Config, InstanceSpec
from shoal.config.repository.runtimes import ENVIRONMENT_KEY
from shoal.errors import ConfigError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.llm.process.connection import Json
from shoal.workers.backends.options import OptionReader

MAX_FILE_BYTES: Final = 1 << 20
MODEL_PATH: Final = "gpt_model_path"
_OPTION: Final = re.compile(r"[a-z][a-z0-9_]*")


def read_options(context: Context, config: Config, reserved: Collection[str]) -> Json:
    """Return the options in model.json, with underscores for the dashes in their names.

    `reserved` names the options that the worker sets itself, which the file may not.
    """
    name = config["default_model_filename"] or "model.json"
    written = read_object(context, name) or {}
    options = {key.replace("-", "_"): value for key, value in written.items() if value is not None}
    for key in options:
        if not _OPTION.fullmatch(key):
            hint = "name each as the engine does, without dashes in front"
            raise ConfigError(f"{context.version}/{name} has the option {key!r}", hint=hint)
        if key in reserved:
            message = f"{context.version}/{name} sets {key!r}, which is the server's to decide"
            raise ConfigError(message, hint="remove it")
    return options


def read_object(context: Context, name: str) -> Json | None:
    """Return the JSON object in a file of the version's folder, or None if it is missing."""
    shown, field = f"{context.version}/{name}", ("default_model_filename",)
    path = confined_path(context.directory, str(context.version), name, field)
    if not os.path.lexists(path):
        return None
    try:
        document = json.loads(read_text(path, MAX_FILE_BYTES))
    except OSError as error:
        raise ConfigError(f"cannot read {shown}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{shown} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{shown} is not a JSON object", hint='write {"model": "NAME"}')
    return document


def take_model(options: Json, context: Context, reader: OptionReader) -> str:
    """Return the model's name or path, and remove it from `options`.

    It comes from model.json or from the parameter `gpt_model_path`. With neither, the version's
    folder is the model, if it has a config.json.
    """
    named, path = options.pop("model", ""), reader.parameter(MODEL_PATH, str)
    if named and path:
        message = f"both model.json and {MODEL_PATH} name a model"
        raise ConfigError(message, ("parameters", MODEL_PATH), "remove one of them")
    model = named or path
    if not model and (context.version_directory / "config.json").exists():
        return str(context.version_directory)
    if not isinstance(model, str) or not model or model.startswith("-") or "\0" in model:
        raise ConfigError(
            f"{model!r} is not a model's name or path" if model else "no model is named",
            hint=f'write {{"model": "NAME OR PATH"}} in {context.version}/model.json, '
            f"or set the parameter {MODEL_PATH}",
        )
    return resolve_path(model, context)


def resolve_path(name: str, context: Context) -> str:
    """Return the path of `name` in the version's or the model's folder, or else `name` itself."""
    name = name.replace("$$TRITON_MODEL_DIRECTORY", str(context.directory))
    paths = (Path(folder, name) for folder in (context.version_directory, context.directory))
    return next((str(path) for path in paths if os.path.exists(path)), name)  # noqa: PTH110


def option_reader(context: Context, config: Config) -> OptionReader:
    """Return a reader for which a `${...}` left over from one of Triton's templates is not set."""
    filled = {
        key: value
        for key, value in config["parameters"].items()
        if not value.get("string_value", "").lstrip().startswith("${")
    }
    return OptionReader(context, config | {"parameters": filled})


def warn_of_other_parameters(reader: OptionReader) -> None:
    reader.parameter(ENVIRONMENT_KEY, str)  # `EngineBackend` uses it, for every engine.
    reader.ignore_unread("an engine's options go in model.json")


def as_flag(value: object) -> bool | None:
    """Return the value of an option that is a flag with no argument, or None for any other.

    Triton's own samples put true and false in quotes. The other spellings of `options.boolean` do
    not count, because "1" or "off" may be an argument that must reach the engine as written.
    """
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower())
    return value if isinstance(value, bool) else None


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def with_ranks(options: Json, sizes: Sequence[str], instance: InstanceSpec, config: Config) -> Json:
    """Fit the engine's parallelism to the GPUs of the instance, or raise `ConfigError`.

    `sizes` names the options whose product is the number of ranks, with tensor parallelism first.
    If the instance group lists more GPUs than that and the first is not set, it is set to use them.
    """
    written = {key: options[key] for key in sizes if key in options}
    for key, size in written.items():
        if not str(size).isdecimal() or not int(size):
            raise ConfigError(f"{key} cannot be {size!r}", hint="give a whole number from 1")
    gpus, ranks = len(instance.devices), math.prod(map(int, written.values()))
    if 0 < gpus < ranks:
        raise ConfigError(
            f"{' x '.join(written)} asks for {ranks} GPUs, and the instance has {gpus}",
            ("instance_group",),
            f"list {ranks} in 'gpus', or use kind: KIND_MODEL",
        )
    listed = any(
        len(group["gpus"]) > 1 and instance.name.rpartition("_")[0] == group["name"]
        for group in config["instance_group"]
    )
    if listed and sizes[0] not in written and gpus > ranks:
        return options | {sizes[0]: gpus // ranks}
    return options
