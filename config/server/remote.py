"""Repositories in object stores, which Triton reads and Shoal does not."""

import re

from shoal.errors import ShoalError

_SYNC_TOOLS = {"s3": "aws s3 sync", "gs": "gcloud storage rsync", "as": "azcopy sync"}


def refuse_remote(path: str) -> None:
    """Raise `ShoalError` if `path` is a URL. Only its scheme is quoted: the rest may be secret."""
    if url := re.match(r"([a-z][a-z0-9+]*)://", path.lower()):
        tool = _SYNC_TOOLS.get(url[1], "rclone sync")
        raise ShoalError(
            f"Shoal reads models from local folders, not from {url[0]} addresses; sync the "
            f"repository to this machine (for example with `{tool}`) and give that folder"
        )
