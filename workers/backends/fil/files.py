"""Finds a forest's file, and opens it with the library that suits what it holds."""

import re
from pathlib import Path
from typing import Final

from shoal.config.files import read_text
from shoal.config.model import Config
from shoal.errors import Code, ShoalError
from shoal.workers.backends.fil.forests import (
    Forest,
    LightGbmForest,
    TreeliteForest,
    XgboostForest,
    cause_of,
)
from shoal.workers.backends.fil.options import FILENAMES, FilOptions
from shoal.workers.backends.interface import Context

_HEAD_BYTES: Final = 256
_NO_PICKLES: Final = (
    "Shoal does not load pickles, which can run code; save an XGBoost or LightGBM model with "
    "save_model, and one of scikit-learn's with "
    'treelite.sklearn.import_model(model).serialize("checkpoint.tl")'
)


def open_forest(context: Context, config: Config, options: FilOptions) -> Forest:
    path = _find(context, config["default_model_filename"], options.model_type)
    try:
        return _open(path, options.threads)
    except ShoalError:
        raise
    except (ValueError, OSError, LookupError) as error:
        raise ShoalError(f"cannot load {context.version}/{path.name}: {cause_of(error)}") from None


def _find(context: Context, filename: str, model_type: str | None) -> Path:
    names = [FILENAMES[model_type]] if model_type else list(FILENAMES.values())
    names = [filename] if filename else names
    folder = context.version_directory
    found = [name for name in names if (folder / name).is_file()]
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise ShoalError(f"version {context.version} has {' and '.join(found)}; set model_type")
    message = f"the model's folder has no file {' or '.join(f'{folder.name}/{n}' for n in names)}"
    if others := [kind for kind, name in FILENAMES.items() if (folder / name).is_file()]:
        message += f'; {FILENAMES[others[0]]} is there, for model_type "{others[0]}"'
    elif (folder / "model.pkl").is_file():
        message += f". {_NO_PICKLES}"
    raise ShoalError(message, Code.NOT_FOUND)


def _open(path: Path, threads: int) -> Forest:
    """Open the file as its content suggests.

    The name is no guide, because XGBoost's releases write different formats under the same name.
    """
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if re.match(rb"\{[LlIiU]", head):  # UBJSON, whose keys start with the type of their length.
        return XgboostForest(path.read_bytes(), threads)
    if re.match(rb"\x80[\x02-\x05]", head):  # A pickle.
        raise ValueError(_NO_PICKLES)
    # A checkpoint starts with the three numbers of Treelite's version.
    if re.match(rb"[\x01-\x09]\0\0\0.\0\0\0.\0\0\0", head, re.DOTALL):
        return TreeliteForest(path, threads)
    if re.search(rb"\0{7}(gbtree|dart)", head):
        return TreeliteForest(path, threads, is_old_xgboost=True)
    text = read_text(path, path.stat().st_size).lstrip()
    if text.startswith("{"):
        return XgboostForest(b"{" + text[1:].lstrip().encode(), threads)
    if text.startswith("tree"):
        return LightGbmForest(text, threads)
    raise ValueError("it is not an XGBoost model, a LightGBM model or a Treelite checkpoint")
