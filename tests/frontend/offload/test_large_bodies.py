"""Large requests and replies give the same bytes and the same errors as small ones."""

import base64
import gzip
import json
import re

import numpy as np
import pytest

from shoal.config.model import ModelSpec, TensorSpec
from shoal.frontend.inference.codec.generate import encode_generate
from shoal.frontend.inference.codec.reply import ReplyPlan, encode_reply
from shoal.frontend.inference.codec.request import OutputForm
from shoal.frontend.inference.costs import (
    MAX_INLINE_COPY_BYTES,
    MAX_INLINE_ELEMENTS,
    MAX_INLINE_TEXT_BYTES,
)
from shoal.ipc.messages.inference import Reply, TensorRef
from shoal.ipc.shm.tensors import join_bytes
from tests.support.backends import write_model
from tests.support.clients.certificates import Certificates
from tests.support.clients.raw_http import (
    ECHO,
    JSON_LENGTH,
    LIVE,
    Client,
    binary_input,
    chunked,
    exchange,
    post,
    post_binary,
)
from tests.support.clients.regions import shm_path_fixture
from tests.support.server import tensor
from tests.support.servers.action_models import option
from tests.support.servers.frontend_models import serving
from tests.support.servers.grpc_models import write_counter
from tests.support.servers.openai_models import populate, tensors

pytestmark = pytest.mark.slow

MIB = 1 << 20
GZIP = {"Content-Encoding": "gzip"}
BINARY_OUTPUT = {"binary_data_output": True}
PADDED_BYTES = 2 * MAX_INLINE_TEXT_BYTES
ONE = tensor("INT32", "INT32", [1], [1])

_IDENTITY = """backend: "identity" {}
input {{ name: "INPUT0" data_type: TYPE_{kind} dims: -1 }}
output {{ name: "OUTPUT0" data_type: TYPE_{kind} dims: -1 }}
"""
_SPLIT = "max_batch_size: 2 " + option("split_oversized", "true")
_WIDE = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        sizes = [[len(text) for text in one.inputs()[0].as_numpy().flat] for one in requests]
        vectors = [np.float32(np.add.outer(one, np.arange(50_000))) for one in sizes]
        return [pb.InferenceResponse([pb.Tensor("vector", one)]) for one in vectors]
"""

shm_path = shm_path_fixture()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    populate(models := folder / "models")
    for name, rest, kind in [
        ("cached", "response_cache { enable: true }", "UINT8"),
        ("split", _SPLIT, "INT32"),
        ("split_text", _SPLIT, "STRING"),
    ]:
        write_model(models / name, _IDENTITY.format(rest, kind=kind), {"1/.keep": ""})
    write_counter(models)
    wide = tensors("input", text="STRING") + tensors("output", vector=("FP32", [50_000]))
    config = f'backend: "python" max_batch_size: 4\n{wide}'
    write_model(models / "wide", config, {"1/model.py": _WIDE})
    flags = ["--allow-client-shm=true", f"--cache-config=local,size={128 * MIB}"]
    flags += ["--model-control-mode=explicit", "--load-model=*", "--allow-model-upload=true"]
    with serving(folder, ["echo", "stats"], *flags) as server:
        yield server
        assert server.helpers()


@pytest.fixture
def region(server, shm_path):
    """Register a new region with this content, and return its file."""

    def register(name, content):
        (path := shm_path()).write_bytes(content)
        body = {"key": path.name, "byte_size": len(content)}
        assert server.post(f"/v2/systemsharedmemory/region/{name}/register", body).status == 200
        return path

    yield register
    server.post("/v2/systemsharedmemory/unregister")


def window(name, size_bytes, offset=0):
    values = {"region": name, "byte_size": size_bytes, "offset": offset}
    return {f"shared_memory_{key}": value for key, value in values.items()}


def in_region(name, shape, parameters):
    return {"name": name, "datatype": name, "shape": shape, "parameters": parameters}


def answer_at_any_size(server, path, document, tail=None):
    """Send a body as it is, padded for a helper, and both compressed. All must get one answer."""
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    replies = []
    for padded in (text, b" " * PADDED_BYTES + text):
        headers = {} if tail is None else {JSON_LENGTH: len(padded)}
        body = padded + (tail or b"")
        replies.append(server.post(path, body, headers))
        replies.append(server.post(path, gzip.compress(body), headers | GZIP))
    varying = rb'cmpl-\w+|"created":\d+|column \d+ \(char \d+\)'
    assert len({(one.status, re.sub(varying, b"", one.body)) for one in replies}) == 1, replies
    return replies[0]


def asking(name, **parameters):
    return {"outputs": [{"name": name, "parameters": parameters}]}


INFER = {
    "numbers": (200, {"inputs": [ONE, tensor("FP16", "FP16", [2], [[0.1], [float("nan")]])]}),
    "strings": (200, {"inputs": [tensor("BYTES", "BYTES", [2], ["é", ""])], "id": "ours"}),
    "empty": (200, {"inputs": [tensor("FP32", "FP32", [0], [])]}),
    "binary reply": (200, {"inputs": [ONE], "parameters": BINARY_OUTPUT}),
    "classes": (200, {"inputs": [ONE], **asking("out_INT32", classification=1)}),
    "syntax": (400, b'{"inputs": [}'),
    "not an object": (400, b"[]"),
    "unknown input": (400, {"inputs": [ONE | {"name": "INT33\ud800"}]}),
    "shape": (400, {"inputs": [ONE | {"shape": [1] * 1000}]}),
    "range": (400, {"inputs": [ONE | {"data": [2**40]}]}),
    "count": (400, {"inputs": [ONE | {"data": [1, 2]}]}),
    "parameter": (400, {"inputs": [ONE], "parameters": {"priority": -1}}),
    "unknown output": (400, {"inputs": [ONE], **asking("nothing")}),
}


@pytest.mark.parametrize("case", INFER)
def test_infer(server, case):
    status, document = INFER[case]
    assert answer_at_any_size(server, ECHO, document).status == status


@pytest.mark.parametrize(
    ("tail", "status"), [(b"\1\0\0\0a", 200), (b"\2\0\0\0a", 400), (b"\1\0\0\0ab", 400)]
)
def test_infer_with_a_binary_tail(server, tail, status):
    document = {"inputs": [ONE, binary_input("BYTES", "BYTES", [1], 5)]}
    assert answer_at_any_size(server, ECHO, document, tail).status == status


CHAT = {"model": "speaker", "messages": [{"role": "user", "content": "hi"}]}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
OTHER_ROUTES = [
    (404, "/v2/models/nothing/infer", {"inputs": [ONE]}),
    (404, "/v2/models/echo/versions/7/infer", {"inputs": [ONE]}),
    (501, "/v2/models/counter/infer", {"inputs": [ONE]}),
    (200, "/v2/models/stats/infer", {"inputs": [ONE | {"name": "x"}], "parameters": {"a": 0.5}}),
    (200, "/v2/models/echo/versions/01/generate", {"FP32": [1, 2.5], "id": "ours"}),
    (400, "/v2/models/echo/generate", {"FP32": ["a"]}),
    (200, "/v2/models/counter/generate_stream", {"sizes": [2, 3]}),
    (200, "/v1/completions", {"model": "writer", "prompt": "é\n", "max_tokens": 9}),
    (200, "/v1/completions", {"model": "writer", "prompt": "inputs", "stop": ["x"]}),
    (400, "/v1/completions", {"model": "writer", "prompt": [1, 2]}),
    (400, "/v1/completions", {"model": "parrot", "prompt": "a", **USAGE}),
    (404, "/v1/completions", {"model": "a" * 5000 + "z", "prompt": "a"}),
    (200, "/v1/completions", {"model": "writer", "prompt": "a", **USAGE}),
    (200, "/v1/chat/completions", CHAT),
    (400, "/v1/chat/completions", CHAT | {"temperature": 3}),
    (200, "/v1/embeddings", {"model": "measurer", "input": list("abcdefghi")}),
    (400, "/v1/embeddings", {"model": "measurer", "input": "a", "dimensions": 2}),
    (400, "/v1/embeddings", {"model": "measurer", "input": [""]}),
    (400, "/v2/repository/models/echo/load", {"parameters": {"file:1/a": "?"}}),
]


@pytest.mark.parametrize(("status", "path", "document"), OTHER_ROUTES)
def test_other_routes(server, status, path, document):
    assert answer_at_any_size(server, path, document).status == status


def test_a_large_load_uploads_its_files(server):
    code = (server.folder / "models/counter/1/model.py").read_bytes() + b"#" * MIB
    config = server.get("/v2/models/counter/config").json | {"name": "uploaded"}
    files = {"config": json.dumps(config), "file:1/model.py": base64.b64encode(code).decode()}
    assert server.post("/v2/repository/models/uploaded/load", {"parameters": files}).status == 200
    assert server.post("/v2/models/uploaded/generate", {"sizes": 2}).json["y"] == [0, 1]


def test_other_management_calls_have_a_small_limit(server):
    for size_bytes, status in [(MAX_INLINE_TEXT_BYTES, 200), (MAX_INLINE_TEXT_BYTES + 1, 413)]:
        body = b"{}".ljust(size_bytes)
        assert server.post("/v2/repository/index", body).status == status
        assert server.post("/v2/logging", gzip.compress(body), GZIP).status == status


@pytest.mark.parametrize(
    ("status", "inputs", "output"),
    [
        (200, [in_region("INT32", [2], window("r", 8, 4))], {}),
        (200, [ONE, in_region("BYTES", [1], window("r", 4))], window("r", 4, 12)),
        (400, [ONE, in_region("BYTES", [2], window("r", 4))], {}),
        (400, [in_region("INT32", [2], window("r", 4))], {}),
        (400, [in_region("INT32", [9], window("r", 36))], {}),
        (
            404,
            [in_region("INT32", [1], window("?" * 5000, 4)), tensor("FP32", "FP32", [1], [])],
            {},
        ),
        (400, [in_region("INT32", [1], window(7, 4))], {}),
        (400, [ONE], window("r", 3)),
        (404, [ONE], window("other", 4)),
    ],
)
def test_regions(server, region, status, inputs, output):
    region("r", bytes(4) + bytes(range(12)))
    document = {"inputs": inputs, **asking("out_INT32", **output)}
    assert answer_at_any_size(server, ECHO, document).status == status


def test_large_tensors_go_from_one_region_to_another(server, region):
    count = 2 * MAX_INLINE_ELEMENTS
    content = join_bytes(b"%0150d" % index for index in range(count))
    region("in", content)
    target = region("out", bytes(len(content) + 1))

    def send(count, room_bytes):
        outputs = asking("out_BYTES", **window("out", room_bytes, 1))
        return server.infer(
            "echo", in_region("BYTES", [count], window("in", len(content))), **outputs
        )

    assert len(content) > MAX_INLINE_COPY_BYTES
    assert f"the data ends after {count} of {count + 1}" in send(count + 1, len(content)).error
    assert f"has {len(content)} bytes, but its" in send(count, len(content) - 1).error
    assert not any(target.read_bytes())
    assert send(count, len(content)).status == 200
    assert target.read_bytes() == b"\0" + content


_FLOATS = np.random.default_rng(0).random(300_000, np.float32)
_FLOATS[7] = np.nan
_STRINGS = [f"é{index}" for index in range(2 * MAX_INLINE_ELEMENTS)]
_HUGE = np.random.default_rng(0).bytes(MAX_INLINE_COPY_BYTES + 5)
REPLIES = {
    "JSON": ("FP32", len(_FLOATS), _FLOATS.tobytes(), OutputForm()),
    "classes": ("FP32", len(_FLOATS), _FLOATS.tobytes(), OutputForm(classes=10_000)),
    "strings": ("BYTES", len(_STRINGS), join_bytes(_STRINGS), OutputForm()),
    "binary": ("UINT8", len(_HUGE), _HUGE, OutputForm(binary=True)),
}


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
@pytest.mark.parametrize("case", REPLIES)
def test_a_large_reply_is_what_the_encoder_gives(server, case, encoding):
    datatype, count, data, form = REPLIES[case]
    name, inputs = f"out_{datatype}", [binary_input(datatype, datatype, [count], len(data))]
    outputs = asking(name, binary_data=form.binary, classification=form.classes)
    text = json.dumps({"inputs": inputs, "id": "ours", **outputs}).encode()
    reply = server.post(ECHO, text + data, {JSON_LENGTH: len(text), "Accept-Encoding": encoding})

    spec = ModelSpec("echo", "", 0, (), (TensorSpec(name, datatype, (-1,)),))
    given = Reply(1, [TensorRef(name, datatype, (count,), 0, 0, len(data))], 1)
    expected = encode_reply(given, ReplyPlan(spec, "ours", {name: form}, form), lambda _: data)
    is_same = (gzip.decompress(reply.body) if encoding == "gzip" else reply.body) == expected.body
    assert is_same
    assert reply.headers[JSON_LENGTH] == (expected.json_length and str(expected.json_length))


def test_a_large_output_that_is_not_utf_8_is_refused_as_a_small_one_is(server):
    def error(count):
        data = join_bytes([b"\xff"] * count)
        text = json.dumps({"inputs": [binary_input("BYTES", "BYTES", [count], len(data))]})
        return server.post(ECHO, text.encode() + data, {JSON_LENGTH: len(text)}).error

    assert error(2 * MAX_INLINE_ELEMENTS) == error(1)


def test_a_large_reply_that_is_in_pieces_is_put_together(server, region):
    numbers = list(range(5 * 40_000))
    for model, datatype, values in [
        ("split", "INT32", numbers),
        ("split_text", "BYTES", list(map(str, numbers))),
    ]:
        given = tensor("INPUT0", datatype, [5, 40_000], values)
        assert server.infer(model, given).outputs == {"OUTPUT0": values}
    target = region("out", bytes(len(expected := join_bytes(values))))
    outputs = asking("OUTPUT0", **window("out", len(expected)))
    assert server.infer(model, given, **outputs).status == 200
    assert target.read_bytes() == expected


def test_a_stream_keeps_its_order_when_only_some_responses_are_large(server):
    sizes = [2, 200_000, 3, 4, 300_000, 5]
    body = server.post("/v2/models/counter/generate_stream", {"sizes": sizes}).body

    def event(size):
        data = np.arange(size, dtype=np.int32).tobytes()
        reply = Reply(1, [TensorRef("y", "INT32", (size,), 0, 0, len(data))], 1)
        return b"data: %s\n\n" % encode_generate("counter", "", reply, lambda _: data)

    is_same = body == b"".join(map(event, sizes))
    assert is_same


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_completion_is_whole(server, stream):
    prompt = 'é"\n' * MIB
    body = server.post(
        "/v1/completions", {"model": "parrot", "prompt": prompt, "stream": stream}
    ).body
    documents = [one.removeprefix(b"data: ") for one in body.split(b"\n\n")[:-2]] or [body]
    is_same = "".join(json.loads(one)["choices"][0]["text"] for one in documents) == prompt
    assert is_same


@pytest.mark.parametrize("form", ["float", "base64"])
def test_large_embeddings_keep_their_order(server, form):
    sizes = [1, 9 * MIB, 3, 9 * MIB + 1, 5, 6]
    texts = ["a" * size for size in sizes]
    reply = server.post(
        "/v1/embeddings", {"model": "wide", "input": texts, "encoding_format": form}
    )
    assert [one["index"] for one in reply.json["data"]] == list(range(len(sizes)))
    for size, entry in zip(sizes, reply.json["data"], strict=True):
        vector = entry["embedding"]
        vector = np.frombuffer(base64.b64decode(vector), "f4") if form == "base64" else vector
        assert np.array_equal(vector, size + np.arange(50_000))


def test_the_cache_knows_an_input_however_it_was_hashed(server):
    def hits():
        return server.statistics("cached")["inference_stats"]["cache_hit"]["count"]

    path, before = "/v2/models/cached/infer", hits()
    document = {"inputs": [tensor("INPUT0", "UINT8", [2], [1, 2])]}
    assert answer_at_any_size(server, path, document).outputs == {"OUTPUT0": [1, 2]}
    assert hits() == before + 3
    for tail, expected in [(_HUGE, 3), (_HUGE, 4), (_HUGE[:-1] + b"?", 4)]:
        reply = exchange(server, post_binary(path, "INPUT0", tail, parameters=BINARY_OUTPUT))
        assert (reply.body.endswith(tail), hits()) == (True, before + expected)


def test_pipelined_and_chunked_requests_of_every_size_are_answered_in_order(server):
    def body(count):
        return json.dumps({"inputs": [tensor("INT32", "INT32", [count], [7] * count)]}).encode()

    counts = [100_000, 1, 20_000, 200_000, 2]
    requests = [post(ECHO, body(count)) for count in counts[:-2]]
    requests += [chunked(ECHO, [body(count)[:9], body(count)[9:]]) for count in counts[-2:]]
    with Client(server, b"".join(requests)) as client:
        assert [len(client.reply().outputs["out_INT32"]) for _ in counts] == counts


def test_large_replies_over_tls_are_whole_and_in_order(tmp_path):
    certificates = Certificates(tmp_path)
    request = post_binary(ECHO, "UINT8", _HUGE, parameters=BINARY_OUTPUT)
    with serving(tmp_path, ["echo"], *certificates.flags(), tls=certificates.context()) as server:
        with Client(server, request + LIVE) as client:
            assert client.reply().body.endswith(_HUGE)
            assert client.reply().status == 200
        text = "a" * (3 * MIB)
        event = server.post("/v2/models/echo/generate_stream", {"BYTES": text}).body
        assert json.loads(event.removeprefix(b"data: "))["out_BYTES"] == text
