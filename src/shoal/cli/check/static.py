"""Finds the errors that a model's files show. It runs no model's code, and prints nothing."""

import ast
import os
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from shoal.cli.check.ensembles import CheckedModel, ensemble_errors
from shoal.config.model import (
    ANY_SIZE,
    ENSEMBLE,
    BrokenModel,
    Config,
    ConfigText,
    ModelSource,
    ModelSpec,
)
from shoal.config.pbtxt import parse
from shoal.config.pbtxt.diagnostics import explain, summarize
from shoal.config.placement.assign import place_without_server
from shoal.config.repository.model_files import present_filenames
from shoal.config.repository.runtimes import ENVIRONMENT_FIELD
from shoal.config.repository.scan import Repository
from shoal.config.repository.source import read_source
from shoal.config.repository.versions import is_version
from shoal.config.sections.spec import build_spec
from shoal.errors import ConfigError, ShoalError
from shoal.workers.backends import Backend, Context, backend_for
from shoal.workers.environments.interpreter import find_python
from shoal.workers.environments.store import is_unpacked

_PYTHON_MODEL_CLASS = "TritonPythonModel"


class Findings(Struct):
    """The errors, warnings and notes for one file or one model."""

    subject: Path  # The file, or the model's folder.
    errors: list[str] = []
    warnings: list[str] = []
    notes: list[str] = []  # What could not be checked.
    skip_reason: str | None = None  # Why this folder of a repository is not a model.
    name: str = ""  # The model's name. Empty for a single file.
    in_repository: bool = False  # Whether its whole repository is being checked.
    origin: ConfigText = ConfigText()  # The configuration's text, for line numbers in errors.
    specs: dict[int, ModelSpec | None] = {}  # See `CheckedModel.specs`.
    steps: tuple[str, ...] = ()  # The models that it runs, if it is an ensemble.


class ReadingOptions(Struct, frozen=True):
    """The server's flags that change how a model is read."""

    config_name: str
    auto_complete: bool
    backend_directory: str


def check_paths(paths: Iterable[Path], options: ReadingOptions) -> list[Findings]:
    """Check files, models and repositories. Returns findings for each file or model, in order."""
    found = [findings for path in paths for findings in _check(path, options)]
    _check_ensembles(found)
    return found


def _check(path: Path, options: ReadingOptions) -> Iterator[Findings]:
    try:
        if not path.exists():
            yield Findings(path, [f"{path}: there is no such file or folder"])
        elif not path.is_dir():
            yield _check_file(path)
        elif _is_model(path):
            yield _check_model(path, options)
        elif (contents := Repository([str(path)]).contents()).roots:
            for folder, reason in contents.skipped.items():
                yield Findings(path / folder.name, skip_reason=reason)
            for name in contents.roots:
                yield replace(_check_model(path / name, options), in_repository=True)
        else:
            layout = "a repository holds MODEL/config.pbtxt and MODEL/VERSION/FILE"
            yield Findings(path, [f"{path}: there is no model here; {layout}"])
    except OSError as error:
        yield Findings(path, [f"{path}: {error.strerror}"])


def _is_model(folder: Path) -> bool:
    """Whether `folder` is one model rather than a repository.

    A numbered subfolder is a version, unless it has a configuration: a model may be called `1`.
    """
    return (folder / "config.pbtxt").exists() or any(
        is_version(path) and not (path / "config.pbtxt").exists() for path in folder.iterdir()
    )


def _check_file(path: Path) -> Findings:
    text = ""
    try:
        text = parse.read_config_text(path)
        parse.parse_text(text)
    except ConfigError as error:
        return Findings(path, [explain(error, ConfigText(str(path), text))])
    origin = ConfigText(str(path), text)
    return Findings(
        path, warnings=[summarize(warning, origin) for warning in parse.text_warnings(text)]
    )


def _check_model(folder: Path, options: ReadingOptions) -> Findings:
    name = Path(os.path.normpath(folder.absolute())).name
    source = read_source(
        name,
        folder,
        shown_as=folder,
        config_name=options.config_name,
        auto_complete=options.auto_complete,
        backend_directory=options.backend_directory,
    )
    if isinstance(source, BrokenModel):
        return Findings(folder, [source.reason], name=name)

    findings = Findings(folder, warnings=list(source.warnings), name=name, origin=source.origin)
    findings.steps = source.uses
    for version in source.fingerprints:
        version_folder = folder / str(version)
        try:
            for filename in reversed(present_filenames(source.config, version_folder)):
                local = place_without_server(source, filename)
                findings.specs[version] = _static_spec(local, version_folder, options.auto_complete)
        # A backend's library may raise anything, and the other models must still be checked.
        except Exception as error:
            description = _describe_error(error, source, version_folder)
            if description not in findings.errors:
                findings.errors.append(description)
    if not (findings.errors or source.backend == ENSEMBLE or backend_for(source).inspectable):
        findings.warnings += (
            summarize(each, source.origin) for each in _batch_dimension_warnings(source.config)
        )
    if not findings.errors:
        _add_gpu_notes(findings, source)
    return findings


def _add_gpu_notes(findings: Findings, source: ModelSource) -> None:
    """Note that a model's GPUs were not checked, and warn if its backend cannot use one.

    The check never looks at a GPU, so that it gives the same result on a machine that has none.
    """
    for index, (group, request) in enumerate(
        zip(source.config["instance_group"], source.placement_requests, strict=True)
    ):
        if (request.kind == "GPU" or request.slices or group["gpus"]) and not group["passive"]:
            findings.notes = [
                "not checked: that the GPUs which it asks for are there, and that it loads on them"
            ]
            if request.no_gpu_reason:
                warning = ConfigError(request.no_gpu_reason, ("instance_group", index))
                findings.warnings.append(summarize(warning, source.origin))
                return


def _check_ensembles(found: Sequence[Findings]) -> None:
    """Add the errors between each ensemble and its steps.

    An ensemble that was given without its repository is left out, since its steps are unknown.
    """
    by_name = {findings.name: findings for findings in found if findings.in_repository}
    models = {
        name: None if each.errors else CheckedModel(each.specs) for name, each in by_name.items()
    }
    for name, error in ensemble_errors(models):
        by_name[name].errors.append(explain(error, by_name[name].origin))


def _static_spec(
    source: ModelSource, version_folder: Path, auto_complete: bool
) -> ModelSpec | None:
    """The spec that this version would load with, or None if only running its code would tell.

    Raises the error that would fail its load.
    """
    if source.backend == ENSEMBLE:
        return build_spec(source.config, source.labels)
    backend = backend_for(source)
    if backend.inspectable:
        return _inspect_model_file(backend, source, int(version_folder.name), auto_complete)
    if source.environment:
        _check_environment(Path(source.environment))

    may_complete = True
    if source.backend_file or source.backend == "python":
        own_file = version_folder / source.config["default_model_filename"]
        try:
            may_complete = _may_complete_itself(_compile(Path(source.backend_file or own_file)))
        except SyntaxError:
            if not source.environment:  # An environment's Python may accept newer syntax.
                raise
    return None if auto_complete and may_complete else build_spec(source.config, source.labels)


def _describe_error(error: Exception, source: ModelSource, version_folder: Path) -> str:
    if isinstance(error, ConfigError):
        return explain(error, source.origin)
    if isinstance(error, ShoalError):
        return f"{version_folder}: {error.message}"
    if isinstance(error, SyntaxError):
        place = ":".join(str(part) for part in (error.filename, error.lineno, error.offset) if part)
        line = f"\n  | {error.text.rstrip()}\n  | {'^':>{error.offset or 1}}" if error.text else ""
        return f"{place or version_folder}: {error.msg}{line}"
    return f"{version_folder}: {type(error).__name__}: {error}"


def _inspect_model_file(
    backend_class: type[Backend], source: ModelSource, version: int, auto_complete: bool
) -> ModelSpec:
    """Have the backend read the model's file, and compare that with the configuration."""
    context = Context(source.name, version, Path(source.directory), source.instances[0], cores=1)
    config = deepcopy(source.config)  # The backend may change it, and other versions need it too.
    backend = backend_class(context, config)
    if auto_complete:
        config = backend.complete(config)
    spec = build_spec(config, source.labels)
    backend.verify(spec)
    return spec


def _check_environment(path: Path) -> None:
    """Check that an environment has a Python, without unpacking an archive or running anything."""
    try:
        if is_unpacked(path):
            find_python(path)
    except ShoalError as error:
        message = f"cannot use the environment {path}: {error.message}"
        raise ConfigError(message, ENVIRONMENT_FIELD) from None


def _compile(path: Path) -> ast.Module:
    """Find the syntax errors of a Python model, without running any of it."""
    module = ast.parse(path.read_bytes(), str(path))
    # Compiling finds errors that parsing does not, such as a `return` outside a function.
    compile(module, str(path), "exec", dont_inherit=True)
    imports_all = any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(module))
    if _PYTHON_MODEL_CLASS not in ast.dump(module) and not imports_all:
        raise ShoalError(f"{path.name} does not define the class {_PYTHON_MODEL_CLASS}")
    return module


def _may_complete_itself(module: ast.Module) -> bool:
    """Whether the model might fill in its own configuration with `auto_complete_config`.

    That can be ruled out only if its class is defined entirely in this file.
    """
    return "auto_complete_config" in ast.dump(module) or not any(
        isinstance(node, ast.ClassDef)
        and node.name == _PYTHON_MODEL_CLASS
        and not (node.bases or node.keywords or node.decorator_list)
        for node in module.body
    )


def _batch_dimension_warnings(config: Config) -> Iterator[ConfigError]:
    """Warn if every tensor starts with the same likely batch dimension, and has more after it.

    One such tensor proves nothing: a sequence of frames is rightly `[-1, 80]`. Nor do inputs such
    as `[-1, -1]`, which are how working configurations say "any matrix".
    """
    limit = config["max_batch_size"]
    inputs = [tensor["dims"] for tensor in config["input"]]
    shapes = inputs + [tensor["dims"] for tensor in config["output"]]
    if not limit or not inputs or any(len(dims) < 2 for dims in shapes):
        return
    if any(set(dims[1:]) == {ANY_SIZE} for dims in inputs):
        return
    first = inputs[0]
    if first[0] in (ANY_SIZE, 1, limit) and all(dims[0] == first[0] for dims in shapes):
        yield ConfigError(
            f"every tensor's dims start with {first[0]}, and max_batch_size adds a batch dimension "
            f"before that, so clients must send {[ANY_SIZE, *first]}",
            ("input", 0, "dims", 0),
            f"if the {first[0]} is the batch dimension, remove it or set max_batch_size: 0",
        )
