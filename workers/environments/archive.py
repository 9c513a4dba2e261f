"""Extracts a tar archive without writing outside its folder, or filling the disk.

A symbolic link may point anywhere, as a virtual environment's `bin/python` does. No link is ever
followed: links are made last, and never inside one another. `tarfile`'s own filters would refuse
such links, and early releases of Python 3.11 lack those filters.
"""

import lzma
import os
import shutil
import stat
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Final

from shoal.errors import ShoalError, quote
from shoal.workers.environments.headers import BoundedMember, members

MAX_MEMBERS: Final = 1_000_000
MAX_BYTES: Final = 100 * 2**30
MAX_DEPTH: Final = 100
# Limits the names and targets of symbolic links, which are kept in memory until the end.
MAX_LINKS_BYTES: Final = 64 * 2**20
SPARE_BYTES: Final = 64 * 2**20  # The disk space that extraction leaves free.

_TAIL_BYTES: Final = 2**20


def extract(file: BinaryIO, folder: Path) -> None:
    """Unpack `file`, compressed or not, into the empty `folder`. Raises `ShoalError`."""
    try:
        with tarfile.open(fileobj=file, tarinfo=BoundedMember) as archive:
            _extract(archive, folder.resolve())
            archive.fileobj.read(_TAIL_BYTES)  # A compressed stream is verified at its end.
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError):
        kinds = "plain or compressed with gzip, bzip2 or xz"
        raise ShoalError(f"it is not a complete tar archive, {kinds}") from None
    except (ValueError, OverflowError):
        raise ShoalError("one of its members has a name or a time that no file can have") from None
    except OSError as error:
        raise ShoalError(f"it cannot be unpacked: {error.strerror or error}") from None


def _extract(archive: tarfile.TarFile, root: Path) -> None:
    # The keys are strings, because a `Path` takes several times the memory.
    links: dict[str, str] = {}
    total_bytes = links_bytes = 0
    for count, member in enumerate(members(archive), start=1):
        total_bytes += member.size
        _check_limits(count, total_bytes, member.size, root)
        path = _inside(root, member.name)
        (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if member.issym():
            links[str(path.relative_to(root))] = member.linkname
            links_bytes += len(os.fsencode(member.name + member.linkname))
            if links_bytes > MAX_LINKS_BYTES:
                limit = f"{MAX_LINKS_BYTES >> 20} MiB of symbolic links"
                raise ShoalError(f"it holds more than {limit}; unpack it, and name the folder")
        elif member.islnk():
            path.unlink(missing_ok=True)
            path.hardlink_to(_inside(root, member.linkname))
        elif member.isfile():
            _write(archive, member, path)
        elif not member.isdir():
            raise ShoalError(f"its member {quote(member.name)} is not a file, a folder or a link")

    # Every member's parents are real folders by now, so a link with members under it fails here.
    for name, target in links.items():
        try:
            (root / name).symlink_to(target)
        except FileExistsError:
            message = f"its member {quote(name)} is both a link and a file or folder"
            raise ShoalError(message) from None


def _inside(root: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ShoalError(f"it names {quote(name)}, which is outside the archive")
    if len(path.parts) > MAX_DEPTH:
        raise ShoalError(f"its folders are nested more than {MAX_DEPTH} deep")
    return root / path


def _check_limits(count: int, total_bytes: int, next_bytes: int, root: Path) -> None:
    if count > MAX_MEMBERS or total_bytes > MAX_BYTES or next_bytes < 0:
        limits = f"{MAX_MEMBERS} files or {MAX_BYTES >> 30} GiB"
        raise ShoalError(f"it holds more than {limits}; unpack it, and name the folder")
    if next_bytes + SPARE_BYTES > shutil.disk_usage(root).free:
        raise ShoalError("there is no room to unpack it; free some, or set --environment-dir")


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    content = archive.extractfile(member)
    assert content is not None
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        shutil.copyfileobj(content, file)
    path.chmod(0o700 if member.mode & stat.S_IXUSR else 0o600)
    # With a new time, every cached .pyc would be stale.
    os.utime(path, (member.mtime, member.mtime))
