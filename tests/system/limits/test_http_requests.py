"""The costliest HTTP requests just within each limit, and just beyond it."""

import gzip
import json
from dataclasses import dataclass, field

import pytest

from shoal.config.request_checks import MAX_BYTES_ELEMENTS, MAX_ELEMENTS, MAX_PIECES
from shoal.frontend.inference.codec.classification import MAX_CLASSES
from shoal.frontend.inference.codec.document import MAX_ARRAYS, MAX_DEPTH, MAX_FIELDS
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES, MAX_HEADERS
from shoal.frontend.openai.fields import MAX_STOPS, MAX_TEXTS
from shoal.ipc.messages.inference import MAX_DETAILS_BYTES
from tests.support.backends import write_model
from tests.support.clients.raw_http import JSON_LENGTH, binary_input, exchange, head
from tests.support.server import tensor
from tests.support.servers.action_models import load, option
from tests.system.limits.capped_server import BODY_BYTES, FILL_BYTES, MIB, capped_server, within

pytestmark = pytest.mark.slow

VALUES = FILL_BYTES // 2  # As many as fit, with their commas.
GZIP = {"Content-Encoding": "gzip"}
BINARY_OUTPUT = b'"parameters":{"binary_data_output":true}'


@dataclass
class Request:
    path: str
    body: bytes
    headers: dict = field(default_factory=dict)


def listed(item, count):
    return b"[" + (item + b",") * (count - 1) + item + b"]"


def text(size_bytes):
    return b'"%s"' % (b"a" * size_bytes)


def in_json(datatype, count, data, rest=BINARY_OUTPUT, shape=None):
    shape = shape or b"[%d]" % count
    one = b'{"name":"INPUT0","datatype":"%s","shape":%s,"data":%s}' % (datatype, shape, data)
    return Request(f"/v2/models/{datatype.decode()}/infer", b'{"inputs":[%s],%s}' % (one, rest))


def in_binary(datatype, count, tail, **fields):
    inputs = [binary_input("INPUT0", datatype, [count], len(tail))]
    fields = fields or {"parameters": {"binary_data_output": True}}
    text = json.dumps({"inputs": inputs, **fields}).encode()
    return Request(f"/v2/models/{datatype}/infer", text + tail, {JSON_LENGTH: len(text)})


def padded(size_bytes):
    request = in_json(b"UINT8", 1, b"[1]")
    return Request(request.path, request.body.ljust(size_bytes))


def zipped(request, times=1):
    return Request(request.path, gzip.compress(request.body, 1) * times, GZIP)


def nested(depth):
    """Return a request with as many nested arrays as fit. The request itself has a depth of 4."""
    count = min(MAX_ARRAYS, VALUES) // depth
    return in_json(b"UINT8", count, listed(b"[" * (depth - 4) + b"0" + b"]" * (depth - 4), count))


def with_parameters(count, value=b"0"):
    pairs = b",".join(b'"%x":%s' % (index, value) for index in range(count))
    return in_json(b"UINT8", 1, b"[1]", b'"parameters":{%s}' % pairs)


def halves(count=VALUES, **fields):
    """Return a request of FP16 values that each take 21 characters as JSON."""
    return in_binary("FP16", count, b"\x01\x80" * count, **fields)


def classified(classes):
    outputs = [{"name": "OUTPUT0", "parameters": {"classification": classes}}]
    return halves(max(VALUES, classes), outputs=outputs)


def empty_strings(count):
    return in_binary("BYTES", count, bytes(4 * count))


def generated(key, data):
    return Request("/v2/models/UINT8/generate", b'{"%s":%s}' % (key, data))


def embedding(count):
    texts = listed(text(FILL_BYTES // count - 3), count)
    return Request("/v1/embeddings", b'{"model":"measurer","input":%s}' % texts)


def completion(rest):
    return Request("/v1/completions", b'{"model":"writer",%s}' % rest)


def stopped(count):
    return completion(b'"prompt":"a","stop":%s' % listed(b'"x"', count))


def zeros_and(last):
    return listed(b"0", VALUES)[:-2] + last + b"]"


STRINGS = min(MAX_BYTES_ELEMENTS, FILL_BYTES // 4)
CLASSES = min(MAX_CLASSES, FILL_BYTES // 16)
LARGEST = BODY_BYTES - 1000
B, F = BODY_BYTES, FILL_BYTES

# The request, and the most bytes that it may add to a process.
WITHIN = {
    "binary body": (lambda: in_binary("UINT8", LARGEST, bytes(LARGEST)), 4 * B),
    "compressed body": (lambda: zipped(padded(BODY_BYTES)), 4 * B),
    "JSON values": (lambda: in_json(b"INT64", VALUES, listed(b"0", VALUES)), 40 * F),
    "JSON values with a NaN": (lambda: in_json(b"FP16", VALUES, zeros_and(b"NaN")), 24 * F),
    "JSON depth": (lambda: nested(MAX_DEPTH), 24 * F),
    "JSON keys": (lambda: with_parameters(MAX_FIELDS - 9), 16 * MIB),
    "JSON reply": (lambda: halves(parameters={}), 32 * F),
    "BYTES elements": (lambda: empty_strings(STRINGS), 64 * STRINGS),
    "classes": (lambda: classified(CLASSES), 24 * F),
    "parameters": (lambda: with_parameters(1, text(MAX_DETAILS_BYTES - 99)), 0),
    "generate": (lambda: generated(b"INPUT0", listed(b"0", VALUES)), 24 * F),
    "texts to embed": (lambda: embedding(MAX_TEXTS), 8 * F),
    "stop strings": (lambda: stopped(MAX_STOPS), 0),
}
# As in WITHIN, followed by the status and some words of the error.
BEYOND = {
    "body": (lambda: padded(BODY_BYTES + 1), 0, 413, "--http-max-input-size"),
    "compressed body": (lambda: zipped(padded(16 * MIB), 64), 3 * B, 413, "decompresses to more"),
    "compressed members": (lambda: zipped(padded(0), 65), 0, 400, "more than 64 members"),
    "JSON depth": (lambda: nested(MAX_DEPTH + 1), 8 * F, 400, "nested more than 100"),
    "JSON of brackets": (lambda: generated(b"a", b"[" * F), 8 * F, 400, "nested more than 100"),
    "JSON arrays": (
        lambda: in_json(b"UINT8", 0, listed(b"[]", MAX_ARRAYS)), 8 * B, 400, f"{MAX_ARRAYS} arrays",
    ),
    "JSON keys": (lambda: with_parameters(MAX_FIELDS), 0, 400, f"{MAX_FIELDS} objects and keys"),
    "dimensions": (
        lambda: in_json(b"UINT8", 1, b"[1]", shape=listed(b"1", VALUES)), 24 * F, 400, "expects",
    ),
    "BYTES elements": (
        lambda: empty_strings(MAX_BYTES_ELEMENTS + 1), 2 * B, 400, f"{MAX_BYTES_ELEMENTS} at most",
    ),
    "classes": (lambda: classified(MAX_CLASSES + 1), 4 * F, 400, f"the limit is {MAX_CLASSES}"),
    "parameters": (lambda: with_parameters(1, text(F)), 8 * F, 400, "send large values as"),
    "texts to embed": (lambda: embedding(MAX_TEXTS + 1), 8 * F, 400, f"1 to {MAX_TEXTS}"),
    "stop strings": (lambda: stopped(MAX_STOPS + 1), 0, 400, f"up to {MAX_STOPS}"),
    "token ids": (
        lambda: completion(b'"prompt":%s' % listed(b"0", VALUES)), 24 * F, 400, "one prompt",
    ),
}  # fmt: skip


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    datatypes = ["UINT8", "INT64", "FP16", "BYTES"]
    folder = tmp_path_factory.mktemp("http")
    with capped_server(folder, datatypes=datatypes, text_models=True) as server:
        yield server


def send(server, request, memory_bytes):
    with within(server, memory_bytes):
        return server.post(request.path, request.body, request.headers)


@pytest.mark.parametrize("limit", WITHIN)
def test_a_request_within_a_limit_is_answered(server, limit):
    make, memory_bytes = WITHIN[limit]
    reply = send(server, make(), memory_bytes)
    assert reply.status == 200, reply.body[:1000]


@pytest.mark.parametrize("limit", BEYOND)
def test_a_request_beyond_a_limit_is_told_which(server, limit):
    make, memory_bytes, status, words = BEYOND[limit]
    reply = send(server, make(), memory_bytes)
    assert len(reply.body) < 5000
    assert reply.status == status
    assert words in reply.body.decode()


def test_a_head_may_be_as_long_and_have_as_many_fields_as_its_limits(server):
    def status(*fields):
        return exchange(server, head("/v2", *fields, method="GET")).status

    padding = "Padding: " + "a" * (MAX_HEAD_BYTES - len(head("/v2", "Padding: ", method="GET")))
    fields = [f"Field-{index}: a" for index in range(MAX_HEADERS - 1)]  # And Host.
    with within(server, 0):
        assert (status(padding), status(padding + "a" * 100)) == (200, 431)
        assert (status(*fields), status(*fields, "Another: a")) == (200, 431)


def test_rows_and_dimensions_may_be_as_many_as_their_limits(server):
    def send_shape(shape, data):
        return server.infer("split", tensor("INPUT0", "UINT8", shape, data))

    config = """backend: "identity" max_batch_size: 1
        input { name: "INPUT0" data_type: TYPE_UINT8 dims: [-1, -1] }
        output { name: "OUTPUT0" data_type: TYPE_UINT8 dims: [-1, -1] }"""
    config += option("split_oversized", "true")
    write_model(server.folder / "models/split", config, {"1/.keep": ""})
    assert load(server, "split").status == 200
    rows = [index % 256 for index in range(MAX_PIECES)]
    with within(server, 0):
        assert send_shape([MAX_PIECES, 1, 1], rows).outputs == {"OUTPUT0": rows}
        assert send_shape([1, 0, MAX_ELEMENTS], []).outputs == {"OUTPUT0": []}
        too_long = send_shape([MAX_PIECES + 1, 1, 1], [*rows, 0])
        too_wide = send_shape([1, 0, MAX_ELEMENTS + 1], [])
    assert (too_long.status, too_wide.status) == (400, 400)
    assert f"at most {MAX_PIECES} pieces" in too_long.error
    assert f"{MAX_ELEMENTS} at most" in too_wide.error
