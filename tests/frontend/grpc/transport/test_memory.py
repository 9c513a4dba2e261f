"""Flow control keeps uploads and unread responses within --max-buffered-bytes."""

import ngh2
import pytest

from shoal.frontend.buffers import SMALL_BYTES
from tests.frontend.grpc.transport.rig import KIB, MIB, with_rig
from tests.support.clients.http2 import message, prefix

BUDGET = 16 * MIB
WINDOW = ngh2.Setting.INITIAL_WINDOW_SIZE
small_budget = with_rig(max_buffered_bytes=BUDGET)


@pytest.mark.parametrize("connections", [1, 24])
@small_budget
async def test_uploads_that_together_exceed_the_budget_all_arrive(rig, connections):
    wires, data = [await rig.connect() for _ in range(connections)], message(bytes(3 * MIB))
    calls = [wire.start("/size", data, end=True) for wire in wires * (24 // connections)]
    await rig.run_until(lambda: all(call.closed for call in calls))
    assert [call.responses for call in calls] == [[b"%d" % (3 * MIB)]] * 24
    assert (rig.refusals, rig.budget.used_bytes) == ([], 0)


@small_budget
async def test_a_message_may_take_the_whole_budget(rig):
    call = (await rig.connect()).call("/size", bytes(BUDGET - 5))
    await rig.run_until(lambda: call.closed)
    assert call.status == "OK"


@small_budget
async def test_a_declared_size_reserves_nothing_against_http(rig):
    (await rig.connect()).start("/size", prefix(BUDGET - MIB), bytes(8 * KIB))
    await rig.settle()
    assert (rig.budget.used_bytes, rig.admission.promised_bytes > BUDGET / 2) == (8 * KIB, True)
    rig.budget.charge_upload(BUDGET - MIB)
    rig.budget.refund_upload(BUDGET - MIB)


@small_budget
async def test_a_stalled_upload_loses_its_call_only_if_another_needs_the_memory(rig):
    wire = await rig.connect()
    stalled = wire.start("/size", prefix(10 * MIB), bytes(9 * MIB))
    await rig.settle()
    await rig.let_uploads_stall()
    small = wire.call("/size", bytes(2 * MIB))
    await rig.run_until(lambda: small.closed)
    assert (stalled.status, small.status) == (None, "OK")
    large = wire.call("/size", bytes(8 * MIB))
    await rig.run_until(lambda: large.closed)
    assert (stalled.status, large.status) == ("UNAVAILABLE", "OK")
    assert "stopped arriving" in stalled.details


@with_rig(max_buffered_bytes=1 << 30)
async def test_an_image_arrives_while_another_client_has_the_whole_promise(rig):
    (await rig.connect()).start("/size", prefix(1000 * MIB), bytes(8 * KIB))
    wire = await rig.connect()
    for _ in range(3):
        call = wire.call("/size", bytes(602_112))
        await rig.settle()
        assert (call.status, rig.admission.promised_bytes > 999 * MIB) == ("OK", True)


@with_rig(max_buffered_bytes=64 * MIB)
async def test_a_connection_with_many_waiting_messages_has_narrow_windows_meanwhile(rig):
    wire = await rig.connect()
    calls = [wire.start("/size", prefix(40 * MIB), bytes(8 * KIB)) for _ in range(8)]
    await rig.settle()
    assert wire.h2.remote_settings[WINDOW] == 64 * KIB
    for call in calls:
        wire.h2.reset_stream(call.stream)
    await rig.tick()
    assert wire.h2.remote_settings[WINDOW] == 256 * KIB


@small_budget
async def test_waiting_messages_leave_the_admitted_one_its_memory(rig):
    honest, crowd = await rig.connect(), await rig.connect()
    admitted = honest.start("/size", prefix(11 * MIB), bytes(MIB))
    await rig.settle()
    waiting = [crowd.start("/size", prefix(8 * MIB), bytes(64 * KIB - 5)) for _ in range(200)]
    await rig.settle()
    honest.send(admitted, bytes(10 * MIB), end=True)
    await rig.settle()
    assert admitted.status == "OK"
    assert (waiting[0].status, waiting[-1].status) == (None, "UNAVAILABLE")


@small_budget
async def test_the_wait_for_memory_has_a_limit(rig):
    wire = await rig.connect()
    rig.budget.charge_upload(BUDGET - MIB)  # As HTTP's uploads would.
    call = wire.call("/size", bytes(2 * MIB))
    await rig.tick(61)
    rig.budget.refund_upload(BUDGET - MIB)
    assert (call.status, "waited 60 s for memory" in call.details) == ("UNAVAILABLE", True)


@pytest.mark.parametrize("path", ["/echo", "/stream"])
@small_budget
async def test_an_unread_response_is_dropped_and_its_connection_goes_on(rig, path):
    wire = await rig.connect()
    held, unread = wire.call("/hold"), wire.call(path, bytes(10 * MIB), reads=False)
    await rig.tick(1)
    prompt = wire.call("/zeros", b"%d" % (10 * MIB))
    await rig.settle()
    assert (unread.reset, prompt.status, held.closed) == ("ENHANCE_YOUR_CALM", "OK", False)
    assert rig.budget.used_bytes == 0


@with_rig(max_buffered_bytes=4 * MIB)
async def test_small_unread_responses_are_bounded_too(rig):
    for _ in range(6):
        wire = await rig.connect()
        wire.h2.update_settings({WINDOW: 0})
        for _ in range(64):
            wire.call("/zeros", b"60000")
        await rig.tick(1)
    assert 3 * MIB < rig.budget.used_bytes <= 4 * MIB


@with_rig(max_buffered_bytes=4 * MIB)
async def test_a_burst_of_small_unread_responses_on_one_connection_is_bounded(rig):
    wire = await rig.connect()
    wire.h2.update_settings({WINDOW: 0})
    calls = [wire.call("/zeros", b"60000") for _ in range(400)]
    await rig.settle()
    assert rig.budget.used_bytes <= 129 * SMALL_BYTES
    assert any(call.status == "UNAVAILABLE" or call.reset for call in calls)


@small_budget
async def test_a_response_that_the_frontend_has_yet_to_write_is_not_stalled(rig):
    wire = await rig.connect()
    call = wire.call("/zeros", b"%d" % (10 * MIB))
    wire.exchange()
    rig.clock.now_s += 1
    assert not rig.budget.make_room(10 * MIB)
    await rig.settle()
    assert call.status == "OK"


@with_rig()
async def test_a_lone_response_must_be_read_in_time(rig):
    wire = await rig.connect()
    call = wire.call("/zeros", b"%d" % MIB, reads=False)
    await rig.tick(61)
    assert (call.reset, rig.budget.used_bytes, wire.closed) == ("CANCEL", 0, False)


@with_rig()
async def test_a_blocked_connection_carries_on_where_it_stopped(rig):
    wire = await rig.connect()
    wire.set_blocked(True)
    calls = [wire.call("/echo", bytes([index]) * 100 * KIB) for index in range(40)]
    await rig.settle()
    assert wire.paused
    wire.set_blocked(False)
    await rig.settle()
    assert [call.responses for call in calls] == [[bytes([n]) * 100 * KIB] for n in range(40)]
