"""What the release store may still hold, by the layout in docs/operate/release-store.md."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path


def excess_at_rest(store: Path, serving: Iterable[str]) -> str:
    """There may be no temporary file, and one working folder for each model that serves."""
    try:
        temporary = sorted((store / "tmp").iterdir())
        # The repository is beside the store, so as many folders lie above its models.
        for pool in list(filter(_is_pool_of_links, temporary))[: len(store.resolve().parts)]:
            temporary.remove(pool)
    except FileNotFoundError as error:  # It may have been removed just now.
        return f"cannot list the release store's temporary files: {error}"
    if temporary:
        return f"the release store keeps temporary files: {', '.join(map(str, temporary))}"
    folders = sorted(path.name for path in (store / "run").iterdir())  # Each is MODEL-ID.
    excess = Counter(name.partition("-")[0] for name in folders) - Counter(serving)
    if names := [name for name in folders if name.partition("-")[0] in excess]:
        return f"the release store keeps more working folders than are in use: {', '.join(names)}"
    return ""


def left_after_stop(store: Path) -> list[Path]:
    return [*(store / "tmp").iterdir(), *(store / "run").iterdir()]


def _is_pool_of_links(path: Path) -> bool:
    """A running server keeps a folder of symbolic links for each folder above its models."""
    return path.is_dir() and all(entry.is_symlink() for entry in path.iterdir())
