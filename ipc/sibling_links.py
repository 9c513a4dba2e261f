"""Makes the links that lead from a working folder to the real entries of the folders above a model.

The release store and the workers both make them. A symbolic link costs an inode, so each is made
once, in a pool, and every working folder gets a hard link to it. The pool only saves inodes: it may
be removed at any moment.
"""

import hashlib
import os
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path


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
