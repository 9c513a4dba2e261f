"""The symbolic links by which a path such as `../common` still works from a model's private copy.

A model runs in a working folder in the release store, below stand-ins for the folders that are
above it in the repository. Each stand-in holds links to the other entries of the real folder. The
store makes some of these links, and a worker makes the rest when its model may need them.

A symbolic link costs an inode, so each is made once, in a pool, and every stand-in gets a hard link
to it. The pool only saves inodes: it may be removed at any moment.

A working folder also links to the real files that models have written before. When such a file
changes, the store needs to know whether the model changed it. So the store gives the link a special
modification time (`watch_link`), and a worker resets that before it writes (`note_write`).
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
    """Return the pool for the links to the entries of the real folder `original`."""
    area = Path(working_folder).parent.parent
    return f"{area}/tmp/links-{hashlib.sha256(os.fsencode(original)).hexdigest()[:32]}"


def add_links(names: Collection[str], stand_in: str, original: str, pool: str) -> None:
    """Link these entries of `original` into `stand_in`, if they are missing. Raises `OSError`."""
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
    """Mark a link as not yet written through."""
    os.utime(link, (_UNWRITTEN_S, _UNWRITTEN_S), follow_symlinks=False)


def note_write(path: str) -> None:
    """Call this before writing to `path`. It marks each watched link that the write will follow."""
    with suppress(OSError, ValueError):  # `readlink` fails at the first path that is no link.
        for _ in range(_MAX_LINKS):
            target = readlink(path)  # noqa: PTH115
            if lstat(path).st_mtime == _UNWRITTEN_S:
                os.utime(path, follow_symlinks=False)
            path = str(Path(path).parent / target)


def was_written_through(link: str) -> bool:
    """Whether a worker has written through a link since `watch_link` marked it."""
    with suppress(OSError):
        status = lstat(link)
        return stat.S_ISLNK(status.st_mode) and status.st_mtime != _UNWRITTEN_S
    return False


def _link_from_pool(name: str, target: str, pool: int, folder: int) -> bool:
    """Hard-link the pool's link into `folder`, creating it first if need be. False on failure."""
    for _ in range(2):
        try:
            os.link(name, name, src_dir_fd=pool, dst_dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            with suppress(OSError):
                os.symlink(target, name, dir_fd=pool)
        except OSError:  # The link has too many hard links, or the file system allows none.
            return False
        else:
            return True
    return False
