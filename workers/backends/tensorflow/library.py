"""Imports TensorFlow quietly, and makes its errors readable."""

import os
import re
from typing import Any

from shoal.workers.backends.extras import import_extra


def import_tensorflow() -> Any:
    # TensorFlow is to log only errors. Its warnings repeat each failed run, with the client's text
    # unescaped.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    return import_extra("tensorflow", "tensorflow")


def cause_of(error: Exception) -> str:
    """Return TensorFlow's error on one line, without the Python stack that built the operation."""
    text = str(getattr(error, "message", error))
    text = re.sub(
        r"(?m)^\s*(Graph execution error:|Detected at node .*|<stack traces .*)$", "", text
    )
    text = re.sub(r'(?m)^ *File ".*\n( {4,}.*\n)?', "", text.partition("Original stack trace")[0])
    return " ".join(text.split())
