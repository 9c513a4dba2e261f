"""The release store on a file system that can clone. Mounting one needs root and mkfs.xfs."""

import os
import shutil
import subprocess

import pytest

from tests.support.store_rig import MIB, StoreRig, folder_of, large

pytestmark = pytest.mark.fleet


@pytest.fixture
def rig(tmp_path):
    image, disk = tmp_path / "image", tmp_path / "disk"
    disk.mkdir()
    with image.open("wb") as file:
        file.truncate(320 * MIB)
    subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", image], check=True)
    subprocess.run(["mount", "-o", "loop", image, disk], check=True)
    rig = StoreRig(disk)
    try:
        yield rig
    finally:
        rig.stop()
        subprocess.run(["umount", disk], check=True)
        image.unlink()


def test_a_model_that_fills_most_of_the_disk_is_cloned_and_private(rig):
    rig.write("1/model.py")
    original = rig.write("1/weights", large("a", 150))
    os.sync()
    free_bytes = shutil.disk_usage(rig.top).free
    source = rig.load()
    assert (source.files.pinned, source.files.shared) == ((), ())
    assert shutil.disk_usage(rig.top).free > free_bytes - 16 * MIB

    for path in (original, folder_of(source) / "1/weights"):
        with path.open("r+b") as file:
            file.write(b"b")
    rig.retain(held=[source])
    assert (folder_of(rig.open(source)) / "1/weights").read_bytes() == large("a", 150)


def test_a_stated_budget_holds_for_clones_too(rig):
    rig.flags = {"release_budget": MIB}
    rig.write("1/model.py")
    rig.write("1/weights", large("a"))
    assert len(rig.load().files.pinned) == 1
