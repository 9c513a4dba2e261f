"""`/generate` and `/generate_stream` on a real server."""

import json
import socket

import numpy as np
import pytest

from tests.support.server import HOST, wait_for
from tests.system.pipelines.models.scripted import (
    FINAL,
    end_stream,
    note,
    pb_utils,
    send_y,
    until,
    wait_at,
)
from tests.system.pipelines.scripted_models import (
    DECOUPLED,
    EventStream,
    add_model,
    as_parameters,
    events,
    generate,
    server_fixtures,
    wait_for_note,
)

ROUTES = ["generate", "generate_stream"]


def populate(root):
    add_model(root, "plain")
    add_model(root, "talker", DECOUPLED)


running, server = server_fixtures(populate)


def pause(request):
    send_y(request, 1)
    wait_at("go")
    send_y(request, 2, FINAL)


def test_generate_maps_keys_to_tensors_and_back(server):
    body = {"id": "mine", "x": [[1, 2]], "parameters": {"z": [10, 20]}}
    reply = server.post("/v2/models/plain/versions/1/generate", body)
    assert reply.json == {"id": "mine", "model_name": "plain", "model_version": "1", "y": [12, 23]}


def test_generate_takes_a_decoupled_model_that_answers_exactly_once(server):
    assert generate(server, "talker", 1).json["y"] == 0
    for x, count in [(0, "no response"), (2, "more than one response")]:
        reply = generate(server, "talker", x)
        assert reply.status == 400 and count in reply.error


def test_a_stream_may_have_one_event_or_none(server):
    assert events(server, "plain", 1) == [2]
    assert events(server, "talker", 0) == []


def test_events_arrive_as_they_are_made_and_the_connection_is_kept(server):
    with EventStream(server, "talker", talker=pause) as stream:
        assert next(stream) == 1
        assert stream.response.headers["Content-Type"] == "text/event-stream; charset=utf-8"
        note("go")
        assert list(stream) == [2]
        first = stream.connection.sock
        stream.connection.request("POST", "/v2/models/plain/generate", '{"x": 1}')
        assert json.load(stream.connection.getresponse())["y"] == 2
        assert stream.connection.sock is first


@pytest.mark.parametrize("header", ["", "Connection: keep-alive\r\n"])
def test_an_http_1_0_stream_has_no_chunks_and_ends_by_closing(server, header):
    head = f"POST /v2/models/talker/generate_stream HTTP/1.0\r\n{header}Content-Length: 8\r\n\r\n"
    with socket.create_connection((HOST, server.port), timeout=10) as sock:
        sock.sendall(head.encode() + b'{"x": 2}')
        with sock.makefile("rb") as reader:
            head, body = reader.read().split(b"\r\n\r\n")
    event = b'data: {"model_name":"talker","model_version":"1","y":%d}\n\n'
    assert body == event % 0 + event % 1
    assert b"keep-alive" not in head.lower()


@pytest.mark.parametrize("route", ROUTES)
def test_an_error_before_the_first_event_has_its_own_status(server, route):
    def refuse(request):
        error = pb_utils.TritonError("busy", pb_utils.TritonError.UNAVAILABLE)
        request.get_response_sender().send(pb_utils.InferenceResponse(error=error), FINAL)

    reply = server.post(f"/v2/models/talker/{route}", {"x": 0, **as_parameters({"talker": refuse})})
    body = b'{"error":"busy"}'
    expected = b"data: %s\n\n" % body if route == "generate_stream" else body
    assert (reply.status, reply.headers["Retry-After"], reply.body) == (503, "1", expected)
    assert server.post(f"/v2/models/nobody/{route}", {"x": 0}).status == 404
    assert server.get(f"/v2/models/talker/{route}").status == 405


def test_a_later_error_is_an_event_and_the_stream_goes_on(server):
    def stumble(request):
        send_y(request, 1)
        error = pb_utils.TritonError("two\n\nlines")
        request.get_response_sender().send(pb_utils.InferenceResponse(error=error))
        send_y(request, 2, FINAL)

    assert events(server, "talker", talker=stumble) == [1, "two\n\nlines", 2]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[1]",
        b"{}",
        b'{"x": null}',
        b'{"x": "one"}',
        b'{"x": {"y": 1}}',
        b'{"x": 1.5}',
        b'{"x": 99999999999}',
        b'{"x": 1, "parameters": {"x": 2}}',
        b'{"x": 1, "parameters": [1]}',
        b'{"x": 1, "stop": ["a"]}',
        b'{"x": 1, "id": 5}',
        b'{"x": 1, "big": 1%s}' % (b"0" * 30),
        b'{"x": 1, "text": "\\ud800"}',
        b'{"x": 1, "\xff": 1}',
        b'{"x": %s1%s}' % (b"[" * 2000, b"]" * 2000),
    ],
    ids=lambda body: repr(body[:40]),
)
def test_a_bad_body_is_a_400(server, body):
    for route in ROUTES:
        reply = server.post(f"/v2/models/plain/{route}", body)
        assert reply.status == 400 and reply.error, reply.body


def test_hanging_up_before_the_first_event_cancels_the_request(server):
    def await_cancel(request):
        note("began")
        until(request.is_cancelled)
        end_stream(request)
        note("cancelled")

    with EventStream(server, "talker", talker=await_cancel):
        wait_for_note("began")
    assert wait_for_note("cancelled")


def test_a_client_that_does_not_read_stops_its_producer_until_it_hangs_up(server):
    def flood(request):
        for index in range(1000):
            note("sent", index)
            send_y(request, np.zeros(1 << 16))
            if request.is_cancelled():
                note("cancelled", index)
                break
        end_stream(request)

    counts = []

    def stands_still():
        assert generate(server, "plain").status == 200
        counts.append(wait_for_note("sent"))
        return counts[-20:] == [counts[-1]] * 20

    with EventStream(server, "talker", talker=flood):
        wait_for(stands_still, "the producer to stop")
    assert wait_for_note("cancelled") < 100
