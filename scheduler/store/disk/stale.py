"""Removes the stores that other servers left in the default place, once they are long unused.

Each set of repositories gets a store of its own, so without this every experiment would leave a
copy of its models behind for good.
"""

import logging
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec

from shoal.errors import ShoalError
from shoal.scheduler.store.disk.history import decode_history
from shoal.scheduler.store.disk.layout import check_format, lock_store, remove
from shoal.scheduler.store.disk.location import read_owner

logger = logging.getLogger(__name__)

_DAY_S: Final = 24 * 3600
# How long an unused store is kept if its repositories are gone.
ORPHANED_LIMIT_S: Final = 7 * _DAY_S
# How long any unused store is kept, unless a rollback is in force.
UNUSED_LIMIT_S: Final = 90 * _DAY_S

_STORE_NAME: Final = re.compile(r"[0-9a-f]{16}-[0-9]+")
_REMOVING: Final = ".removing-"


def remove_stale_stores(parent: Path) -> None:
    with suppress(OSError):
        for path in list(parent.iterdir()):
            if path.name.startswith(_REMOVING):  # An earlier removal was interrupted.
                remove(path)
            elif _STORE_NAME.fullmatch(path.name):
                # A store that is in use, of another format or unreadable is left alone.
                with suppress(OSError, ShoalError, msgspec.DecodeError):
                    _remove_if_stale(path)


def _remove_if_stale(store: Path) -> None:
    # Decide before locking. A server that started while its store was locked here would move on to
    # an empty one.
    if not check_format(store) or not _is_stale(store):
        return
    lock = lock_store(store)
    try:
        renamed = store.rename(store.with_name(_REMOVING + store.name))
    finally:
        os.close(lock)
    logger.info("removing the release store %s, which has long been unused", store)
    remove(renamed)


def _is_stale(store: Path) -> bool:
    owner = read_owner(store)
    unused_s = time.time() - (store / "owner.json" if owner else store).stat().st_mtime
    # kept/ may have the only copy of something that a model wrote.
    has_writes = any(store.glob("kept/*"))
    if unused_s < ORPHANED_LIMIT_S or has_writes:
        return False
    if owner and not any(map(os.path.lexists, owner.repositories)):
        return True
    return unused_s >= UNUSED_LIMIT_S and not _has_rollback_in_force(store)


def _has_rollback_in_force(store: Path) -> bool:
    try:
        history = decode_history((store / "history.json").read_bytes())
    except FileNotFoundError:
        return False
    return any(model.hold for model in history.values())
