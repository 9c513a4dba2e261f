"""Chooses the store's folder and locks it.

The folder is `--release-dir` if that is given. Otherwise it is named after the repositories, in the
first default place that can be used. The last resort is the runtime folder.
"""

import hashlib
import json
import logging
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.scheduler.store.disk.layout import StoreFolder, StoreInUseError, remove

logger = logging.getLogger(__name__)

MAX_SLOTS: Final = 256  # How many servers of one user may run on the same repositories at once.
RUNTIME_BUDGET_BYTES: Final = 64 << 20  # The runtime folder is usually in memory.
SHARED_TEMPORARY_FOLDER = Path("/var/tmp")


class StoreOwner(msgspec.Struct, frozen=True):
    """The content of owner.json. The modification time of that file is when the store was used."""

    repositories: tuple[str, ...] = ()
    runtime_folder: str = ""


class StoreLocation(msgspec.Struct, frozen=True):
    """A store that this server has locked."""

    folder: StoreFolder
    budget_bytes: int  # 0 stands for the default, which depends on the size of the disk.
    # The default place that it is in, beside other servers' stores. None for any other place.
    parent: Path | None = None


def take_store(settings: Settings, runtime_folder: Path) -> StoreLocation:
    """Lock a store for this server, making it if need be. Raises `ShoalError`."""
    # Links stay unresolved, so that swapping one does not lead to another store.
    repositories = tuple(str(Path(root).absolute()) for root in settings.model_repository)
    owner = StoreOwner(repositories, str(runtime_folder))
    last_resort = runtime_folder / "shoal-releases"
    if settings.release_dir:
        location = StoreLocation(
            _take_named(Path(settings.release_dir), owner), settings.release_budget
        )
    else:
        location = _take_default(settings, owner) or _in_runtime_folder(last_resort, settings)
    folder = location.folder
    if folder.path != last_resort.resolve():
        remove(last_resort)
    with suppress(OSError):  # A store that exists still serves on a full disk.
        folder.write(folder.owner, json.dumps(msgspec.to_builtins(owner)).encode())
    if _is_noexec(folder.path):
        logger.warning(
            "the release store %s is on a file system that is mounted noexec, so models cannot "
            "load libraries or run programs of their own; set --release-dir",
            folder.path,
        )
    return location


def read_owner(store: Path) -> StoreOwner | None:
    try:
        return msgspec.convert(json.loads((store / "owner.json").read_bytes()), StoreOwner)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def _take_named(path: Path, owner: StoreOwner) -> StoreFolder:
    if _would_be_scanned_as_a_model(path, owner):
        raise ShoalError(
            f"the release store {path} is in a model repository, where it would be taken for a "
            "model; give --release-dir a folder outside it, or one whose name starts with a dot"
        )
    try:
        return StoreFolder(path)
    except OSError as error:
        raise ShoalError(
            f"cannot use the release store {path} ({error.strerror}); "
            "give --release-dir a folder that this user can create"
        ) from None


def _take_default(settings: Settings, owner: StoreOwner) -> StoreLocation | None:
    # The name leaves out the ports, because the history must survive a restart on other ports.
    identity = json.dumps([sorted(set(owner.repositories)), settings.model_config_name])
    key = hashlib.sha256(identity.encode()).hexdigest()[:16]
    shared = SHARED_TEMPORARY_FOLDER / f"shoal-releases-{os.geteuid()}"
    parents = [
        one for one in (*_state_folder(), shared) if not _would_be_scanned_as_a_model(one, owner)
    ]
    for parent in sorted(parents, key=_is_noexec):
        try:
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if parent == shared:
                _require_private(parent)
            return StoreLocation(_free_slot(parent, key, owner), settings.release_budget, parent)
        except OSError as error:
            logger.warning("cannot keep releases in %s: %s", parent, error.strerror)
    return None


def _state_folder() -> Iterator[Path]:
    """Yield the preferred place for stores, if there is one."""
    systemd_state = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    user_state = os.environ.get("XDG_STATE_HOME", "")
    if systemd_state.startswith("/"):
        yield Path(systemd_state, "releases")
    elif user_state.startswith("/"):
        yield Path(user_state, "shoal/releases")
    else:
        with suppress(RuntimeError):  # A container's user may have no home.
            yield Path.home().absolute() / ".local/state/shoal/releases"


def _free_slot(parent: Path, key: str, owner: StoreOwner) -> StoreFolder:
    """Lock the first numbered store that no other server is using.

    One that was last used with the same runtime folder is preferred, so that each of several
    servers on one repository gets its own history back.
    """
    slots = [parent / f"{key}-{number}" for number in range(1, MAX_SLOTS + 1)]
    for slot in sorted(slots, key=lambda slot: read_owner(slot) != owner):
        with suppress(StoreInUseError):
            return StoreFolder(slot)
    raise ShoalError(f"{MAX_SLOTS} servers already use these repositories; set --release-dir")


def _in_runtime_folder(path: Path, settings: Settings) -> StoreLocation:
    try:
        folder = StoreFolder(path)
    except OSError as error:
        raise ShoalError(
            f"there is nowhere to keep releases ({error.strerror}); "
            "free some disk space, or set --release-dir"
        ) from None
    logger.warning(
        "keeping releases in %s, where large files do not fit and history may not survive a "
        "restart; free some disk space, or set --release-dir",
        path,
    )
    return StoreLocation(folder, min(settings.release_budget or 2**63, RUNTIME_BUDGET_BYTES))


def _require_private(path: Path) -> None:
    """Refuse a folder in a shared place that another user could have created or can enter."""
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(0, "it is not private to this user")


def _would_be_scanned_as_a_model(path: Path, owner: StoreOwner) -> bool:
    real = Path(os.path.realpath(path))
    for root in map(os.path.realpath, owner.repositories):
        if real.is_relative_to(root):
            parts = real.relative_to(root).parts
            if not parts or not parts[0].startswith("."):
                return True
    return False


def _is_noexec(path: Path) -> bool:
    for folder in (path, *path.parents):
        with suppress(OSError):
            return bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)
    return False
