"""Reads and writes history.json: the releases that each model has served, and its rollback."""

import logging
from contextlib import suppress

import msgspec

from shoal.ipc.reports.history import History
from shoal.scheduler.store.disk.layout import StoreFolder

logger = logging.getLogger(__name__)


def decode_history(content: bytes) -> History:
    """Raises `msgspec.DecodeError` for any kind of damage."""
    try:
        return msgspec.json.decode(content, type=History)
    except UnicodeDecodeError as error:
        raise msgspec.DecodeError(error.reason) from None


def read_history(folder: StoreFolder) -> History:
    """Read the history. A damaged file is renamed, and the server starts without history."""
    try:
        return decode_history(folder.history.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        cause = error.strerror
    except msgspec.DecodeError as error:
        cause = str(error)
    aside = folder.history.with_suffix(".json.damaged")
    with suppress(OSError):
        folder.history.rename(aside)
    logger.error(
        "cannot read the history of releases (%s); starting without it, so no rollback is in "
        "force and every model is loaded from the repository; the file is kept as %s",
        cause,
        aside,
    )
    return {}


def write_history(folder: StoreFolder, history: History) -> None:
    """Replace the history durably. Raises `OSError`, leaving the previous file as it was."""
    folder.write(folder.history, msgspec.json.encode(history), durable=True)
