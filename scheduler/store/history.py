"""Keeps the core's record of what has served, in history.json."""

import logging
from contextlib import suppress

import msgspec

from shoal.ipc.reports.history import History
from shoal.scheduler.store.layout import StoreFolder

logger = logging.getLogger(__name__)


def decode_history(content: bytes) -> History:
    try:
        return msgspec.json.decode(content, type=History)
    except UnicodeDecodeError as error:
        raise msgspec.DecodeError(error.reason) from None


def read_history(folder: StoreFolder) -> History:
    """A damaged file is kept aside, and the server starts without history."""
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
    """Raises `OSError`, and then leaves the previous file as it was."""
    folder.write(folder.history, msgspec.json.encode(history), durable=True)
