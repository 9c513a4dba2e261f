"""`model.json`: the model that an engine is to load, and the engine's own options."""

import json
import logging
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Final

from shoal.config.files import confined_path, read_text
from shoal.config.model import Config
from shoal.config.repository.runtimes import ENVIRONMENT_KEY
from shoal.config.sections.parameters import read_parameter
from shoal.errors import ConfigError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.llm.description import Json

logger = logging.getLogger(__name__)

MAX_FILE_BYTES: Final = 1 << 20
MODEL_PATH: Final = "gpt_model_path"
_OPTION: Final = re.compile(r"[a-z][a-z0-9_]*")


def read_options(context: Context, config: Config, reserved: Collection[str]) -> Json:
    """With underscores in their names. `reserved` are those that the worker must set itself."""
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
    """The JSON object in a file of the version's folder, if there is such a file."""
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


def take_model(options: Json, context: Context, config: Config) -> str:
    """Remove the model's name or path from `options`, or else find it elsewhere."""
    named, path = options.pop("model", ""), parameter(config, MODEL_PATH)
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
    return located(model, context)


def located(name: str, context: Context) -> str:
    """A path, if `name` is one from the version's folder or the model's. Otherwise `name`."""
    name = name.replace("$$TRITON_MODEL_DIRECTORY", str(context.directory))
    paths = (Path(folder, name) for folder in (context.version_directory, context.directory))
    return next((str(path) for path in paths if os.path.exists(path)), name)  # noqa: PTH110


def parameter(config: Config, key: str) -> str:
    """Empty if it is not set, or is still a placeholder from one of Triton's templates."""
    text = read_parameter(config, key, str) or ""
    return "" if text.startswith("${") else text


def warn_of_other_parameters(config: Config, used: Collection[str] = ()) -> None:
    for key in config["parameters"]:
        known = key in (MODEL_PATH, ENVIRONMENT_KEY, *used) or key.startswith("shoal.")
        if not known and parameter(config, key):
            logger.warning("parameter %r is ignored: an engine's options go in model.json", key)


def as_switch(value: object) -> bool | None:
    """Triton's own samples put true and false in quotes."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower())
    return value if isinstance(value, bool) else None


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
