"""The file operations of the write-back, which never overwrite a file unless told to.

In every function, `path` is in a working folder and `real` is its destination. A copy is written
under a temporary name and then renamed, so nobody sees half of it. A function that fails raises
`OSError`, and leaves the original where it was.
"""

import errno
import filecmp
import os
import secrets
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress

from shoal.scheduler.store.disk.layout import TEMPORARY_PREFIX, remove


def move(path: str, real: str, replace: bool, on_moved: Callable[[str, str], None]) -> None:
    """Move a file or a folder to `real`. A folder is merged into one that exists.

    If a different file is already there, it is overwritten only with `replace`. Otherwise this one
    gets a new name beside it. For each entry that is moved, `on_moved` is called with the name that
    was wanted and the name that it got.
    """
    given = real
    if os.path.lexists(real):
        if _is_folder(path) and os.path.isdir(real):
            for name in os.listdir(path):
                move(f"{path}/{name}", f"{real}/{name}", False, on_moved)
            return
        if _is_equal(path, real):
            return
        if not replace or _is_folder(path) or (os.path.isdir(real) and not os.path.islink(path)):
            given = name_beside(real)
    _put(path, given)
    on_moved(real, given)


def name_beside(real: str) -> str:
    """A new name in the same folder, for the second of two versions of a file."""
    folder, name = os.path.split(real)
    return f"{folder}/{name[:50]}.shoal-{secrets.token_hex(4)}"


def _put(path: str, real: str) -> None:
    """Rename if possible, and otherwise copy."""
    # A file with several hard links may be one of the store's objects, so it is copied.
    if not os.path.lexists(real) and (_is_folder(path) or os.lstat(path).st_nlink == 1):
        try:
            os.rename(path, real)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        else:
            return
    copy_into_place(path, real)


def copy_into_place(path: str, real: str, confirm: Callable[[str], bool] = lambda _: True) -> bool:
    """Copy to `real` atomically. A file that is replaced passes on its mode and its owner.

    `confirm` is given the finished copy just before the rename. If it returns False, the copy is
    discarded and this function returns False.
    """
    temporary = f"{os.path.dirname(real)}/{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
    try:
        if _is_folder(path):
            shutil.copytree(path, temporary, symlinks=True, copy_function=_copy_file)
        else:
            _copy_file(path, temporary)
        if os.path.isfile(real) and stat.S_ISREG(os.lstat(temporary).st_mode):
            replaced = os.stat(real)
            # Sync first, or a power cut could lose both versions.
            with open(temporary, "rb") as file:
                os.fsync(file.fileno())
            with suppress(OSError):
                os.chmod(temporary, stat.S_IMODE(replaced.st_mode))
                os.chown(temporary, replaced.st_uid, replaced.st_gid)
        if not confirm(temporary):
            return False
        os.rename(temporary, real)
        return True
    finally:
        remove(temporary)


def _copy_file(path: str, copy: str) -> None:
    """Copy a file or a link. A socket or a pipe holds no data, and is left out."""
    if os.path.islink(path) or os.path.isfile(path):
        shutil.copy2(path, copy, follow_symlinks=False)


def _is_equal(path: str, real: str) -> bool:
    if os.path.islink(path):
        return os.path.islink(real) and os.readlink(path) == os.readlink(real)
    return filecmp.cmp(path, real, shallow=False)


def _is_folder(path: str) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)
