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
from shoal.scheduler.store.history import decode_history
from shoal.scheduler.store.layout import check_format, lock_store, remove
from shoal.scheduler.store.location import read_owner

logger = logging.getLogger(__name__)

_DAY_S: Final = 24 * 3600
ORPHANED_LIMIT_S: Final = 7 * _DAY_S  # For a store whose repositories are gone.
UNUSED_LIMIT_S: Final = 90 * _DAY_S  # For any store that holds no rollback.

_STORE_NAME: Final = re.compile(r"[0-9a-f]{16}-[0-9]+")
_REMOVING: Final = ".removing-"


def remove_stale_stores(parent: Path) -> None:
    with suppress(OSError):
        for path in list(parent.iterdir()):
            if path.name.startswith(_REMOVING):  # Its remover was stopped.
                remove(path)
            elif _STORE_NAME.fullmatch(path.name):
                # One that is in use, of another format or unreadable is left alone.
                with suppress(OSError, ShoalError, msgspec.DecodeError):
                    _remove_if_stale(path)


def _remove_if_stale(store: Path) -> None:
    # Judged before it is locked: a server that found it locked would start with an empty store.
    if not check_format(store) or not _is_stale(store):
        return
    lock = lock_store(store)
    try:
        doomed = store.rename(store.with_name(_REMOVING + store.name))
    finally:
        os.close(lock)
    logger.info("removing the release store %s, which has long been unused", store)
    remove(doomed)


def _is_stale(store: Path) -> bool:
    owner = read_owner(store)
    unused_s = time.time() - (store / "owner.json" if owner else store).stat().st_mtime
    # What a model wrote may be there, and nowhere else.
    has_writes = any(store.glob("kept/*"))
    if unused_s < ORPHANED_LIMIT_S or has_writes:
        return False
    if owner and not any(map(os.path.lexists, owner.repositories)):
        return True
    return unused_s >= UNUSED_LIMIT_S and not _holds_a_rollback(store)


def _holds_a_rollback(store: Path) -> bool:
    try:
        history = decode_history((store / "history.json").read_bytes())
    except FileNotFoundError:
        return False
    return any(model.hold for model in history.values())
