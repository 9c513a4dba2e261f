"""`shoal init`: write a starter model repository."""

import argparse
import json
import shlex
from collections.abc import Iterator, Sequence
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from shoal.errors import ShoalError

_REQUEST = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": ["Hi, you"]}]}
_NEXT_STEPS = """
Serve it:
  shoal serve --model-repository={directory} --http-address=127.0.0.1

Then, from another terminal:
  curl 127.0.0.1:8000/v2/models/slugify/infer -d '{request}'"""


def run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    parser.description = (
        "Write a model repository with one ONNX model and one Python model. "
        "Files that already exist are left as they are."
    )
    parser.add_argument("directory", type=Path, metavar="DIR", help="created if it does not exist")
    parser.add_argument("--quiet", action="store_true", help="print nothing but errors")
    arguments = parser.parse_args(argv)

    outcomes = [
        f"{_write_if_absent(path, content):>9}  {path}"
        for path, content in _walk(files("shoal.cli") / "starter", arguments.directory)
    ]
    if not arguments.quiet:
        directory = shlex.quote(str(arguments.directory))
        print(*outcomes, sep="\n")
        print(_NEXT_STEPS.format(directory=directory, request=json.dumps(_REQUEST)))
    return 0


def _walk(folder: Traversable, destination: Path) -> Iterator[tuple[Path, bytes]]:
    """Yield the destination and the content of each file under a packaged folder."""
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_file():
            yield destination / entry.name, entry.read_bytes()
        elif entry.name != "__pycache__":  # pip compiles every Python file that it installs.
            yield from _walk(entry, destination / entry.name)


def _write_if_absent(path: Path, content: bytes) -> str:
    """Write a file unless it exists. Returns "created", "unchanged" or "kept"."""
    try:
        if path.is_file():
            return "unchanged" if path.read_bytes() == content else "kept"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
    except OSError as error:
        raise ShoalError(f"cannot write {path}: {error.strerror}") from None
    return "created"
