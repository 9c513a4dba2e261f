"""Snapshots that are taken while somebody writes to the repository."""

import os
import subprocess
import sys
import time

import pytest

from shoal.scheduler.store.files import settling
from shoal.scheduler.store.files.listing import Stamp
from shoal.scheduler.store.progress import Progress
from shoal.scheduler.store.snapshots import snapshot
from tests.support.store_rig import folder_of, large


class InterferingProgress(Progress):
    """Does something each time that the snapshot has read part of a file, for so many times."""

    def __init__(self, action, times=1):
        super().__init__()
        self.action, self.times = action, times

    def advance(self, size_bytes=0):
        super().advance(size_bytes)
        if size_bytes and self.times:
            self.times -= 1
            self.action()


def test_a_file_that_changes_while_it_is_read_is_read_again(rig):
    rig.write("1/weights", large("a"))
    source = rig.snapshot(
        rig.scan(), progress=InterferingProgress(lambda: rig.write("1/weights", large("b")))
    )
    assert (folder_of(source) / "1/weights").read_bytes() == large("b")
    assert rig.large_objects() == "b"


@pytest.mark.parametrize("name", ["1/late", "2/model.py", "config.pbtxt"])
def test_a_file_that_arrives_meanwhile_is_part_of_the_release(rig, name):
    rig.write("1/weights", "a")
    source = rig.snapshot(rig.scan(), progress=InterferingProgress(lambda: rig.write(name)))
    assert (folder_of(source) / name).is_file()
    rig.stop()
    assert rig.load() == source


def test_a_file_that_never_stands_still_fails_the_snapshot_by_name(rig, monkeypatch):
    monkeypatch.setattr(snapshot, "RETRY_LIMIT_S", 0.05)
    rig.write("1/weights", "a")
    progress = InterferingProgress(lambda: rig.write("1/weights", "a"), times=-1)
    reason = rig.reason(rig.snapshot(rig.scan(), progress=progress))
    assert reason == "m: 1/weights keeps changing; reload once it is complete"
    assert list((rig.path / "objects").iterdir()) == []


def test_changes_to_what_does_not_count_never_fail_a_snapshot(rig, monkeypatch):
    monkeypatch.setattr(snapshot, "RETRY_LIMIT_S", 0)
    rig.write("2/model.py", "#")

    def churn():
        for name in ("1/weights", ".staging/weights", "config.pbtxt.bak"):
            rig.write(name, os.urandom(4))

    churn()
    assert list(rig.snapshot(rig.scan(), progress=InterferingProgress(churn, -1)).fingerprints) == [
        2
    ]


def test_a_model_that_vanishes_after_its_scan_is_broken(rig):
    draft = rig.scan()
    (rig.root / "m").rename(rig.top / "away")
    assert "No such file" in rig.reason(rig.snapshot(draft))


def test_the_wait_depends_on_the_files_clock_and_on_their_writers(tmp_path, monkeypatch):
    now_ns = 2 * 10**18 + 10**6
    monkeypatch.setattr(time, "time_ns", lambda: now_ns)

    def wait_ms(age_ms):
        stamp = Stamp(0, 0, 0, 0, now_ns - age_ms * 10**6)
        return settling.time_to_settle_ns({str(tmp_path / "file"): stamp}) // 10**6

    with (tmp_path / "file").open("w"):
        assert [wait_ms(500), wait_ms(2500)] == [1500, 0]
    assert [wait_ms(10), wait_ms(500), wait_ms(-3_600_000)] == [40, 0, 50]
    assert wait_ms(1001) == 1049  # Its time is a whole second.


def test_a_writer_that_breaks_the_lease_does_not_end_the_process(tmp_path):
    code = """if True:
        import fcntl, os, sys
        from shoal.scheduler.store.files import settling
        real = fcntl.fcntl
        def open_during_lease(descriptor, command, argument):
            real(descriptor, command, argument)
            if (command, argument) == (fcntl.F_SETLEASE, fcntl.F_RDLCK):
                try:
                    os.open(sys.argv[1], os.O_WRONLY | os.O_NONBLOCK)
                except BlockingIOError:
                    print("broke the lease")
        fcntl.fcntl = open_during_lease
        settling.time_to_settle_ns({sys.argv[1]: settling.Stamp(0, 0, 0, 0, 2**62 + 1)})
    """
    (tmp_path / "file").touch()
    output = subprocess.check_output([sys.executable, "-P", "-c", code, tmp_path / "file"])
    assert output == b"broke the lease\n"
