"""The folder in which workers unpack the Python environments that models bring as archives.

The scheduler empties it when it starts and when it exits.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from shoal.config.server.settings import Settings
from shoal.ipc.runtime import runtime_folder

_IN_MEMORY: Final = ("tmpfs", "ramfs")


def environment_folder(settings: Settings) -> Path:
    """Return a folder that is named after the runtime folder, and so belongs to only one server.

    It is not inside the runtime folder, which is usually in memory: environments take gigabytes.
    """
    server = hashlib.sha256(os.fsencode(runtime_folder(settings).absolute())).hexdigest()[:12]
    parent = Path(settings.environment_dir or _temporary_parent())
    return parent / f"shoal-environments-{os.geteuid()}-{server}"


@contextmanager
def clearing_environments(settings: Settings) -> Iterator[None]:
    """Enter this once the runtime folder is locked, and leave it once all workers have exited."""
    folder = environment_folder(settings)
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _temporary_parent() -> str:
    candidates = [os.environ.get("TMPDIR", ""), "/var/tmp", "/tmp"]
    writable = [each for each in candidates if os.access(each, os.W_OK | os.X_OK)]
    return min(writable, key=_drawbacks, default="/tmp")


def _drawbacks(folder: str) -> tuple[bool, bool]:
    """Return whether `folder` is mounted noexec, and whether it is in memory. Worse sorts later."""
    device = Path(folder).stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = map(str.split, Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
    kinds = (fields[fields.index("-") + 1] for fields in mounts if fields[2] == number)
    return bool(os.statvfs(folder).f_flag & os.ST_NOEXEC), next(kinds, "") in _IN_MEMORY
