"""What clients that were written against Triton send, and look for in its answers."""

import http.client
import json
import socket

import pytest

from tests.frontend.sized import generate_request, grpc_request, infer_request, write_sized_models
from tests.support.clients.grpc_calls import channel, outcome
from tests.support.clients.raw_http import Client, exchange
from tests.support.server import HOST, LIMIT_S, Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = [f"--{wire}-header-forward-pattern=^x-" for wire in ("http", "grpc")]
    flags += ["--model-control-mode=explicit", "--load-model=*"]
    with Server(write_sized_models(tmp_path_factory.mktemp("models")), *flags, grpc=True) as server:
        yield server
        assert "Traceback" not in server.log


def events(body):
    return [json.loads(event.removeprefix(b"data: ")) for event in body.split(b"\n\n")[:-1]]


@pytest.mark.parametrize("body", [b"null", b"[]", b"{}\0", b'{"parameters":[]}'])
@pytest.mark.parametrize(
    "route", ["repository/index", "repository/models/whole/load", "logging", "trace/setting"]
)
def test_an_empty_object_as_go_php_and_c_write_it_is_taken(server, route, body):
    assert server.post(f"/v2/{route}", body).status == 200


def test_a_streams_first_error_has_a_status_and_is_an_event(server):
    reply = server.post("/v2/models/stream/generate_stream", {"size": -1})
    assert (reply.status, reply.headers.get_content_type()) == (500, "text/event-stream")
    first, *rest = events(reply.body)
    assert "the first is bad" in first["error"]
    assert [event["y"] for event in rest] == ["a"] * 3


def test_a_mistake_in_a_streams_request_is_plain_json(server):
    reply = server.post("/v2/models/stream/generate_stream", {"size": "one"})
    assert (reply.status, reply.headers.get_content_type()) == (400, "application/json")


def test_forwarded_values_arrive_unchanged(server):
    with channel(server.grpc_url) as client:
        _, parameters = outcome(client, "ModelInfer", grpc_request(-1), [("x-a", "b ")])
    assert '"x-a":"b "' in parameters.replace('": "', '":"')
    parameters = exchange(server, infer_request(-1, "x-a:  caf\xe9 ")).error
    assert json.loads(parameters[parameters.index("{") :]) == {"x-a": "caf\xe9"}


@pytest.mark.parametrize("path", ["absent", "whole/versions/7"])
def test_an_unknown_model_has_tritons_words(server, path):
    reply = server.infer(path)
    assert (reply.status, reply.error[:28]) == (404, "Request for unknown model: '")


def test_a_client_that_has_shut_down_its_sending_side_gets_every_reply(server):
    with Client(server, infer_request(0) + generate_request(0) + infer_request(9 << 20)) as client:
        client.socket.shutdown(socket.SHUT_WR)
        assert [client.reply().status for _ in range(3)] == [200] * 3
        assert client.rest() == b""


@pytest.mark.parametrize("after_head", [False, True])
def test_a_client_that_has_shut_down_its_sending_side_gets_a_whole_stream(server, after_head):
    with socket.create_connection((HOST, server.port), LIMIT_S) as sock:
        sock.sendall(generate_request(0, "stream/generate_stream"))
        if after_head:
            sock.recv(1, socket.MSG_PEEK)
        sock.shutdown(socket.SHUT_WR)
        reply = http.client.HTTPResponse(sock)
        reply.begin()
        assert [event["y"] for event in events(reply.read())] == [""] * 3
        assert sock.recv(1) == b""
