"""Destinations that are stuck, full or rotated."""

import os
import socket
from contextlib import ExitStack, closing

import pytest

from shoal.errors import ShoalError
from shoal.log.sink import Sink

LINE = b"x" * 999 + b"\n"


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_reader_that_stops_loses_whole_records_until_it_goes_on(kind):
    ends = os.pipe() if kind == "pipe" else [one.detach() for one in socket.socketpair()]
    with ExitStack() as stack:
        for end in ends:
            stack.callback(os.close, end)
        sink = stack.enter_context(closing(Sink(ends[1])))
        taken = sum(sink.write(LINE) for _ in range(2000))
        assert 0 < taken < 2000
        assert os.read(ends[0], 1 << 22) == LINE * taken
        assert sink.write(b"again\n")
        assert os.read(ends[0], 100) == b"again\n"
        assert os.get_blocking(ends[1])  # Others may share it.


def test_a_full_disk_loses_the_record():
    with closing(Sink.at("/dev/full")) as sink:
        assert not sink.write(LINE)


def test_a_file_that_is_moved_is_made_anew(tmp_path):
    path = tmp_path / "log"
    with closing(Sink.at(str(path))) as sink:
        sink.write(b"old\n")
        moved = path.rename(tmp_path / "log.1")
        sink.write(b"new\n")
    assert (moved.read_text(), path.read_text()) == ("old\n", "new\n")


def test_a_file_that_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(ShoalError, match="absent/log: No such file"):
        Sink.at(f"{tmp_path}/absent/log")


def test_only_the_stream_that_systemd_names_is_the_journal(tmp_path, monkeypatch):
    ours, theirs = socket.socketpair()
    status = os.fstat(ours.fileno())
    monkeypatch.setenv("JOURNAL_STREAM", f"{status.st_dev}:{status.st_ino}")
    with ours, theirs, closing(Sink(ours.fileno())) as one, closing(Sink(theirs.fileno())) as other:
        assert (one.is_journal, other.is_journal) == (True, False)
