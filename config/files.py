"""Reads text files that people write, and keeps a configuration's paths in its model's folder."""

import codecs
import json
import os
import posixpath
import stat
from pathlib import Path

from shoal.errors import ConfigError, FieldPath

_STRAY_BYTES = "shoal.windows-1252"  # The name under which the error handler below is registered.
# From the surrogate that escapes each byte to that byte's character. Latin-1 fills five gaps.
_WINDOWS_1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte)
    for byte in range(0x80, 0x100)
}


def _read_as_windows_1252(error: UnicodeError) -> tuple[str | bytes, int]:
    """Read the bytes that are not valid UTF-8 as Windows and Latin-1 editors meant them.

    Valid UTF-8 around them is kept, because a file edited on two systems can hold both encodings.
    Libraries that guess one encoding for a whole file garble such files, and short ones.
    """
    if not isinstance(error, UnicodeDecodeError) or error.encoding != "utf-8":
        return codecs.replace_errors(error)
    # PERF: decode all the rest at once, since a call for each bad byte is slow on a binary file.
    rest = error.object[error.start :].decode("utf-8", "surrogateescape")
    return rest.translate(_WINDOWS_1252), len(error.object)


codecs.register_error(_STRAY_BYTES, _read_as_windows_1252)


def config_file(directory: Path, config_name: str) -> str | None:
    """The path of the configuration to use, relative to the model's folder, if there is one."""
    candidates = [f"configs/{config_name}.pbtxt"] if config_name else []
    for file in (*candidates, "config.pbtxt"):
        # A dangling link counts, so that it is reported as an unreadable configuration.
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
    # JSON's rule for telling UTF-8, -16 and -32 apart suits any text that has a byte-order mark or
    # starts in ASCII. A file that was converted between them may have a second mark.
    text = data.decode(json.detect_encoding(data), _STRAY_BYTES)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def confined_path(directory: Path, folder: str, name: str, field: FieldPath) -> Path:
    """The path of the file `name` in the subfolder `folder` of the model's `directory`.

    Raises `ConfigError`, pointing at `field`, if the name leads out of the model's folder. The
    repository's owner may link to files elsewhere, but a configuration may not name them, because
    it can come over the network.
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
