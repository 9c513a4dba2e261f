"""The transport's decisions, with values: admission, pings, eviction and the reading of headers."""

import asyncio
from types import SimpleNamespace

import pytest

from shoal.config.server.settings import Settings
from shoal.frontend.buffers import BufferBudget, ReplyAccount
from shoal.frontend.grpc.statuses import Status
from shoal.frontend.grpc.transport.admission import Admission
from shoal.frontend.grpc.transport.eviction import choose_evicted
from shoal.frontend.grpc.transport.head import read_head
from shoal.frontend.grpc.transport.keepalive import KeepAlive
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES
from tests.support.clients.http2 import call_fields

MIB = 1 << 20


class Message:
    """A large message, which charges the budget as a reader would."""

    def __init__(self, world, size_mib, connection="a", arrived_mib=0):
        self.world, self.error = world, None
        self.ticket = world.admission.apply(self, connection, size_mib * MIB, 0)
        self.arrive(arrived_mib)

    def arrive(self, size_mib):
        self.world.budget.charge_upload(int(size_mib * MIB))
        arrived_bytes = self.ticket.arrived_bytes + int(size_mib * MIB)
        self.world.admission.note_arrival(self.ticket, arrived_bytes)

    def end(self):
        self.world.budget.refund_upload(self.ticket.arrived_bytes)
        self.world.admission.release(self.ticket)

    def on_admitted(self):
        self.world.admitted.append(self)

    def refuse_upload(self, error):
        self.error = error.message
        self.end()


@pytest.fixture
def world(monkeypatch):
    """A budget of 400 MiB, in which admitted messages may take 300. `wait` lets time pass."""
    soon = []
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: SimpleNamespace(call_soon=soon.append))
    budget = BufferBudget(Settings(max_buffered_bytes=400 * MIB), lambda refusal: None)
    admission = Admission(budget, 60)

    def wait(ticks=0):
        for _ in range(ticks):
            admission.check_progress(0.25)
        while soon:
            soon.pop()()

    return SimpleNamespace(budget=budget, admission=admission, admitted=[], wait=wait)


def test_a_message_waits_until_all_of_it_fits_and_is_not_overtaken(world):
    first, second, third = (Message(world, size) for size in (200, 200, 1))
    world.wait()
    assert (first.ticket.admitted, world.admitted) == (True, [])
    first.end()
    world.wait()
    assert world.admitted == [second, third]


def test_connections_take_turns(world):
    current, *queued = (Message(world, 200) for _ in range(4))
    other = Message(world, 200, "b")
    for _ in range(4):
        current.end()
        world.wait()
        current = world.admitted[-1]
    assert world.admitted == [queued[0], other, *queued[1:]]


def test_a_message_that_cannot_fit_yet_holds_up_no_other(world):
    world.budget.charge_upload(100 * MIB)
    large, small = Message(world, 350), Message(world, 10)
    world.wait()
    small.end()
    world.budget.refund_upload(100 * MIB)
    world.wait()
    assert world.admitted == [small, large]


@pytest.mark.parametrize(("mib_per_tick", "stalls"), [(0, True), (0.1, True), (2, False)])
def test_a_promise_needs_a_rate_that_would_finish_in_time(world, mib_per_tick, stalls):
    slow, other = Message(world, 290), Message(world, 50, "b")
    for tick in range(12):
        assert tick > 4 or not other.ticket.admitted
        slow.arrive(mib_per_tick)
        world.wait(1)
    assert (slow.error, other.ticket.admitted) == (None, stalls)


def test_an_upload_that_resumes_has_its_promise_again(world):
    message = Message(world, 100)
    world.wait(5)
    assert world.admission.promised_bytes == 0
    message.arrive(10)
    world.wait(1)
    assert world.admission.promised_bytes == 90 * MIB


def test_the_largest_stalled_uploads_give_way_and_no_more_than_are_needed(world):
    stalled = [Message(world, 100, arrived_mib=size) for size in (50, 99, 70)]
    world.wait(6)
    new = Message(world, 150)
    world.wait()
    assert ([bool(one.error) for one in stalled], world.admitted) == ([False, True, False], [new])


@pytest.mark.parametrize(("arrived_mib", "is_refused"), [(99, True), (1, False)])
def test_while_others_arrive_a_stalled_upload_gives_way_only_if_that_helps(
    world, arrived_mib, is_refused
):
    stalled = Message(world, 100, arrived_mib=arrived_mib)
    world.wait(6)
    Message(world, 200)
    new = Message(world, 60 if is_refused else 150)
    world.wait()
    assert (bool(stalled.error), new.ticket.admitted) == (is_refused, is_refused)


def test_the_longest_queue_loses_its_newest_when_too_much_waits(world):
    Message(world, 300)
    crowd = [Message(world, 50, arrived_mib=30) for _ in range(3)]
    other = Message(world, 50, "b", arrived_mib=30)
    world.wait()
    assert [bool(one.error) for one in (*crowd, other)] == [False, False, True, False]


def test_a_burst_of_replies_does_not_search_every_account_for_each():
    budget, asked = BufferBudget(Settings(max_buffered_bytes=MIB), lambda refusal: None), []

    class Stalled(ReplyAccount):
        def waited_s(self):
            asked.append(self)
            return 1

        def drop(self):
            pass

    for _ in range(16_384):
        Stalled(budget).add(64)
    for _ in range(100):
        assert budget.make_room(64)
        Stalled(budget).add(64)
    assert (len(budget.accounts), len(asked) < 10 * 16_384) == (16_384, True)


PERMIT = {"grpc_keepalive_permit_without_calls": True}


@pytest.mark.parametrize(
    ("settings", "has_calls", "period_s", "allowed"),
    [
        ({}, True, 300, 9),
        ({}, True, 299, 3),
        ({}, False, 300, 3),
        ({}, False, 7200, 9),
        (PERMIT, False, 300, 9),
        ({"grpc_http2_max_ping_strikes": 0}, True, 1, 9),
        ({"grpc_http2_min_recv_ping_interval_without_data": 1000}, True, 1, 9),
    ],
)
def test_pings_that_come_too_soon_are_strikes(settings, has_calls, period_s, allowed):
    keepalive = KeepAlive(Settings(**settings))
    assert sum(keepalive.allows_ping(n * period_s, has_calls) for n in range(9)) == allowed


def test_a_silent_client_is_pinged_twice_and_then_only_after_data():
    keepalive = KeepAlive(Settings(grpc_keepalive_time=10_000))
    assert not keepalive.should_ping(9, 0, True)
    assert not keepalive.should_ping(10, 0, False)
    assert keepalive.should_ping(10, 0, True)
    assert not keepalive.should_ping(25, 0, True)
    assert (keepalive.is_dead(30, 0), keepalive.is_dead(31, 0)) == (False, True)
    assert not keepalive.is_dead(31, 11)
    assert keepalive.should_ping(31, 11, True)
    assert not keepalive.is_dead(99, 32)
    assert not keepalive.should_ping(99, 32, True)
    keepalive.note_data()
    assert keepalive.should_ping(99, 32, True)


class Seen:
    """What eviction sees of a connection. Each call is the list of the models that it waits for."""

    def __init__(self, active_s, *calls):
        self.active_s, self.writer = active_s, SimpleNamespace(written_s=active_s)
        streams = {n: SimpleNamespace(awaited=models.copy) for n, models in enumerate(calls)}
        self.session = SimpleNamespace(streams=streams)


@pytest.mark.parametrize(
    ("wanted", "idle", "busy"),
    [
        (8, "", ""),
        (7, "quiet", ""),
        (5, "quiet unused", ""),  # The one that is too new is waited for.
        (4, "quiet unused stream", ""),
        (3, "quiet unused stream", "newer"),
        (0, "quiet unused stream", "newer older mixed"),
    ],
)
def test_the_least_useful_connections_are_evicted_first(wanted, idle, busy):
    seen = {
        "stream": Seen(0, []),
        "older": Seen(1, ["stuck"]),
        "unused": Seen(5),
        "quiet": Seen(2),
        "newer": Seen(1, ["stuck"]),
        "mixed": Seen(1, ["stuck"], ["fine"]),
        "other": Seen(1, ["other"]),
        "new": Seen(11),
    }
    expected = tuple([seen[name] for name in names.split()] for names in (idle, busy))
    assert choose_evicted(list(seen.values()), wanted, 10) == expected


def head(metadata):
    return read_head(call_fields("/a/b", metadata))


@pytest.mark.parametrize(
    ("text", "timeout_s"),
    [("2H", 7200), ("3M", 180), ("4S", 4), ("5m", 5e-3), ("6u", 6e-6), ("7n", 7e-9), ("0S", 0)]
    + [(text, None) for text in ("", "5", "S", "-1S", "1.5S", "1s", "99999999H")],
)
def test_a_timeout_is_read_or_is_no_deadline(text, timeout_s):
    assert head({"grpc-timeout": text}).timeout_s == pytest.approx(timeout_s)


def test_metadata_leaves_out_the_protocols_fields_and_decodes_binary_ones():
    metadata = {"grpc-timeout": "1S", "a": "AAE", "b-bin": "AAE", "c-bin": "AAE=", "d-bin": "A"}
    expected = {b"a": b"AAE", b"b-bin": b"\0\1", b"c-bin": b"\0\1", b"d-bin": b"A"}
    assert dict(head(metadata)) == expected


@pytest.mark.parametrize(
    ("accepted", "chosen"),
    [("identity, deflate, gzip", b"gzip"), ("deflate", b"deflate"), ("br", None)],
)
def test_a_response_is_compressed_only_as_the_client_accepts(accepted, chosen):
    assert head({"grpc-accept-encoding": accepted}).response_encoding() == chosen


def test_the_limit_on_metadata_is_exact():
    room = MAX_HEAD_BYTES - head({"a": ""}).size_bytes
    assert head({"a": "a" * room}).refusal is None
    assert head({"a": "a" * (room + 1)}).refusal[0] is Status.RESOURCE_EXHAUSTED
    assert head({"content-type": "application/grpc+proto"}).refusal is None
