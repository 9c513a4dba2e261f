"""Imports OpenVINO without its telemetry, and makes its errors readable."""

import re
import sys
from typing import Any

from shoal.workers.backends.extras import import_extra


def import_openvino() -> Any:
    # Importing OpenVINO reports to Intel, unless a file in the user's home opts out. If its
    # telemetry package cannot be imported, OpenVINO uses a stub instead.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_extra("openvino", "openvino")


def cause_of(error: Exception) -> str:
    """Return OpenVINO's error on one line, without its source locations."""
    text = re.sub(r"(Exception from|Check '.*?' failed at) \S+:[0-9]+:", "", str(error))
    return " ".join(text.split())
