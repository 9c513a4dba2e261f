"""Reading `--rate-limit-resource`."""

import re

from shoal.config.server.options import checked_by
from shoal.errors import ShoalError

_UNLIMITED = 2**63 - 1


def parse_resource(text: str) -> tuple[tuple[str, int | None], int]:
    """A resource's name and device, and its count.

    As in Triton, a number ends with its digits, a negative count is no limit, and a negative
    device is every device.
    """
    number = r"\s*([+-]?[0-9]{1,10})(?![0-9])[^:]*"
    if not (match := re.fullmatch(rf"([^:]*):{number}(?::{number})?", text)):
        raise ShoalError("expected NAME:COUNT or NAME:COUNT:DEVICE, such as memory:4 or memory:4:0")
    count, device = int(match[2]), int(match[3] or -1)
    return (match[1], device if device >= 0 else None), count if count >= 0 else _UNLIMITED


RESOURCE = checked_by("NAME:COUNT[:DEVICE]", parse_resource)
