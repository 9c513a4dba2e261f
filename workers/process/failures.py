"""Turns an exception into words for the client, and a traceback for the log."""

import logging
from typing import Final

from shoal.config.model import ModelSource
from shoal.config.pbtxt.diagnostics import explain
from shoal.errors import ConfigError, ShoalError
from shoal.ipc.messages.base import Failure

logger = logging.getLogger(__name__)

MAX_MESSAGE_CHARACTERS: Final = 16_384


def as_failure(error: Exception) -> Failure:
    if isinstance(error, ShoalError):
        return Failure(_sendable(error.message), error.code)
    logger.error("the model raised an exception", exc_info=error)
    return Failure(_sendable(f"{type(error).__name__}: {error}"))


def explain_load_failure(error: Exception, source: ModelSource) -> str:
    if isinstance(error, ConfigError):
        return _sendable(explain(error, source.origin))
    return as_failure(error).message.replace(source.directory, source.name)


def _sendable(text: str) -> str:
    return text[:MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
