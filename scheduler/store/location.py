"""Chooses the store's folder and its budget."""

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
from shoal.scheduler.store.layout import StoreFolder, StoreInUseError, remove

logger = logging.getLogger(__name__)

MAX_SLOTS: Final = 256  # Servers of one user that run on the same repositories at once.
RUNTIME_BUDGET_BYTES: Final = 64 << 20  # The runtime folder is usually in memory.
SHARED_TEMPORARY_FOLDER = Path("/var/tmp")


class Owner(msgspec.Struct, frozen=True):
    """The content of owner.json. The time of that file says when the store was last used."""

    repositories: tuple[str, ...] = ()
    runtime_folder: str = ""


class Location(msgspec.Struct, frozen=True):
    folder: StoreFolder
    budget_bytes: int  # 0 is the default for its file system.
    parent: Path | None = None  # Where the stores of other servers are, unless a flag named it.


def take_store(settings: Settings, runtime_folder: Path) -> Location:
    """Lock a store for this server, making it if need be. Raises `ShoalError`."""
    # Links stay unresolved, so that swapping one does not lead to another store.
    repositories = tuple(str(Path(root).absolute()) for root in settings.model_repository)
    owner = Owner(repositories, str(runtime_folder))
    last_resort = runtime_folder / "shoal-releases"
    if settings.release_dir:
        location = Location(_named(Path(settings.release_dir), owner), settings.release_budget)
    else:
        location = _default(settings, owner) or _in_runtime_folder(last_resort, settings)
    folder = location.folder
    if folder.path != last_resort.resolve():
        remove(last_resort)
    with suppress(OSError):  # A store that exists still serves on a full disk.
        folder.write(folder.owner, json.dumps(msgspec.to_builtins(owner)).encode())
    if _forbids_programs(folder.path):
        logger.warning(
            "the release store %s is on a file system that is mounted noexec, so models cannot "
            "load libraries or run programs of their own; set --release-dir",
            folder.path,
        )
    return location


def read_owner(store: Path) -> Owner | None:
    try:
        return msgspec.convert(json.loads((store / "owner.json").read_bytes()), Owner)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def _named(path: Path, owner: Owner) -> StoreFolder:
    if _looks_like_a_model(path, owner):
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


def _default(settings: Settings, owner: Owner) -> Location | None:
    # Not the port: history must survive a restart on other ports.
    identity = json.dumps([sorted(set(owner.repositories)), settings.model_config_name])
    key = hashlib.sha256(identity.encode()).hexdigest()[:16]
    shared = SHARED_TEMPORARY_FOLDER / f"shoal-releases-{os.geteuid()}"
    parents = [one for one in (*_state_folder(), shared) if not _looks_like_a_model(one, owner)]
    for parent in sorted(parents, key=_forbids_programs):
        try:
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if parent == shared:
                _require_private(parent)
            return Location(_free_slot(parent, key, owner), settings.release_budget, parent)
        except OSError as error:
            logger.warning("cannot keep releases in %s: %s", parent, error.strerror)
    return None


def _state_folder() -> Iterator[Path]:
    of_service = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    of_user = os.environ.get("XDG_STATE_HOME", "")
    if of_service.startswith("/"):
        yield Path(of_service, "releases")
    elif of_user.startswith("/"):
        yield Path(of_user, "shoal/releases")
    else:
        with suppress(RuntimeError):  # A container's user may have no home.
            yield Path.home().absolute() / ".local/state/shoal/releases"


def _free_slot(parent: Path, key: str, owner: Owner) -> StoreFolder:
    """Of several servers on one repository, each gets back the store that it had, if it can."""
    slots = [parent / f"{key}-{number}" for number in range(1, MAX_SLOTS + 1)]
    for slot in sorted(slots, key=lambda slot: read_owner(slot) != owner):
        with suppress(StoreInUseError):
            return StoreFolder(slot)
    raise ShoalError(f"{MAX_SLOTS} servers already use these repositories; set --release-dir")


def _in_runtime_folder(path: Path, settings: Settings) -> Location:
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
    return Location(folder, min(settings.release_budget or 2**63, RUNTIME_BUDGET_BYTES))


def _require_private(path: Path) -> None:
    """Anybody could have made a folder of this name first."""
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(0, "it is not private to this user")


def _looks_like_a_model(path: Path, owner: Owner) -> bool:
    real = Path(os.path.realpath(path))
    for root in map(os.path.realpath, owner.repositories):
        if real.is_relative_to(root):
            parts = real.relative_to(root).parts
            if not parts or not parts[0].startswith("."):
                return True
    return False


def _forbids_programs(path: Path) -> bool:
    for folder in (path, *path.parents):
        with suppress(OSError):
            return bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)
    return False
