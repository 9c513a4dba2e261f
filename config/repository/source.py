"""Reads one model's folder into a `ModelSource`."""

import json
from pathlib import Path

from shoal.config.files import config_file, confined_path, read_text
from shoal.config.model import BrokenModel, Config, ConfigText, ModelSource
from shoal.config.pbtxt import parse
from shoal.config.pbtxt.defaults import BATCHING_IS_OFF, with_defaults
from shoal.config.pbtxt.diagnostics import explain, summarize
from shoal.config.pbtxt.outline import outline
from shoal.config.placement.instances import instance_specs
from shoal.config.placement.requests import read_placement_requests, written_kinds
from shoal.config.repository.data_files import check_data_files
from shoal.config.repository.model_files import check_model_files
from shoal.config.repository.runtimes import backend_file, environment_path, environment_warnings
from shoal.config.repository.versions import config_fingerprint, served_versions
from shoal.config.sections.batching import batching_warnings
from shoal.config.sections.metrics import metric_warnings
from shoal.config.sections.model_options import read_options, with_served_traffic
from shoal.config.sections.platforms import (
    PYTHON_RUNTIME,
    backend_of,
    needs_no_files,
    runs_python,
    with_backend,
)
from shoal.config.sections.response_cache import cache_warnings
from shoal.config.sections.sequences import sequence_warnings
from shoal.config.sections.spec import build_spec, check_written
from shoal.config.sections.steps import is_ensemble, step_specs, unused_tensor_warnings
from shoal.config.sections.support import ignored_fields
from shoal.config.sections.warmup import warmup_warnings
from shoal.errors import ConfigError

MAX_LABELS_BYTES = 16 * 2**20
MAX_WARNINGS = 100


def read_source(
    name: str,
    directory: Path,
    *,
    shown_as: Path,
    config_name: str = "",
    config_json: str = "",
    auto_complete: bool = True,
    backend_directory: str = "",
) -> ModelSource | BrokenModel:
    """Read the model in `directory`, which errors and warnings call `shown_as`.

    `config_json`, if given, replaces the model's configuration file. The fingerprints cover only
    the configuration: the release store adds the files to them later.
    """
    origin = ConfigText(str(shown_as))
    try:
        if config_json:
            origin = ConfigText(f"{shown_as} (configuration in the load request)")
            config = parse.parse_json(config_json)
        elif file := config_file(directory, config_name):
            origin = ConfigText(str(shown_as / file))  # Names the file if it cannot be read.
            origin = ConfigText(origin.path, parse.read_config_text(directory / file))
            config = parse.parse_text(origin.text)
        elif auto_complete:
            config = {}
        else:
            hint = "write one, or leave out --disable-auto-complete-config"
            raise ConfigError("there is no config.pbtxt", hint=hint)
        has_explicit_zero = config.get("max_batch_size") == 0 and _has_batch_size(
            origin.text, config_json
        )
        return _source(
            name, directory.absolute(), config, origin, backend_directory, has_explicit_zero
        )
    except ConfigError as error:
        return BrokenModel(name, explain(error, origin))
    except OSError as error:
        return BrokenModel(name, f"{shown_as}: cannot read the model's files: {error.strerror}")


def _has_batch_size(text: str, config_json: str) -> bool:
    """Whether `max_batch_size` is written at all. Once parsed, an absent value reads as 0."""
    if config_json:
        document = json.loads(config_json)
        return any(document.get(key) is not None for key in ("max_batch_size", "maxBatchSize"))
    return bool(outline(text).root.named("max_batch_size"))


def _source(
    name: str,
    directory: Path,
    config: Config,
    origin: ConfigText,
    backend_directory: str,
    has_explicit_zero: bool,
) -> ModelSource:
    if config.get("name") not in (None, "", name):
        message = f"the model is called {config['name']!r}, and its folder {name!r}"
        raise ConfigError(message, ("name",), "remove 'name', or make the two the same")
    kinds = written_kinds(config)
    config = with_defaults(config | {"name": name})

    warnings = list(parse.text_warnings(origin.text))
    versions = served_versions(directory, config, warnings)
    newest = directory / str(versions[-1])
    files = [] if needs_no_files(config) else [path.name for path in newest.iterdir()]
    config = with_backend(config, files)
    if backend_code := backend_file(config, backend_directory):
        config["runtime"] = PYTHON_RUNTIME
    environment = environment_path(config, directory)
    check_written(config)
    if is_ensemble(config):
        # No backend completes an ensemble's configuration, so check all of it now.
        build_spec(config, {})
    else:
        warnings += check_model_files(directory, config, versions)
    check_data_files(directory, config)
    warnings += [*ignored_fields(config), *warmup_warnings(config), *unused_tensor_warnings(config)]
    options = with_served_traffic(read_options(config), versions, directory, warnings)
    warnings += [
        *batching_warnings(config, options),
        *sequence_warnings(config),
        *cache_warnings(config),
        *environment_warnings(config),
        *metric_warnings(config),
    ]

    # A Python model completes its configuration by its own code, which knows what it can take.
    is_python = config["backend"] == "python" or backend_code is not None
    if has_explicit_zero and not (is_ensemble(config) or is_python):
        config[BATCHING_IS_OFF] = True

    labels = _labels(directory, config)
    return ModelSource(
        name=name,
        directory=str(directory),
        backend=backend_of(config),
        config=config,
        fingerprints=dict.fromkeys(versions, config_fingerprint(config, labels)),
        instances=instance_specs(config),
        options=options,
        labels=labels,
        origin=origin,
        warnings=tuple(dict.fromkeys(summarize(each, origin) for each in warnings[:MAX_WARNINGS])),
        uses=tuple(dict.fromkeys(step.model for step in step_specs(config))),
        # For a language model, only the engine runs in the environment, and its worker does not.
        environment=str(environment or "") if runs_python(config) else "",
        backend_file=str(backend_code or ""),
        placement_requests=read_placement_requests(config, kinds),
    )


def _labels(directory: Path, config: Config) -> dict[str, tuple[str, ...]]:
    labels = {}
    for index, output in enumerate(config["output"]):
        if not (filename := output["label_filename"]):
            continue
        field = ("output", index, "label_filename")
        try:
            text = read_text(confined_path(directory, "", filename, field), MAX_LABELS_BYTES)
        except OSError as error:
            message = f"cannot read the labels in {filename!r}: {error.strerror}"
            hint = "it should be a text file beside config.pbtxt, with one label a line"
            raise ConfigError(message, field, hint) from None
        # Spaces are kept, as in Triton, because in an alphabet a space is a label.
        lines = text.rstrip("\n")
        labels[output["name"]] = tuple(lines.split("\n")) if lines else ()
    return labels
