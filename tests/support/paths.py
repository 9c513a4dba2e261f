"""The root of the checkout, and the folders that hold Shoal's source."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCE_FOLDERS = [
    ROOT / name for name in ("config", "frontend", "ipc", "scheduler", "workers", "src")
]
