"""The costliest HTTP requests just within each limit, and just beyond it."""

import gzip
import json
from contextlib import ExitStack
from dataclasses import dataclass, field

import pytest

from shoal.config.request_checks import MAX_BYTES_ELEMENTS, MAX_ELEMENTS, MAX_PIECES
from shoal.frontend.inference.codec.classification import MAX_CLASSES
from shoal.frontend.inference.codec.document import MAX_ARRAYS, MAX_DEPTH, MAX_FIELDS
from shoal.frontend.inference.costs import MAX_INLINE_TEXT_BYTES
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES, MAX_HEADERS
from shoal.frontend.openai.fields import MAX_STOPS, MAX_TEXTS
from shoal.ipc.messages.inference import MAX_DETAILS_BYTES
from tests.support.backends import write_model
from tests.support.clients.raw_http import (
    JSON_LENGTH,
    Client,
    binary_input,
    chunked,
    exchange,
    head,
    post,
)
from tests.support.server import in_thread, tensor
from tests.support.servers.action_models import load, option
from tests.system.limits.capped_server import (
    BODY_BYTES,
    FILL_BYTES,
    FULL_SIZE,
    MIB,
    capped_server,
    within,
)

pytestmark = pytest.mark.slow

VALUES = FILL_BYTES // 2  # As many as fit, with their commas.
GZIP = {"Content-Encoding": "gzip"}
_TENSOR = {"name": "INPUT0", "data_type": "TYPE_FP32", "dims": [1]}
_OUTPUT = _TENSOR | {"name": "OUTPUT0"}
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


def hashed(size_bytes):
    """Return a request for a model that has a response cache, with a long comment to evaluate."""
    tail = size_bytes.to_bytes(4, "little") + b"0".ljust(size_bytes, b"#")
    text = json.dumps({"inputs": [binary_input("text_input", "BYTES", [1], len(tail))]}).encode()
    return Request("/v2/models/cached/infer", text + tail, {JSON_LENGTH: len(text)})


def uploaded(size_bytes):
    config = json.dumps({"backend": "identity", "input": [_TENSOR], "output": [_OUTPUT]})
    parameters = {"config": config, "file:1/weights": "AAAA" * (size_bytes // 4)}
    body = json.dumps({"parameters": parameters}).encode()
    return Request("/v2/repository/models/uploaded/load", body)


def zeros_and(last, count=VALUES):
    return listed(b"0", count)[:-2] + last + b"]"


STRINGS = min(MAX_BYTES_ELEMENTS, FILL_BYTES // 4)
CLASSES = min(MAX_CLASSES, FILL_BYTES // 16)
LARGEST = BODY_BYTES - 1000
B, F = BODY_BYTES, FILL_BYTES

# The request, and the most bytes that it may add to a process.
WITHIN = {
    "binary body": (lambda: in_binary("UINT8", LARGEST, bytes(LARGEST)), 4 * B),
    "compressed body": (lambda: zipped(padded(BODY_BYTES)), 4 * B),
    "cached binary body": (lambda: hashed(LARGEST), 8 * B),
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
    "uploaded model": (lambda: uploaded(F - 1000), 8 * F),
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
    flags = ["--allow-model-upload=true", f"--cache-config=local,size={MIB}"]
    models = {"datatypes": datatypes, "text_models": True, "evaluators": ["cached"]}
    with capped_server(folder, *flags, **models) as server:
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


def test_a_chunked_body_may_be_as_large_as_any(server):
    request = padded(BODY_BYTES)
    sent = chunked(request.path, [request.body])
    with within(server, 3 * B):
        assert exchange(server, sent).status == 200


# Each is as costly as a body can be without going to a helper, or is small and goes to one.
_MEDIUM = (MAX_INLINE_TEXT_BYTES - 200) // 2
CROWDS = {
    "medium bodies": lambda: in_json(b"FP16", _MEDIUM, zeros_and(b"NaN", _MEDIUM)),
    "medium compressed bodies": lambda: zipped(CROWDS["medium bodies"]()),
    "medium replies": lambda: halves(MAX_INLINE_TEXT_BYTES, parameters={}),
    "small bodies that inflate": lambda: zipped(padded(4 * MIB)),
}


@pytest.mark.parametrize("kind", CROWDS)
def test_many_requests_that_end_at_once_are_all_answered(server, kind):
    request, count = CROWDS[kind](), 200 if FULL_SIZE else 20
    fields = [f"{name}: {value}" for name, value in request.headers.items()]
    sent = post(request.path, request.body, *fields)
    with within(server, 16 * MIB + count * 4 * MIB), ExitStack() as stack:
        clients = [stack.enter_context(Client(server, sent[:-1])) for _ in range(count)]
        for client in clients:
            client.send(sent[-1:])
        assert [client.reply().status for client in clients] == [200] * count


def test_a_pipeline_of_requests_that_are_refused_at_once_is_answered(server):
    request, count = in_json(b"FP16", 1, zeros_and(b"NaN", 900)), 20_000 if FULL_SIZE else 500
    with within(server, 0), Client(server) as client:
        sending = in_thread(client.send, post(request.path, request.body) * count)
        assert [client.reply().status for _ in range(count)] == [400] * count
        sending.result()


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
