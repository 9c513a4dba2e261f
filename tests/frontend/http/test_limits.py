"""Bad input, at each limit and just beyond it."""

import gzip
import json

import pytest

from shoal.frontend.inference.uploads import MAX_HEAD_BYTES, MAX_HEADERS
from tests.support.clients.raw_http import JSON_LENGTH, LIVE, Client, chunked, exchange, head, post
from tests.support.clients.raw_http import binary_input as binary
from tests.support.server import tensor
from tests.support.servers.frontend_models import server_fixture

LIMIT_BYTES = 200_000
GRID = "/v2/models/grid/infer"
ONE = tensor("x", "FP32", [1, 1], [1])
BODY = json.dumps({"inputs": [ONE]}).encode()
FRAMINGS = {
    "plain": lambda body: post(GRID, body),
    "chunked": lambda body: chunked(GRID, [body[:70_000], body[70_000:]]),
    "gzip": lambda body: post(GRID, gzip.compress(body, 1), "Content-Encoding: gzip"),
}
every_framing = pytest.mark.parametrize("frame", FRAMINGS.values(), ids=FRAMINGS)

server = server_fixture(
    ["grid"],
    f"--http-max-input-size={LIMIT_BYTES}",
    "--http-read-timeout-secs=1",
    "--http-keep-alive-secs=1",
)


@pytest.fixture(autouse=True)
def others_are_unharmed(server):
    yield
    assert server.infer("grid", ONE).outputs == {"out_x": [1]}


def assert_refused(reply, status, expected):
    assert (reply.status, reply.headers["Content-Type"]) == (status, "application/json")
    assert expected in reply.error


@every_framing
def test_a_body_may_be_as_large_as_the_limit(server, frame):
    assert exchange(server, frame(BODY.ljust(LIMIT_BYTES))).outputs == {"out_x": [1]}


@every_framing
@pytest.mark.parametrize("excess_bytes", [1, 12 << 20], ids=["by a byte", "still sending"])
def test_a_larger_body_is_refused_and_the_client_hears_why(server, frame, excess_bytes):
    reply = exchange(server, frame(BODY.ljust(LIMIT_BYTES + excess_bytes)))
    assert_refused(reply, 413, f"than {LIMIT_BYTES} bytes (--http-max-input-size)")


@pytest.mark.parametrize("fields", [[], ["Expect: 100-continue"]])
@pytest.mark.parametrize("length", [LIMIT_BYTES + 1, 2**63])
def test_a_declared_length_is_refused_before_any_of_it_is_sent(server, length, fields):
    reply = exchange(server, head(GRID, f"Content-Length: {length}", *fields))
    assert_refused(reply, 413, f"than {LIMIT_BYTES} bytes")


def test_json_may_be_nested_100_deep(server):
    def nested(depth):
        return server.post(
            GRID, BODY.replace(b"[1]", b"[" * (depth - 3) + b"1" + b"]" * (depth - 3))
        )

    assert nested(100).outputs == {"out_x": [1]}
    assert_refused(nested(101), 400, "nested more than 100 deep")


def test_an_empty_tensor_may_have_a_vast_dimension(server):
    reply = server.infer("grid", tensor("x", "FP32", [0, 2**53], []))
    assert reply.json["outputs"] == [tensor("out_x", "FP32", [0, 2**53], [])]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ([ONE | {"shape": [0, 2**53 + 1]}], f"'x' has shape [0, {2**53 + 1}], which is too large"),
        (
            [ONE | {"shape": [2**32, 2**32]}],
            f"'x' has shape [{2**32}, {2**32}], which is too large",
        ),
        ([ONE | {"shape": [1, 2**64 + 1]}], "input 'x' is malformed: Expected `int` <="),
        ([ONE | {"shape": [-1, -1]}], "input 'x' is malformed: Expected `int` >= 0"),
        ([ONE | {"shape": [1]}], "input 'x' has shape [1], but model 'grid' expects [-1, -1]"),
        ([ONE | {"datatype": "FP64"}], "'x' has datatype 'FP64', but model 'grid' expects 'FP32'"),
        ([ONE | {"name": "xx"}], "model 'grid' has no input 'xx'; did you mean 'x'?"),
        ([ONE, ONE], "input 'x' is given twice"),
        (
            [binary("x", "FP32", [1, 1], 4)],
            f"'x' has binary data, which needs the header {JSON_LENGTH}",
        ),
        ([binary("x", "FP32", [1, 1], -4)], "'binary_data_size' of input 'x' must be an unsigned"),
    ],
)
def test_a_bad_tensor_is_named_and_never_queued(server, inputs, expected):
    before = server.statistics("grid")
    assert_refused(server.infer("grid", *inputs), 400, expected)
    assert server.statistics("grid") == before


@pytest.mark.parametrize(
    ("tail_bytes", "length", "expected"),
    [
        (3, "{}", "input 'x' declares 4 bytes of binary data, but the body has only 3 left"),
        (5, "{}", "the body has 1 bytes more than"),
        (4, "9{}", "but the body has only"),
        (4, "-{}", "must be a number of bytes"),
    ],
)
def test_a_binary_tail_must_be_as_long_as_declared(server, tail_bytes, length, expected):
    text = json.dumps({"inputs": [binary("x", "FP32", [1, 1], 4)]}).encode()
    reply = server.post(GRID, text + bytes(tail_bytes), {JSON_LENGTH: length.format(len(text))})
    assert_refused(reply, 400, expected)


def test_a_head_may_be_as_large_as_its_limit(server):
    def padded(size_bytes):
        used_bytes = len("/v2" + "Host" + "test" + "Pad")
        return head("/v2", "Pad: " + "a" * (size_bytes - used_bytes), method="GET")

    assert exchange(server, padded(MAX_HEAD_BYTES)).status == 200
    assert_refused(exchange(server, padded(MAX_HEAD_BYTES + 1)), 431, "exceed 32768 bytes")


def test_a_head_may_have_as_many_fields_as_its_limit(server):
    def crowded(count):
        return head("/v2", *(f"F{index}: 1" for index in range(count - 1)), method="GET")

    assert exchange(server, crowded(MAX_HEADERS)).status == 200
    assert_refused(exchange(server, crowded(MAX_HEADERS + 1)), 431, "or 128 fields")


def test_an_unfinished_body_and_an_idle_connection_run_out_of_time(server):
    with (
        Client(server, post(GRID, BODY)[:-1]) as plain,
        Client(server, chunked(GRID, [BODY])[:-5]) as in_chunks,
        Client(server, LIVE) as idle,
    ):
        for client in (plain, in_chunks):
            assert_refused(client.reply(), 408, "than 1 s (--http-read-timeout-secs)")
        assert idle.reply().status == 200
        assert idle.rest() == b""


def test_an_unfinished_head_and_a_silent_connection_run_out_of_time(server):
    with Client(server, LIVE[:-1]) as unfinished, Client(server) as silent:
        assert_refused(unfinished.reply(), 408, "(--http-read-timeout-secs)")
        assert silent.rest() == b""
