"""Requests are put together however frames divide them, and a bad one fails only its own call."""

import random
import time

import ngh2
import pytest

from shoal.frontend.grpc.transport.header_spaces import allow_spaces_around_values
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES
from tests.frontend.grpc.transport.rig import KIB, MIB, with_rig
from tests.support.clients.http2 import message, prefix


async def send_divided(rig, wire, path, data, *places):
    """Make a call whose frames end at these places."""
    call = wire.start(path)
    for start, end in zip((0, *places), (*places, len(data)), strict=True):
        if not call.closed:
            wire.send(call, data[start:end], end=end == len(data))
        wire.inbound += wire.output()
    await rig.settle()
    return call


@with_rig()
async def test_small_messages_may_be_divided_anywhere(rig):
    wire, sent = await rig.connect(), [b"one", b"", b"three"]
    data = b"".join(map(message, sent))
    for second in range(1, len(data)):
        for first in range(second):
            call = await send_divided(rig, wire, "/stream", data, first, second)
            assert (call.status, call.responses) == ("OK", sent)
        call = await send_divided(rig, wire, "/echo", data, second)
        assert (call.status, call.responses) == ("OK", sent[:1])
    assert rig.budget.used_bytes == 0


@with_rig()
async def test_large_messages_may_be_divided_anywhere_near_their_ends(rig):
    wire, chance = await rig.connect(), random.Random(0)
    sent = [chance.randbytes(size) for size in (32 * KIB + 1, 3, 40 * KIB, 32 * KIB)]
    data = b"".join(map(message, sent))
    for edge in (7, 4 * KIB, 32 * KIB + 9, 72 * KIB + 19):
        for place in range(edge - 7, edge + 8):
            call = await send_divided(rig, wire, "/stream", data, place)
            assert (call.status, call.responses) == ("OK", sent)
    assert rig.budget.used_bytes == 0


@with_rig()
async def test_an_upload_may_pause(rig):
    wire, data = await rig.connect(), message(random.Random(0).randbytes(5 * MIB))
    call = wire.start("/echo", data[: 3 * MIB])
    await rig.tick(2)
    wire.send(call, data[3 * MIB :], end=True)
    await rig.settle()
    assert (call.status, call.data) == ("OK", data)


LARGE = bytes(100 * KIB)
# What is sent, its metadata, the status, and some words of the error.
BAD = {
    "no request": (b"", {}, "INTERNAL", "without a request"),
    "half a prefix": (bytes(3), {}, "INTERNAL", "in the middle"),
    "half a large message": (prefix(MIB) + LARGE, {}, "INTERNAL", "in the middle"),
    "too large": (message(bytes(MIB + 1)), {}, "RESOURCE_EXHAUSTED", "--grpc-max-input-size"),
    "an unknown flag": (message(b"a", 2), {"grpc-encoding": "gzip"}, "INTERNAL", "begins with 2"),
    "no encoding": (message(LARGE, 1), {}, "INTERNAL", "no grpc-encoding"),
    "identity": (message(b"a", 1), {"grpc-encoding": "identity"}, "INTERNAL", "no grpc-encoding"),
    "another encoding": (message(b"a", 1), {"grpc-encoding": "zstd"}, "UNIMPLEMENTED", "zstd"),
    "metadata": (message(LARGE), {"a": "a" * MAX_HEAD_BYTES}, "RESOURCE_EXHAUSTED", "metadata"),
    "JSON": (b"{}", {"content-type": "application/json"}, "INTERNAL", "only gRPC"),
    "a GET": (b"", {":method": "GET"}, "INTERNAL", "only gRPC"),
}


@pytest.mark.parametrize("case", BAD)
@with_rig(grpc_max_input_size=MIB)
async def test_a_bad_call_is_told_why_and_harms_no_other(rig, case):
    data, metadata, status, words = BAD[case]
    wire = await rig.connect()
    bad = wire.start("/echo", data, metadata=metadata, end=True)
    good = wire.call("/echo", LARGE)
    await rig.settle()
    assert (bad.status, bad.closed, good.responses) == (status, True, [LARGE])
    assert words in bad.details
    assert bad.fields[":status"] == ("415" if words == "only gRPC" else "200")
    assert status != "UNIMPLEMENTED" or "gzip" in bad.fields["grpc-accept-encoding"]
    assert (rig.budget.used_bytes, rig.resources.open_calls) == (0, 0)


@with_rig()
async def test_what_follows_a_lone_request_is_dropped(rig):
    wire = await rig.connect()
    call = wire.start("/size", message(LARGE), message(LARGE))
    await rig.settle()
    assert (call.responses, call.reset) == ([b"%d" % len(LARGE)], "NO_ERROR")
    assert rig.budget.used_bytes == 0


@with_rig()
async def test_many_refused_calls_are_stopped_in_a_few_writes(rig):
    wire = await rig.connect()
    calls = [wire.start("/echo", prefix(2**32 - 1)) for _ in range(500)]
    await rig.settle()
    assert {(call.status, call.reset) for call in calls} == {("RESOURCE_EXHAUSTED", "NO_ERROR")}
    assert wire.writes < 250


@with_rig()
async def test_a_request_must_arrive_in_time_but_a_stream_may_be_idle(rig):
    wire = await rig.connect()
    late = [wire.start("/echo", data) for data in (b"", bytes(2), prefix(MIB) + LARGE)]
    late.append(wire.start("/stream", bytes(2)))
    idle, held = wire.start("/stream", message(b"a")), wire.call("/hold")
    await rig.tick(59)
    assert not any(call.status for call in late)
    await rig.tick(2)
    assert all("--http-read-timeout-secs" in call.details for call in late)
    assert (idle.status, held.status, rig.budget.used_bytes) == (None, None, 0)


@with_rig()
async def test_a_deadline_ends_a_call_in_any_state(rig):
    wire, soon = await rig.connect(), {"grpc-timeout": "50m"}
    began_s = time.monotonic()
    waiting = wire.call("/hold", metadata=soon)
    uploading = wire.start("/echo", prefix(MIB), LARGE, metadata=soon)
    unread = wire.call("/zeros", b"%d" % MIB, metadata=soon, reads=False)
    await rig.run_until(lambda: waiting.closed and uploading.closed and unread.closed)
    assert (waiting.status, uploading.status) == ("DEADLINE_EXCEEDED", "DEADLINE_EXCEEDED")
    assert (unread.reset, rig.budget.used_bytes) == ("CANCEL", 0)
    assert time.monotonic() - began_s > 0.1  # A reset that beat the client's timer means CANCELLED.


@with_rig()
async def test_a_cancelled_upload_is_freed(rig):
    wire = await rig.connect()
    call = wire.start("/echo", prefix(MIB), LARGE)
    await rig.settle()
    assert rig.budget.used_bytes + rig.admission.promised_bytes == MIB
    wire.h2.reset_stream(call.stream)
    await rig.settle()
    assert (rig.budget.used_bytes, rig.admission.promised_bytes) == (0, 0)


@with_rig()
async def test_a_burst_of_messages_is_read_over_many_turns(rig):
    wire, count = await rig.connect(), 20_000
    call = wire.start("/stream", message(b"") * count, end=True)
    wire.exchange()
    assert wire.paused
    await rig.settle()
    assert (call.status, len(call.responses)) == ("OK", count)


def test_nothing_is_written_into_a_session_that_is_laid_out_otherwise():
    other = ngh2.Connection(ngh2.Role.SERVER, ngh2.Configuration(auto_window_update=True))
    with pytest.raises(RuntimeError, match="not the one that Shoal requires"):
        allow_spaces_around_values(other)
