"""Makes the links that lead from a working folder to the real entries of the folders above a model.

The release store and the workers both make them. A symbolic link costs an inode, so each is made
once, in a pool, and every working folder gets a hard link to it. The pool only saves inodes: it may
be removed at any moment.

A working folder also links to the real files that models have written before. The store needs to
know whether a change to one is the model's doing, so a worker that writes through such a link
changes the link's own modification time.
"""

import hashlib
import os
import stat
from collections.abc import Collection
from contextlib import ExitStack, suppress
from os import lstat, readlink  # Not the wrappers that a worker installs later.
from pathlib import Path
from typing import Final

_UNWRITTEN_S: Final = 1_000_000_007  # Any time that no other link is likely to have.
_MAX_LINKS: Final = 40  # As in the kernel.


def pool_of(working_folder: str, original: str) -> str:
    """Where the links to the entries of the real folder `original` are kept, under their names."""
    area = Path(working_folder).parent.parent
    return f"{area}/tmp/links-{hashlib.sha256(os.fsencode(original)).hexdigest()[:32]}"


def add_links(names: Collection[str], stand_in: str, original: str, pool: str) -> None:
    """Link these entries of `original` in `stand_in`, unless it has them. Raises `OSError`."""
    if not names:
        return
    with ExitStack() as stack:
        folder, pooled = os.open(stand_in, os.O_PATH | os.O_DIRECTORY), None
        stack.callback(os.close, folder)
        with suppress(OSError):
            Path(pool).mkdir(0o700, exist_ok=True)
            stack.callback(os.close, pooled := os.open(pool, os.O_PATH | os.O_DIRECTORY))
        for name in names:
            target = f"{original.rstrip('/')}/{name}"
            with suppress(FileExistsError):
                if pooled is None or not _link_from_pool(name, target, pooled, folder):
                    os.symlink(target, name, dir_fd=folder)


def watch_link(link: str) -> None:
    os.utime(link, (_UNWRITTEN_S, _UNWRITTEN_S), follow_symlinks=False)


def note_write(path: str) -> None:
    """Call before writing to `path`, which may lead through a watched link."""
    with suppress(OSError, ValueError):  # Most often, it is no link.
        for _ in range(_MAX_LINKS):
            target = readlink(path)  # noqa: PTH115
            if lstat(path).st_mtime == _UNWRITTEN_S:
                os.utime(path, follow_symlinks=False)
            path = str(Path(path).parent / target)


def was_written_through(link: str) -> bool:
    with suppress(OSError):
        status = lstat(link)
        return stat.S_ISLNK(status.st_mode) and status.st_mtime != _UNWRITTEN_S
    return False


def _link_from_pool(name: str, target: str, pool: int, folder: int) -> bool:
    for _ in range(2):
        try:
            os.link(name, name, src_dir_fd=pool, dst_dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            with suppress(OSError):
                os.symlink(target, name, dir_fd=pool)
        except OSError:  # It has too many hard links, or can have none.
            return False
        else:
            return True
    return False
