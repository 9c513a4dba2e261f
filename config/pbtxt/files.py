"""Reading the text files of a model, however they were saved, and only from its own folder."""

import codecs
import os
import posixpath
import stat
from pathlib import Path

from shoal.config.pbtxt.outline import FieldPath
from shoal.errors import ConfigError

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
# From the escape of a byte that is not UTF-8 to what Windows and Latin-1 editors mean by it.
_LEGACY_CHARACTERS = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte)
    for byte in range(0x80, 0x100)
}


def config_file(directory: Path, config_name: str) -> str | None:
    """The configuration that is in use, relative to the model's folder."""
    candidates = [f"configs/{config_name}.pbtxt"] if config_name else []
    for file in (*candidates, "config.pbtxt"):
        # A dangling link is a configuration that cannot be read, not a wish to go without one.
        if (directory / file).exists() or (directory / file).is_symlink():
            return file
    return None


def read_text(path: Path, limit_bytes: int) -> str:
    """The text of a file, with `\\n` for every line ending. Raises `OSError` with a `strerror`."""
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a named pipe would block.
        raise OSError(0, "Not a regular file")
    with path.open("rb") as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise OSError(0, f"Larger than the limit of {limit_bytes // 2**20} MiB")
    return _decode(data).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str:
    for encoding, marks in _MARKS.items():
        if data.startswith(marks):
            return data.decode(encoding, "replace")
    if data[:2].count(0) == 1:  # UTF-16 without a mark, whose first character is ASCII.
        return data.decode("utf-16-le" if data[0] else "utf-16-be", "replace")
    return data.decode("utf-8", "surrogateescape").translate(_LEGACY_CHARACTERS)


def confined(directory: Path, folder: str, name: str, field: FieldPath) -> Path:
    """The file that a configuration calls `name`, relative to `folder` of the model's `directory`.

    Whoever owns the repository may link to files elsewhere. A configuration, which can come over
    the network, may not name them.
    """
    relative = posixpath.join(folder, name)
    path = directory / relative
    escapes = "\0" in name or posixpath.normpath(relative).split("/")[0] in ("", "..")
    if not escapes and ".." in name.split("/"):
        # After a linked folder, `..` leads to the parent of the link's target.
        parent = path if path.name == ".." else path.parent
        escapes = not Path(os.path.realpath(parent)).is_relative_to(os.path.realpath(directory))
    if escapes:
        hint = "move the file, or a link to it, into the model's folder, and use a relative path"
        raise ConfigError(f"{name!r} is outside the model's folder", field, hint)
    return path
