"""One log format for every process."""

import logging
import logging.handlers
import re
import reprlib
import sys
import time
from typing import Final

from shoal.config.errors import ShoalError
from shoal.config.settings import Settings

_CONTROL: Final = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    """Only the first line of a record starts at the margin, so no text can forge another."""

    def __init__(self, role: str, iso: bool) -> None:
        super().__init__()
        self._role = role
        self._iso = iso

    def format(self, record: logging.LogRecord) -> str:
        level = "V" if record.levelno < logging.INFO else record.levelname[0]
        moment = time.gmtime(record.created)
        if self._iso:
            stamp = time.strftime(f"%Y-%m-%dT%H:%M:%SZ {level}", moment)
        else:
            microseconds = int(record.created % 1 * 1e6)
            stamp = time.strftime(f"{level}%m%d %H:%M:%S.{microseconds:06}", moment)
        text = f"{self._role}] {super().format(record)}"
        text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text).replace("\n", "\n    ")
        return f"{stamp} {record.process} {text}"


def start_logging(settings: Settings, role: str) -> None:
    """Send Shoal's and Gunicorn's logs where the settings say. A model's own are left alone."""
    handler: logging.Handler = logging.StreamHandler(sys.stderr)
    if settings.log_file:
        try:
            handler = logging.handlers.WatchedFileHandler(
                settings.log_file, encoding="utf-8", errors="backslashreplace"
            )
        except OSError as error:
            raise ShoalError(f"cannot open {settings.log_file}: {error.strerror}") from error
    enabled = {
        logging.DEBUG: settings.log_verbose > 0,
        logging.INFO: settings.log_info,
        logging.WARNING: settings.log_warning,
        logging.ERROR: settings.log_error,
    }
    handler.addFilter(lambda record: enabled.get(record.levelno, True))
    handler.setFormatter(_Formatter(role, iso=settings.log_format == "ISO8601"))
    for name, usual_level in (("shoal", logging.INFO), ("gunicorn.error", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.DEBUG if settings.log_verbose else usual_level)


_brief: Final = reprlib.Repr()
_brief.maxlevel = 2
_brief.maxstring = 200
_brief.maxlist = _brief.maxtuple = 16


def quote(value: object) -> str:
    """A client's value as it may appear in a message: quoted, escaped and of bounded length."""
    return _brief.repr(value)
