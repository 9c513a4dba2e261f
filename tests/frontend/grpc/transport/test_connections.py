"""A connection's limits, its pings, and the ways in which it ends."""

import asyncio
import random

import ngh2
import pytest

from shoal.frontend.grpc.transport import connection
from shoal.frontend.grpc.transport import http2 as adapter
from shoal.frontend.grpc.transport.carrier import MAX_OPEN_CALLS, RESERVED_CALLS
from shoal.frontend.grpc.transport.http2 import MAX_STREAMS
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES
from tests.frontend.grpc.transport.rig import with_rig
from tests.support.clients import http2
from tests.support.clients.http2 import frame

HELLO = http2.PREFACE + http2.ACKNOWLEDGEMENT
ANY_STREAM = 2**31 - 1
CALM = ngh2.ErrorCode.ENHANCE_YOUR_CALM


def last_streams(wire):
    return [one.last_stream_id for one in wire.goaways]


@with_rig()
async def test_a_client_queues_the_calls_beyond_the_limit_on_streams(rig):
    wire = await rig.connect()
    first, *_ = [wire.call("/hold") for _ in range(MAX_STREAMS)]
    last = wire.call("/echo")
    await rig.settle()
    assert (rig.resources.open_calls, last.status) == (MAX_STREAMS, None)
    wire.h2.reset_stream(first.stream)
    await rig.settle()
    assert last.status == "OK"
    wire.close()
    await asyncio.sleep(0)
    assert rig.resources.open_calls > 0  # So many are closed over several turns.


@with_rig()
async def test_a_full_frontend_still_gives_each_connection_a_few_calls(rig):
    wire = await rig.connect()
    rig.resources.open_calls += MAX_OPEN_CALLS
    *held, refused = [wire.call("/hold") for _ in range(RESERVED_CALLS + 1)]
    await rig.settle()
    rig.resources.open_calls -= MAX_OPEN_CALLS
    assert ({call.status for call in held}, refused.status) == ({None}, "UNAVAILABLE")
    assert str(MAX_OPEN_CALLS) in refused.details


@with_rig()
async def test_refusals_that_are_never_read_do_not_pile_up(rig):
    wire = await rig.connect()
    rig.resources.open_calls += 2 * MAX_OPEN_CALLS
    wire.set_blocked(True)
    for _ in range(100):
        wire.call("/hold")
    await rig.tick()
    rig.resources.open_calls -= 2 * MAX_OPEN_CALLS
    assert wire.closed


@with_rig()
async def test_a_client_that_reads_nothing_is_not_read_for_ever(rig):
    wire = await rig.raw(HELLO)
    wire.set_blocked(True)
    wire.inbound = frame(0xFF, payload=bytes(16_000)) * 200  # These make no events.
    await rig.settle()
    assert wire.inbound
    await rig.tick(61)
    assert wire.closed


@with_rig()
async def test_large_metadata_is_charged_and_not_kept_after_its_call(rig):
    wire = await rig.connect()
    call = wire.call("/hold", metadata={"a": "a" * 30_000})
    await rig.settle()
    assert rig.budget.used_bytes > 30_000
    wire.h2.reset_stream(call.stream)
    await rig.settle()
    assert (rig.budget.used_bytes, wire.connection._head.size_bytes) == (0, 0)


def bomb(repeats, calls):
    """Put a field of 4,000 bytes in the compression table, and then name it with one byte."""
    block = http2.head_block("/hold")
    indexed = b"\x40\1a\x7f\xa1\x1e" + b"a" * 4000
    blocks = [block + indexed] + [block + b"\xbe" * repeats] * calls
    return b"".join(
        frame(http2.HEADERS, http2.END_HEADERS, 2 * n + 1, one) for n, one in enumerate(blocks)
    )


HOSTILE = {
    "HTTP/1.1": b"GET / HTTP/1.1\r\nHost: test\r\n\r\n",
    "a frame in the wrong place": HELLO + frame(http2.DATA, 0, 0, b"a"),
    "one header bomb": HELLO + bomb(1000, 1),
    "many header bombs": HELLO + bomb(15, 500),
    "endless headers": HELLO + frame(http2.HEADERS, 0, 1) + frame(9, 0, 1) * 100,
    "a flood of SETTINGS": HELLO + frame(http2.SETTINGS, payload=b"\0\4\0\1\0\0") * 500,
    "a flood of GOAWAY": HELLO
    + http2.call_head(1, "/hold")
    + frame(http2.GOAWAY, payload=bytes(8)) * 500,
    "a flood of pings": HELLO + frame(http2.PING, payload=bytes(8)) * 5000,
}


@pytest.mark.parametrize("case", HOSTILE)
@with_rig()
async def test_a_connection_that_breaks_the_rules_is_ended(rig, case):
    wire = await rig.raw(HOSTILE[case])
    assert (wire.ended, rig.resources.open_calls, rig.begun <= 1) == (True, 0, True)
    await rig.tick(2)
    assert wire.closed


@with_rig()
async def test_a_read_that_is_slow_to_parse_is_finished_in_later_turns(rig, monkeypatch):
    wire, data = await rig.connect(), random.Random(0).randbytes(200_000)
    monkeypatch.setattr(connection, "TURN_S", 0.0001)
    monkeypatch.setattr(adapter, "_SLICE_BYTES", 1000)
    call = wire.call("/echo", data)
    wire.exchange()
    assert wire.paused
    assert not rig.budget.used_bytes
    await rig.settle()
    assert call.responses == [data]


@with_rig()
async def test_connections_that_are_behind_share_one_turn(rig):
    burst = b"".join(http2.empty_call(stream, "/echo") for stream in range(1, 2000, 2))
    wires = [await rig.raw(HELLO) for _ in range(8)]
    most_s = 0
    for wire in wires:
        wire.inbound = burst
    for turn in range(12):
        started_s = rig.clock.now_s
        await asyncio.sleep(0)
        most_s = max(most_s, rig.clock.now_s - started_s)
        for wire in wires:
            while wire.exchange():
                pass
            assert turn or wire.paused
    assert 0 < most_s < 3 * connection.TURN_S
    await rig.settle()
    assert rig.begun == 8000


@with_rig()
async def test_a_client_is_told_how_much_metadata_would_end_its_connection(rig):
    wire = await rig.connect()
    assert wire.h2.remote_settings[ngh2.Setting.MAX_HEADER_LIST_SIZE] == 2 * MAX_HEAD_BYTES
    wire.call("/echo", metadata={"a": "a" * MAX_HEAD_BYTES, "b": "b" * MAX_HEAD_BYTES})
    await rig.settle()
    assert wire.ended


@with_rig()
async def test_a_client_must_greet_in_time(rig):
    wire = await rig.raw(http2.PREFACE[:10])
    await rig.tick(9)
    assert not wire.closed
    await rig.tick(2)
    assert wire.closed


@with_rig()
async def test_only_a_connection_without_calls_is_idle(rig):
    idle, busy = await rig.connect(), await rig.connect()
    busy.start("/stream")
    for after_s, is_over in ((74, False), (2, True)):
        await rig.tick(after_s)
        assert (bool(idle.goaways), busy.goaways) == (is_over, [])
    await rig.tick(2)
    assert idle.ended


@with_rig()
async def test_headers_that_never_end_do_not_keep_an_idle_connection(rig):
    wire = await rig.raw(HELLO + frame(http2.HEADERS, 0, 1, http2.head_block("/echo")))
    for _ in range(3):
        await rig.tick(100)
    assert wire.ended


@with_rig()
async def test_a_connection_that_cannot_finish_closing_is_aborted(rig):
    wire, aborted = await rig.connect(), []
    wire.is_closing, wire.abort = lambda: True, lambda: aborted.append(True)
    await rig.tick(2)
    assert aborted


@with_rig()
async def test_pings_are_strikes_unless_responses_come_between(rig):
    wire = await rig.connect()
    for _ in range(10):
        wire.call("/echo")
        await rig.settle()
        wire.h2.ping()
        await rig.settle()
    for _ in range(3):
        assert not wire.goaways
        wire.h2.ping()
        await rig.settle()
    (goaway,) = wire.goaways
    assert (goaway.error_code, goaway.debug_data, wire.ended) == (CALM, b"too_many_pings", True)


@with_rig(grpc_keepalive_time=5000, grpc_keepalive_timeout=1000)
async def test_a_client_that_answers_no_ping_is_dropped(rig):
    wire = await rig.connect()
    wire.call("/hold")
    await rig.settle()
    wire.mute = True
    await rig.tick(6)
    assert not wire.closed
    await rig.tick(2)
    assert wire.closed


@with_rig(grpc_max_connection_age=10_000, grpc_max_connection_age_grace=30_000)
async def test_an_old_connection_serves_the_calls_that_crossed_its_first_goaway(rig):
    wire = await rig.connect()
    crossing, held = wire.start("/echo"), wire.call("/hold")
    wire.inbound = wire.output()
    wire.check_time(rig.clock.now_s + 12)
    await rig.settle()
    assert last_streams(wire) == [ANY_STREAM, held.stream]
    wire.send(crossing, http2.message(b"late"), end=True)
    await rig.settle()
    assert (crossing.responses, wire.ended) == ([b"late"], False)
    await rig.tick(42)
    assert (held.status, "age-grace" in held.details, wire.closed) == ("UNAVAILABLE", True, True)


@with_rig(grpc_max_connection_age=10_000)
async def test_a_call_that_the_last_goaway_disowns_never_runs(rig):
    wire = await rig.connect()
    held = wire.call("/hold")
    await rig.settle()
    wire.set_blocked(True)
    await rig.tick(12)
    await rig.tick(8)
    late = wire.call("/echo")
    await rig.settle()
    wire.set_blocked(False)
    await rig.settle()
    assert (last_streams(wire)[-1], late.closed, rig.begun) == (held.stream, True, 1)


@with_rig()
async def test_a_stop_ends_streams_finishes_calls_and_at_last_evicts(rig):
    wire, stuck = await rig.connect(), await rig.connect()
    stream, unfinished, held = wire.start("/stream"), wire.start("/echo"), stuck.call("/hold")
    await rig.settle()
    stopping = asyncio.create_task(rig.port.finish(30))
    await rig.run_until(lambda: stream.closed)
    wire.send(unfinished, http2.message(b"late"), end=True)
    await rig.run_until(lambda: wire.ended)
    assert (unfinished.responses, held.status, stopping.done()) == ([b"late"], None, False)
    rig.clock.now_s += 30
    await stopping
    await rig.settle()
    assert (held.status, "--exit-timeout-secs" in held.details) == ("UNAVAILABLE", True)


@with_rig(http_max_connections=8)
async def test_a_full_port_closes_silent_connections_and_keeps_those_with_calls(rig):
    streaming = await rig.connect()
    streaming.start("/stream")
    await rig.settle()
    silent = [await rig.raw(b"") for _ in range(7)]
    rig.clock.now_s += 0.02
    call = (await rig.connect()).call("/echo")
    await rig.settle()
    assert (call.status, streaming.closed, silent[0].closed) == ("OK", False, True)
