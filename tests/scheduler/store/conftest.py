import pytest

from shoal.scheduler.store.files import settling
from shoal.scheduler.store.snapshots import importer
from shoal.scheduler.store.working_folders import builder
from tests.support.store_rig import StoreRig


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(settling, "TICK_NS", 12 * 10**6)  # The kernel's is at most 10 ms.
    for module in (importer, builder):  # The same results on every file system.
        monkeypatch.setattr(module, "clone_file", lambda original, clone: False)
    rig = StoreRig(tmp_path)
    rig.write("1/model.py")
    yield rig
    rig.stop()
