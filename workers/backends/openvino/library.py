"""Imports OpenVINO without its telemetry, and makes its errors readable."""

import re
import sys
from typing import Any

from shoal.workers.backends.extras import import_extra


def import_openvino() -> Any:
    # The import itself reports to Intel, unless a file in the user's home opts out. If that
    # package cannot be imported, OpenVINO takes a stub of its own.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_extra("openvino", "openvino")


def cause_of(error: Exception) -> str:
    """On one line, without the places in the library's source that it passed through."""
    text = re.sub(r"(Exception from|Check '.*?' failed at) \S+:[0-9]+:", "", str(error))
    return " ".join(text.split())
