"""The marked models, and their files for a given release."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

from bench.soak.releases import onnx_file

Files = dict[str, bytes]  # By their paths in the repository.

FIRST_RELEASE = 1
PYTHON_MARKS = 3  # From the code, the late import and the data file.

_TEMPLATES = Path(__file__).resolve().parent / "models"
_BREAKAGES = {  # By the file's name. Each makes the load fail.
    "config.pbtxt": lambda content: content + b"input [",
    "model.py": lambda content: content + b"raise RuntimeError('broken on purpose')\n",
    onnx_file.WEIGHTS_FILE: lambda content: content[: len(content) // 2],
}


@dataclass(frozen=True)
class Group:
    """Models that are always deployed together, with the same number in all of their files."""

    python_model: str
    onnx_model: str | None = None

    @property
    def models(self) -> list[str]:
        return [model for model in (self.python_model, self.onnx_model) if model]

    def files(self, release: int) -> Files:
        """Each file has the same size in every release."""
        mark = b"%06d" % release
        python, onnx = self.python_model, self.onnx_model
        files = {
            f"{python}/config.pbtxt": _template("marked_python/config.pbtxt"),
            f"{python}/1/model.py": _template("marked_python/1/model.py").replace(b"000000", mark),
            f"{python}/1/late_module.py": b'MARK = "%s"\n' % mark,
            f"{python}/mark.txt": mark,
        }
        if onnx:
            files[f"{onnx}/config.pbtxt"] = _template("marked_onnx/config.pbtxt")
            files[f"{onnx}/1/model.onnx"] = onnx_file.model()
            files[f"{onnx}/1/{onnx_file.WEIGHTS_FILE}"] = onnx_file.weights(release)
        return files

    def broken_files(self, release: int, random: Random) -> Files:
        """One file is broken. In a pair, the other model would load, and must not serve."""
        files = self.files(release)
        path = random.choice([path for path in files if Path(path).name in _BREAKAGES])
        return files | {path: _BREAKAGES[Path(path).name](files[path])}


ALONE = Group("marked_alone")
PAIR = Group("marked_python", "marked_onnx")
GROUPS = (ALONE, PAIR)

# Each model that clients ask: the group whose marks it answers with, and in which outputs.
MODELS = {
    "marked_alone": (ALONE, ("python_marks",)),
    "marked_python": (PAIR, ("python_marks",)),
    "marked_onnx": (PAIR, ("onnx_marks",)),
    "marked_ensemble": (PAIR, ("python_marks", "onnx_marks")),
    "marked_caller": (PAIR, ("python_marks", "onnx_marks")),
}


def unchanging_files() -> Files:
    """The ensemble and the caller that tie the pair together."""
    paths = (
        "marked_ensemble/config.pbtxt",
        "marked_caller/config.pbtxt",
        "marked_caller/1/model.py",
    )
    return {path: _template(path) for path in paths}


def _template(path: str) -> bytes:
    return (_TEMPLATES / path).read_bytes()
