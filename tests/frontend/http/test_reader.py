"""The request reader, with its input split at every byte, and its memory accounted for."""

import random
from itertools import count, pairwise
from types import SimpleNamespace

import pytest

from shoal.config.server.settings import Settings
from shoal.errors import Code, ShoalError
from shoal.frontend.buffers import DEFAULT_BYTES, SMALL_BYTES
from shoal.frontend.http.worker.reader import RequestReader
from shoal.frontend.inference import uploads as limits
from shoal.frontend.inference.uploads import MAX_ARENA_BYTES, Upload, Uploads
from shoal.frontend.statuses import HttpError
from shoal.ipc.shm.arena import Arena, Segment
from shoal.ipc.shm.blocks import ALIGNMENT_BYTES
from tests.support.clients.raw_http import JSON_LENGTH, LIVE, chunked, head, post

MIB = 1 << 20
OFFER = ("Connection: Upgrade", "Upgrade: h2c")
STREAM = b"".join(
    [
        post("/plain", b"first"),
        LIVE,
        post("/tail", b"{}tail", f"{JSON_LENGTH}: 2"),
        chunked("/chunks", [b"ab", b"cde"], trailer=b"Digest: 1\r\n"),
        post("/offer", b"body", *OFFER),
        b"\r\n",
        chunked("/offer", [b"fg"], *OFFER),
        post("/empty", b""),
    ]
)
REQUESTS = [
    (b"/plain", b"first"),
    (b"/v2/health/live", b""),
    (b"/tail", b"{}tail"),
    (b"/chunks", b"abcde"),
    (b"/offer", b"body"),
    (b"/offer", b"fg"),
    (b"/empty", b""),
]


class Rig:
    """A reader, whose session is a real arena in private memory."""

    def __init__(self):
        ids = count(1)
        source = SimpleNamespace(create=lambda n: Segment(next(ids), memoryview(bytearray(n))))
        self.arena = Arena(source)
        session = SimpleNamespace(
            allocate=self.arena.allocate, free=lambda block: self.arena.free(block.id)
        )
        self.uploads = Uploads(Settings())
        self.requests = []
        self.reader = RequestReader(self.uploads, SimpleNamespace(current=session), self.deliver)

    def deliver(self, request):
        body = request.body
        self.requests.append((request.target, bytes(getattr(body, "view", body))))
        request.close()

    def feed(self, data):
        while data:
            buffer = self.reader.buffer()
            piece, data = data[: len(buffer)], data[len(buffer) :]
            buffer[: len(piece)] = piece
            self.reader.received(len(piece))

    def assert_holds_nothing(self):
        assert (len(self.arena), self.uploads.arena_bytes) == (0, 0)
        self.uploads.charge(DEFAULT_BYTES)
        with pytest.raises(ShoalError):
            self.uploads.charge(1)


def test_requests_are_the_same_wherever_the_stream_is_cut():
    for cuts in [*([cut] for cut in range(len(STREAM))), range(len(STREAM))]:
        rig = Rig()
        for start, end in pairwise([0, *cuts, len(STREAM)]):
            rig.feed(STREAM[start:end])
        assert rig.requests == REQUESTS
        assert not rig.reader.partial
        rig.assert_holds_nothing()


def test_a_blank_line_after_a_request_leaves_the_connection_idle():
    rig = Rig()
    for piece, partial in [(LIVE, False), (b"\r\n", False), (b"GE", True)]:
        rig.feed(piece)
        assert rig.reader.partial == partial


def test_a_hang_up_at_any_byte_leaves_nothing_held():
    for cut in range(len(STREAM)):
        rig = Rig()
        rig.feed(STREAM[:cut])
        rig.reader.dispose()
        rig.assert_holds_nothing()


def test_a_slow_upload_leaves_the_arena_with_its_bytes_intact():
    rig = Rig()
    request = post("/", b"{}0123456789", f"{JSON_LENGTH}: 2")
    rig.feed(request[:-5])
    assert len(rig.arena) == 1
    rig.reader.spill()
    assert len(rig.arena) == 0
    rig.feed(request[-5:])
    assert rig.requests == [(b"/", b"{}0123456789")]
    rig.assert_holds_nothing()


@pytest.mark.parametrize(
    ("size_bytes", "spill_at", "huge"),
    [
        (4 * MIB, None, False),
        (4 * MIB, MIB, True),
        (6 * MIB, 3 * MIB, True),
        (6 * MIB, 5 * MIB, False),
        (4 * MIB - 1, MIB, False),
        (MAX_ARENA_BYTES + 1, None, True),
    ],
)
def test_a_body_gets_huge_pages_once_4_mib_of_it_have_come_into_private_memory(
    monkeypatch, size_bytes, spill_at, huge
):
    rig, body, advised_at = Rig(), random.Random(0).randbytes(size_bytes), []
    advise = limits._use_huge_pages
    monkeypatch.setattr(
        limits, "_use_huge_pages", lambda view: (advise(view), advised_at.append(start + MIB))
    )
    rig.feed(head("/", f"Content-Length: {size_bytes}", f"{JSON_LENGTH}: 2"))
    for start in range(0, size_bytes, MIB):
        if start == spill_at:
            rig.reader.spill()
        rig.feed(body[start : start + MIB])
    assert advised_at == [4 * MIB] * huge
    assert rig.requests == [(b"/", body)]
    rig.assert_holds_nothing()


def test_a_body_beyond_the_arenas_share_waits_in_private_memory():
    rig = Rig()
    rig.feed(head("/", f"Content-Length: {MAX_ARENA_BYTES + 1}", f"{JSON_LENGTH}: 2"))
    assert (len(rig.arena), len(rig.reader.buffer())) == (0, MAX_ARENA_BYTES + 1)


@pytest.mark.parametrize("json_length", [0, 1, 63, 64, 100])
def test_a_binary_tail_lands_aligned(json_length):
    rig = Rig()
    _, start = Upload(rig.uploads, 200, rig.arena, json_length).publish()
    assert (start + json_length) % ALIGNMENT_BYTES == 0


def test_a_body_that_overdraws_the_account_is_refused_and_refunded():
    rig = Rig()
    rig.uploads.charge(DEFAULT_BYTES - 10)
    request = post("/", bytes(100), f"{JSON_LENGTH}: 2")
    rig.feed(request[:-95])
    with pytest.raises(ShoalError) as caught:
        rig.feed(request[-95:])
    assert caught.value.code is Code.UNAVAILABLE
    rig.reader.close()
    rig.uploads.refund(DEFAULT_BYTES - 10)
    rig.assert_holds_nothing()


def test_a_body_that_must_wait_is_charged_but_a_small_one_is_never_refused():
    rig = Rig()
    rig.uploads.charge(DEFAULT_BYTES)
    with pytest.raises(ShoalError, match="--max-buffered-bytes"):
        rig.uploads.keep(bytes(SMALL_BYTES + 1))
    kept = rig.uploads.keep(bytes(SMALL_BYTES))
    assert rig.uploads.budget.used_bytes == DEFAULT_BYTES + SMALL_BYTES
    kept.close()
    rig.uploads.refund(DEFAULT_BYTES)
    rig.assert_holds_nothing()


@pytest.mark.parametrize(
    "beginning",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\nName: ",
        head("/", "Transfer-Encoding: chunked") + b"1;extension=",
        head("/", "Transfer-Encoding: chunked") + b"0\r\nTrailer: ",
    ],
    ids=["target", "header", "chunk extension", "trailer"],
)
def test_no_line_may_go_on_for_ever(beginning):
    with pytest.raises(HttpError) as caught:
        Rig().feed(beginning + b"a" * (256 << 10))
    assert caught.value.status == 431
