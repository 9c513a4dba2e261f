"""Prepares a model's folder for `transformers serve`, so that each request can set its sampling.

That server decides once, from generation_config.json, whether it samples and which settings a
request may change. It silently ignores the others. So it is given a folder of links to the model's
files, with a generation_config.json that turns on all of the settings, or none.
"""

import json
import os
import re
from pathlib import Path
from typing import Final

from shoal.config.files import read_text
from shoal.errors import ConfigError, ShoalError
from shoal.workers.backends.llm.engines.model_json import MAX_FILE_BYTES
from shoal.workers.backends.llm.process.connection import Json
from shoal.workers.backends.llm.process.program import EngineProgram

_GENERATION_CONFIG: Final = "generation_config.json"
_NEUTRAL: Final = {"do_sample": False, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
# Any values but the neutral ones would do here, because each request brings its own.
_ADJUSTABLE: Final = {"do_sample": True, "temperature": 0.5, "top_k": 50, "top_p": 0.5}
_SMALL_FILES: Final = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")
_WEIGHTS: Final = ("model*.safetensors", "pytorch_model*.bin")  # In order of preference.


def find_checkpoint(model: str, revision: str, program: EngineProgram) -> Path:
    """Return the model's folder.

    A model on the Hugging Face hub is downloaded to its cache first.
    """
    if os.path.isdir(model):  # noqa: PTH112
        return Path(model).absolute()
    if model.startswith(("/", ".")):
        raise ConfigError(f"there is no folder {model!r}", hint="name a folder or a hub's model")
    name, _, tagged = model.partition("@")
    for weights in _WEIGHTS:
        patterns = [f"--include={pattern}" for pattern in (*_SMALL_FILES, weights)]
        arguments = ["download", name, f"--revision={revision or tagged or 'main'}", *patterns]
        text = program.sibling("hf").output_of([*arguments, "--exclude=*/*", "--quiet"])
        folder = Path(text.strip().rpartition("\n")[2])
        if any(folder.glob(weights)):
            return folder
    raise ShoalError(f"{model!r} has no weights called {' or '.join(_WEIGHTS)}")


def link_with_sampling(checkpoint: Path, linked: Path, sampling: bool) -> Json:
    """Create `linked`, the folder that the engine is given in place of `checkpoint`.

    Return the model's own sampling settings, which apply where a request gives none.
    """
    linked.mkdir()
    for path in checkpoint.iterdir():
        if path.name != _GENERATION_CONFIG:
            (linked / path.name).symlink_to(path)
    own = _generation_config(checkpoint)
    rest = {key: value for key, value in own.items() if key not in _NEUTRAL}
    (linked / _GENERATION_CONFIG).write_text(json.dumps(rest | (_ADJUSTABLE if sampling else {})))
    if not (sampling and own.get("do_sample")):
        return dict(_NEUTRAL)
    return _NEUTRAL | {key: own[key] for key in _NEUTRAL if own.get(key) is not None}


def template_mentions(checkpoint: Path, word: bytes) -> bool:
    """Return whether the chat template has `word`. It drops a field or role that it never names."""
    templates = [*checkpoint.glob("chat_template.*"), *checkpoint.glob("tokenizer_config.json")]
    return any(re.search(rb"\b%b\b" % word, path.read_bytes()) for path in templates)


def _generation_config(checkpoint: Path) -> Json:
    """Return the model's generation_config.json, or else the special tokens in config.json."""
    if (checkpoint / _GENERATION_CONFIG).exists():
        own = _read(checkpoint / _GENERATION_CONFIG)
        own.pop("_from_model_config", None)
        return own
    config = _read(checkpoint / "config.json")
    return {key: value for key, value in config.items() if key.endswith("_token_id")}


def _read(path: Path) -> Json:
    try:
        return dict(json.loads(read_text(path, MAX_FILE_BYTES)))
    except (OSError, TypeError, ValueError) as error:
        raise ShoalError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
