"""HTTP/1.1 itself, byte by byte."""

import gzip
import socket
import struct

import pytest

from tests.support.clients.raw_http import (
    ECHO,
    LIVE,
    Client,
    chunked,
    exchange,
    head,
    integers,
    post,
    post_binary,
)
from tests.support.server import wait_for
from tests.support.servers.frontend_models import connections, server_fixture

server = server_fixture(["echo"])

BODY = integers(7)
SEVEN = {"out_INT32": [7]}
LENGTH = f"Content-Length: {len(BODY)}"


def test_a_connection_outlasts_errors_in_its_requests(server):
    requests = [post(ECHO, b"{"), post("/none", BODY), head(ECHO, method="GET"), post(ECHO, BODY)]
    with Client(server) as client:
        for request, status in zip(requests, [400, 404, 405, 200], strict=True):
            client.send(request)
            assert client.reply().status == status


def test_pipelined_requests_are_answered_in_order(server):
    rounds = [post(ECHO, integers(index)) + LIVE + post(ECHO, b"{") for index in range(40)]
    with Client(server, b"".join(rounds)) as client:
        for index in range(40):
            assert client.reply().outputs == {"out_INT32": [index]}
            assert [client.reply().status for _ in range(2)] == [200, 400]


def test_large_pipelined_requests_keep_their_own_bytes(server):
    tails = [bytes([index]) * 70_001 for index in range(3)]
    binary = {"binary_data_output": True}
    requests = [post_binary(ECHO, "UINT8", tail, parameters=binary) for tail in tails]
    with Client(server, b"".join(requests)) as client:
        for tail in tails:
            assert client.reply().body.endswith(b"}" + tail)


@pytest.mark.parametrize(
    ("message", "outputs"),
    [
        (post(ECHO, BODY), SEVEN),
        (chunked(ECHO, [BODY[:9], BODY[9:]], trailer=b"Digest: 1\r\n"), SEVEN),
        (post_binary(ECHO, "UINT8", b"\r\n"), {"out_UINT8": [13, 10]}),
    ],
    ids=["plain", "chunked", "binary"],
)
def test_a_request_may_be_split_at_any_byte(server, message, outputs):
    with Client(server) as client, Client(server) as bystander:
        for index in range(len(message)):
            client.send(message[index : index + 1])
            bystander.send(LIVE)  # Once it is answered, the server has read that byte alone.
            assert bystander.reply().status == 200
        assert client.reply().outputs == outputs


def test_a_chunked_body_may_be_compressed(server):
    packed = gzip.compress(BODY)
    request = chunked(ECHO, [packed[:5], packed[5:]], "Content-Encoding: gzip")
    assert exchange(server, request).outputs == SEVEN


@pytest.mark.parametrize(
    "message",
    [post(ECHO, BODY, version="1.0"), post(ECHO, BODY, "Connection: close")],
    ids=["HTTP/1.0", "close"],
)
def test_a_last_request_closes_the_connection(server, message):
    with Client(server, message) as client:
        assert client.reply().outputs == SEVEN
        assert client.rest() == b""


def test_http_10_is_kept_alive_when_it_asks(server):
    with Client(server) as client:
        for _ in range(2):
            client.send(post(ECHO, BODY, "Connection: Keep-Alive", version="1.0"))
            reply = client.reply()
            assert (reply.outputs, reply.headers["Connection"].lower()) == (SEVEN, "keep-alive")


def test_100_continue_comes_in_its_turn(server):
    with Client(server, post(ECHO, BODY) + head(ECHO, LENGTH, "Expect: 100-Continue")) as client:
        assert [client.reply().status for _ in range(2)] == [200, 100]
        client.send(BODY)
        assert client.reply().outputs == SEVEN


def test_an_offer_of_http2_is_declined_and_the_request_served(server):
    offer = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"]
    with Client(server) as client:
        for request in (post(ECHO, BODY, *offer), chunked(ECHO, [BODY], *offer)):
            client.send(request)
            assert client.reply().outputs == SEVEN


def test_a_reply_to_head_has_no_body(server):
    with Client(server, head("/v2", method="HEAD") + post(ECHO, BODY)) as client:
        assert client.reply(has_body=False).status == 405
        assert client.reply().outputs == SEVEN


def test_an_absolute_url_is_served(server):
    assert exchange(server, post(f"http://test{ECHO}", BODY)).outputs == SEVEN


def test_a_length_may_have_leading_zeros(server):
    length = "Content-Length: " + "0" * 5000 + "2"
    assert exchange(server, head("/v2/repository/index", length) + b"{}").status == 200


@pytest.mark.parametrize(
    "message",
    [
        head(ECHO, LENGTH, "Content-Length: 0") + BODY,
        chunked(ECHO, [BODY], LENGTH),
        head(ECHO, "Content-Length: -1"),
        head(ECHO, "Content-Length: 0x10"),
        head(ECHO, "Content-Length : 0"),
        head(ECHO, "Transfer-Encoding: chunked") + b"zz\r\n",
        b"\x16\x03\x01\x02\x00\x01\r\n\r\n",
    ],
    ids=["two lengths", "length and chunks", "negative", "hex", "space", "bad chunk", "TLS"],
)
def test_doubtful_framing_is_refused_and_nothing_after_it_is_read(server, message):
    with Client(server, message + LIVE) as client:
        reply = client.reply()
        assert reply.status == 400
        assert client.rest() == b""
    assert reply.error.startswith("the request is not valid HTTP")


def test_an_unknown_transfer_encoding_is_not_implemented(server):
    request = head(ECHO, "Transfer-Encoding: br, chunked") + b"0\r\n\r\n"
    assert exchange(server, request).status == 501


@pytest.mark.parametrize("pipelined", [False, True])
def test_resets_at_awkward_moments_harm_nobody_and_leak_no_descriptor(server, pipelined):
    upload = post_binary(ECHO, "UINT8", bytes(100_000))
    messages = [
        b"",
        b"junk\r\n",
        LIVE,
        upload,
        upload[:-1],
        head(ECHO, LENGTH, "Expect: 100-continue"),
    ]
    if pipelined:
        messages = [first + second for first in (upload, LIVE) for second in messages]
    with Client(server) as bystander:
        for message in messages * 5:
            with Client(server, message) as client:
                client.socket.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
            bystander.send(post(ECHO, BODY))
            assert bystander.reply().outputs == SEVEN
    wait_for(lambda: len(connections(server)) == 0, "every connection to close")
    assert "lost the scheduler" not in server.log
