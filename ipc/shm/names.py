"""The name that a segment has for the few microseconds between its creation and its unlinking."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Final

_NAME: Final = re.compile(r"shoal-([0-9]+)-[0-9a-f]{24}")


def new_segment_name() -> str:
    return f"/shoal-{os.getpid()}-{secrets.token_hex(12)}"


def is_segment_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def remove_stray_names() -> None:
    """Unlink the segments whose creators were killed before they could unlink them."""
    try:
        paths = list(Path("/dev/shm").glob("shoal-*"))
    except OSError:  # Out of descriptors. A later call will do it.
        return
    for path in paths:
        if (name := _NAME.fullmatch(path.name)) and not Path("/proc", name[1]).exists():
            with suppress(OSError):
                path.unlink()
