"""Parsers for flags with a small syntax of their own: repositories, backends, cache, resources."""

import re

from shoal.config.server.options import ValueKind, checked_by, matching, path, size
from shoal.errors import ShoalError

CACHE_SIZE = "local,size="  # The prefix of the only `--cache-config` value that has an effect.

_SYNC_TOOLS = {"s3": "aws s3 sync", "gs": "gcloud storage rsync", "as": "azcopy sync"}
_UNLIMITED = 2**63 - 1


def refuse_remote(path: str) -> None:
    """Raise `ShoalError` if `path` is a URL. Only its scheme is quoted: the rest may be secret."""
    if url := re.match(r"([a-z][a-z0-9+]*)://", path.lower()):
        tool = _SYNC_TOOLS.get(url[1], "rclone sync")
        raise ShoalError(
            f"Shoal reads models from local folders, not from {url[0]} addresses; sync the "
            f"repository to this machine (for example with `{tool}`) and give that folder"
        )


def _read_repository(text: str) -> str:
    if not text:
        raise ShoalError("the path is empty; give the folder that holds the models")
    refuse_remote(text)
    return text


REPOSITORY = path("DIR", _read_repository)

BACKEND_SETTING = matching(
    "[BACKEND,]KEY=VALUE",
    r"([^\s,=]+,)?[^\s,=]+=.+",
    "BACKEND,KEY=VALUE for one backend or KEY=VALUE for all, with no space before the value",
)


def _read_cache_setting(text: str) -> str:
    """Check one `--cache-config`, and return it with its size in plain bytes."""
    if not (match := re.fullmatch(r"([^,]+,[^=]+=)(.+)", text, re.DOTALL)):
        raise ShoalError("expected CACHE,KEY=VALUE, such as local,size=64MiB")
    if match[1] != CACHE_SIZE:
        return f"{match[1]}..."  # Nothing reads the value, and it may be a password.
    try:
        return f"{CACHE_SIZE}{size().read(match[2])}"
    except ShoalError:
        # Triton reads just the leading digits of a value such as 1048576.0. It refuses to start if
        # they give a tiny cache, so fewer than four digits stay an error here too.
        if digits := re.match(r"\s*\+?([0-9]{4,18})(?![0-9])", match[2]):
            return f"{CACHE_SIZE}{digits[1]}"
        raise


CACHE_SETTING = ValueKind("CACHE,KEY=VALUE", _read_cache_setting, is_text=True)


def parse_resource(text: str) -> tuple[tuple[str, int | None], int]:
    """Parse one `--rate-limit-resource` into ((name, device), count). None is every device.

    As in Triton, text after a number's digits is ignored, a negative count means no limit, and a
    negative device means every device.
    """
    number = r"\s*([+-]?[0-9]{1,10})(?![0-9])[^:]*"
    if not (match := re.fullmatch(rf"([^:]*):{number}(?::{number})?", text)):
        raise ShoalError("expected NAME:COUNT or NAME:COUNT:DEVICE, such as memory:4 or memory:4:0")
    count, device = int(match[2]), int(match[3] or -1)
    return (match[1], device if device >= 0 else None), count if count >= 0 else _UNLIMITED


RESOURCE = checked_by("NAME:COUNT[:DEVICE]", parse_resource)
