"""Turns a model's exception into a message for the client, and a traceback for the log."""

import logging
from typing import Final

from shoal.config.model import ModelSource
from shoal.config.pbtxt.diagnostics import explain
from shoal.errors import ConfigError, ShoalError
from shoal.ipc.messages.base import Failure

logger = logging.getLogger(__name__)

MAX_MESSAGE_CHARACTERS: Final = 16_384


def as_exception(error: BaseException) -> Exception:
    """Wrap `SystemExit` and the like, so that `sys.exit` in a model fails only its batch."""
    if isinstance(error, Exception):
        return error
    wrapped = RuntimeError(f"the model raised {error!r}")
    wrapped.__cause__ = error
    return wrapped


def as_failure(error: Exception) -> Failure:
    """A `ShoalError` explains itself. Any other exception is also logged with its traceback."""
    if isinstance(error, ShoalError):
        return Failure(_sendable(error.message), error.code)
    logger.error("the model raised an exception", exc_info=error)
    return Failure(_sendable(f"{type(error).__name__}: {error}"))


def explain_load_failure(error: Exception, source: ModelSource) -> str:
    if isinstance(error, ConfigError):
        return _sendable(explain(error, source.origin))
    return as_failure(error).message.replace(source.directory, source.name)


def _sendable(text: str) -> str:
    """Shorten the text, and escape any lone surrogates, which a message cannot encode."""
    return text[:MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
