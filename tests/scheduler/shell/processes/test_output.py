"""How the scheduler cuts up what a worker writes to its descriptors."""

import pytest

from shoal.log.flood_limits import BURST_LINES
from shoal.scheduler.shell.processes.output import LAST_LINES, MAX_LINE_BYTES, LineSplitter


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([b"a\nb", b"c\n\n", b"d"], ["a", "bc", "d"]),
        ([b"a\r", b"\nb\r\n"], ["a", "b"]),
        ([b"\r1%", b"\r2%\r", b"3%\n"], ["3%"]),
        ([b"\xc3", b"\xa9\xff\n"], ["\u00e9\\xff"]),
        ([b"x" * 60_000] * 5 + [b"\ny\n"], ["x" * MAX_LINE_BYTES + " [cut]", "y"]),
    ],
    ids=["lines", "CRLF", "progress bar", "encoding", "long line"],
)
def test_a_stream_becomes_lines(chunks, expected):
    lines = LineSplitter()
    assert [text for one in chunks for text in lines.feed(one, 0)] + lines.flush() == expected


def test_a_flood_is_counted_and_its_end_is_kept():
    lines = LineSplitter()
    assert len(lines.feed(b"y\n" * 9999 + b"last\n", 0)) == BURST_LINES
    notice, *rest = lines.flush()
    assert notice.startswith(f"[{10_000 - BURST_LINES - LAST_LINES} lines left out")
    assert (len(rest), rest[-1]) == (LAST_LINES, "last")
    assert lines.feed(b"later\n", 10**9) == ["later"]
