"""Unread replies and unfinished uploads share one budget, and a prompt reader is served anyway."""

import http.client
import json
import select
import socket
import time
from contextlib import ExitStack, closing

import pytest

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.buffers import SMALL_BYTES, BufferBudget, ReplyAccount
from tests.frontend.sized import generate_request, grpc_request, infer_request, write_sized_models
from tests.support.clients import http2
from tests.support.clients.grpc_calls import SERVICE, channel, infer
from tests.support.clients.raw_http import Client, exchange, head
from tests.support.server import HOST, Server, in_thread, wait_for

MIB = 1 << 20
BUDGET, REPLY, CROWD = 64 * MIB, 12 * MIB, 24
DROPS = 'shoal_server_refusals_total{cause="uploads"}'


class Reader(ReplyAccount):
    def __init__(self, budget, size_bytes, waited_s):
        super().__init__(budget)
        self.dropped, self._waited_s = False, waited_s
        self.add(size_bytes)

    def waited_s(self):
        return self._waited_s

    def drop(self):
        self.dropped = True


@pytest.fixture
def budget():
    return BufferBudget(Settings(max_buffered_bytes=4 * MIB), lambda refusal: None)


def test_the_longest_silent_readers_make_room_and_no_more_than_are_needed(budget):
    readers = [Reader(budget, MIB, waited_s) for waited_s in (1, 9, 0, 5)]
    assert Reader(budget, 0, 0).has_room(MIB)
    assert [reader.dropped for reader in readers] == [False, True, False, False]
    budget.charge_upload(2 * MIB)
    assert [reader.dropped for reader in readers] == [False, True, False, True]
    readers[1].remove(MIB)  # Its connection hears of it only later.
    assert budget.used_bytes == 4 * MIB


def test_while_all_are_reading_it_is_the_newcomer_that_is_refused(budget):
    readers = [Reader(budget, MIB, 0) for _ in range(4)]
    assert not Reader(budget, 0, 0).has_room(MIB)
    assert Reader(budget, 0, 0).has_room(SMALL_BYTES)
    with pytest.raises(ShoalError, match="too many large requests"):
        budget.charge_upload(1)
    assert not any(reader.dropped for reader in readers)


def test_a_reply_that_is_larger_than_the_budget_can_be_sent(budget):
    assert Reader(budget, 0, 0).has_room(100 * MIB)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = write_sized_models(tmp_path_factory.mktemp("models"))
    with Server(models, f"--max-buffered-bytes={BUDGET}", grpc=True) as server:
        yield server
        assert "Traceback" not in server.log


def private_bytes(server):
    (frontend,) = server.frontends()
    memory = frontend.memory_info()
    return memory.rss - memory.shared


def unread_http(request):
    def start(server):
        client = Client(server, request)
        assert client.peek().startswith((b"HTTP/1.1 200", b"HTTP/1.1 503"))
        return client

    return start


def unread_grpc(call, model):
    def start(server):
        data = grpc_request(REPLY, model)
        message = http2.frame(http2.DATA, http2.END_STREAM, 1, len(data).to_bytes(5) + data)
        first = http2.PREFACE + http2.call_head(1, f"{SERVICE}/{call}") + message
        connection = http2.Connection(server.grpc_port, first)
        next(frame for frame in connection.frames() if frame.stream == 1)
        connection.socket.sendall(http2.ACKNOWLEDGEMENT)
        return connection

    return start


UNREAD = {
    "infer": unread_http(infer_request(REPLY)),
    "generate": unread_http(generate_request(REPLY)),
    "generate_stream": unread_http(generate_request(REPLY, "stream/generate_stream")),
    "ModelInfer": unread_grpc("ModelInfer", "whole"),
    "ModelStreamInfer": unread_grpc("ModelStreamInfer", "whole"),
}


def is_served(server):
    return len(exchange(server, infer_request(REPLY)).body) > REPLY


@pytest.mark.slow
@pytest.mark.parametrize("kind", UNREAD)
def test_unread_replies_are_bounded_and_prompt_readers_are_served(server, kind):
    before_bytes, drops = private_bytes(server), server.metrics()[DROPS]
    with ExitStack() as crowd:
        for _ in range(CROWD):
            crowd.enter_context(closing(UNREAD[kind](server)))
        assert private_bytes(server) - before_bytes < BUDGET + 8 * REPLY < CROWD * REPLY
        wait_for(lambda: is_served(server), "the crowd to count as stalled")
        assert all(is_served(server) for _ in range(3))
        with channel(server.grpc_url, options=[("grpc.max_receive_message_length", -1)]) as client:
            assert len(infer(client, grpc_request(REPLY))) == REPLY
        assert server.metrics()[DROPS] > drops


@pytest.mark.slow
def test_a_client_that_keeps_reading_outlasts_newer_ones_that_do_not(server):
    with ExitStack() as crowd, socket.create_connection((HOST, server.port)) as sock:
        sock.sendall(infer_request(4 * REPLY))
        reply = http.client.HTTPResponse(sock)
        reply.begin()
        reading = in_thread(lambda: sum(map(len, iter(lambda: paced(reply), b""))))
        while not reading.done():
            crowd.enter_context(UNREAD["infer"](server))
        assert reading.result() > 4 * REPLY


def paced(reply):
    time.sleep(0.01)
    return reply.read(MIB // 4)


@pytest.mark.slow
def test_a_stream_that_is_read_is_whole(server):
    reply = server.post("/v2/models/stream/generate_stream", {"size": 2 * REPLY})
    events = [json.loads(line[6:]) for line in reply.body.split(b"\n\n")[:-1]]
    assert [len(event["y"]) for event in events] == [2 * REPLY] * 3


@pytest.mark.slow
def test_unfinished_uploads_give_way_to_a_reply(server):
    start = head("/v2/models/whole/infer", f"Content-Length: {BUDGET}") + bytes(BUDGET - MIB)
    with Client(server, start) as uploader:
        wait_for(lambda: is_served(server) and select.select([uploader.socket], [], [], 0)[0])
        reply = uploader.reply()
    assert (reply.status, "--max-buffered-bytes" in reply.error) == (503, True)
