"""Large requests and responses give the same bytes and the same errors as small ones."""

import grpc
import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferInput
from tritonclient.grpc import service_pb2 as pb

from shoal.frontend.grpc.framing import MAX_FIELDS_AT_ONCE, field_head
from shoal.frontend.inference.costs import (
    MAX_INLINE_COPY_BYTES,
    MAX_INLINE_ELEMENTS,
    MAX_INLINE_TEXT_BYTES,
)
from shoal.ipc.shm.tensors import join_bytes, split_bytes
from tests.support.backends import write_model
from tests.support.clients.grpc_calls import SERVICE, channel
from tests.support.clients.regions import shm_path_fixture
from tests.support.server import LIMIT_S
from tests.support.servers.frontend_models import serving
from tests.support.servers.grpc_models import (
    action_request,
    echo,
    parameters,
    summary,
    tensor,
    write_counter,
    write_models,
)

pytestmark = pytest.mark.slow

MIB = 1 << 20
PLAIN, GZIP, DEFLATE = (grpc.Compression[name] for name in ("NoCompression", "Gzip", "Deflate"))
PADDING = field_head(15, 2 * MAX_INLINE_TEXT_BYTES) + bytes(2 * MAX_INLINE_TEXT_BYTES)
MANY_FIELDS = (field_head(15, 64) + bytes(64)) * MAX_FIELDS_AT_ONCE
_IMAGES = """backend: "identity" max_batch_size: 128
input { name: "INPUT0" data_type: TYPE_FP32 dims: [3, 224, 224] }
output { name: "OUTPUT0" data_type: TYPE_FP32 dims: [3, 224, 224] }
"""
_SEQUENCE_CONFIG = """backend: "python" max_batch_size: 1
sequence_batching { oldest { max_candidate_sequences: 4 } }
input { name: "x" data_type: TYPE_UINT8 dims: 1 }
output { name: "seen" data_type: TYPE_UINT8 dims: -1 }
"""
_SEQUENCE = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        before = [] if request.flags() & 1 else self.seen
        self.seen = [*before, request.inputs()[0].as_numpy().item()]
        return [pb.InferenceResponse([pb.Tensor("seen", np.uint8([self.seen]))])]
"""

shm_path = shm_path_fixture()


def start(folder, *flags):
    write_counter(models := write_models(folder / "models"))
    write_model(models / "images", _IMAGES, {"1/.keep": ""})
    write_model(models / "sequence", _SEQUENCE_CONFIG, {"1/model.py": _SEQUENCE})
    return serving(folder, [], *flags, grpc=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start(tmp_path_factory.mktemp("large"), "--allow-client-shm=true") as server:
        yield server


@pytest.fixture(scope="module")
def compressing(tmp_path_factory):
    flags = ["--grpc-infer-response-compression-level=low", "--access-log=true"]
    with start(tmp_path_factory.mktemp("compressing"), *flags) as server:
        yield server


def connect(server):
    return channel(server.grpc_url, None, [("grpc.max_receive_message_length", -1)])


def unary(server, data, compression=PLAIN):
    """Return the response, or the status and the message of the error."""
    with connect(server) as own:
        call = own.unary_unary(f"{SERVICE}/ModelInfer", None, pb.ModelInferResponse.FromString)
        try:
            return call(data, timeout=LIMIT_S, compression=compression)
        except grpc.RpcError as error:
            return error.code().name, error.details()


def streamed(server, *messages, compression=PLAIN):
    with connect(server) as own:
        parse = pb.ModelStreamInferResponse.FromString
        call = own.stream_stream(f"{SERVICE}/ModelStreamInfer", None, parse)
        return list(call(iter(messages), timeout=LIMIT_S, compression=compression))


def encodings(message):
    """Return a message as it is, and with unknown fields: in an input, at either end, or many."""
    padded = pb.ModelInferRequest.FromString(data := message.SerializeToString())
    padded.inputs[0].MergeFromString(PADDING)
    return [data, padded.SerializeToString(), PADDING + data, data + PADDING, data + MANY_FIELDS]


def answer_at_any_size(server, message):
    """Send each encoding, plain and compressed, alone and in a stream. All must get one answer."""
    forms = encodings(message)
    answers, in_streams = [], []
    for compression in PLAIN, GZIP, DEFLATE:
        answers += [unary(server, data, compression) for data in forms]
        in_streams += streamed(server, *forms, compression=compression)
    first = answers[0]
    assert answers == [first] * 15
    assert in_streams == [in_streams[0]] * 15
    if isinstance(first, tuple):
        assert (in_streams[0].error_message, in_streams[0].infer_response.id) == (first[1], "7")
    else:
        del in_streams[0].infer_response.parameters["triton_final_response"]
        assert in_streams[0].infer_response == first
    return first


def noise(size_bytes, seed=0):
    return np.random.default_rng(seed).bytes(size_bytes)


def classified(name, count):
    return [{"name": f"out_{name}", "parameters": parameters(classification=count)}]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (echo(tensor("UINT8", 3), tensor("FP16", 1), raw=[b"abc", b"de"], id="7"), [b"abc", b"de"]),
        (echo(tensor("BYTES", 1), raw=[b"\1\0\0\0a"]), [b"\1\0\0\0a"]),
        (echo(tensor("INT8", 0), raw=[b""]), [b""]),
        (
            echo(
                tensor("INT16", 2, contents={"int_contents": [1, -1]}),
                tensor("BYTES", 1, contents={"bytes_contents": [b"a"]}),
            ),
            [b"\1\0\xff\xff", b"\1\0\0\0a"],
        ),
        (
            echo(tensor("UINT8", 3), raw=[b"\1\3\2"], outputs=classified("UINT8", 1)),
            [b"\3\0\0\0003:1"],
        ),
    ],
    ids=["raw", "strings", "empty", "typed", "classified"],
)
def test_a_request_gets_the_same_response_at_any_size(server, message, expected):
    assert answer_at_any_size(server, message).raw_output_contents == expected


@pytest.mark.parametrize(
    ("message", "status", "words"),
    [
        (echo(tensor("INT32", 2), raw=[b"abc"]), "INVALID_ARGUMENT", "needs 8"),
        (echo(tensor("BYTES", 2), raw=[b"\1\0\0\0a"]), "INVALID_ARGUMENT", "ends after 1 of 2"),
        (echo(tensor("INT8", 1, contents={"int_contents": [200]})), "INVALID_ARGUMENT", "-128"),
        (echo(tensor("INT8", 1), raw=[b"a"], model_version="x"), "INVALID_ARGUMENT", "a number"),
        (echo(tensor("INT8", 1), raw=[b"a"], model_version="9"), "NOT_FOUND", "no version '9'"),
        (action_request("nobody", ""), "NOT_FOUND", "'nobody'"),
        (action_request("clerk", "", priority=-1), "INVALID_ARGUMENT", "'priority'"),
        (action_request("clerk", "fail"), "ALREADY_EXISTS", "kaboom"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_gets_the_same_error_at_any_size(server, message, status, words):
    message.id = "7"
    found, text = answer_at_any_size(server, message)
    assert (found, words in text) == (status, True), text


def test_a_malformed_message_gets_the_same_error_at_any_size(server):
    good = echo(tensor("INT8", 1), raw=[b"a"]).SerializeToString()
    bad_input = field_head(5, len(PADDING) + 1) + PADDING + b"\xff"
    forms = [good + b"\xff", PADDING + good + b"\xff", good + bad_input]
    forms += [MANY_FIELDS + good + b"\xff"]
    answers = {unary(server, data, how) for data in forms for how in (PLAIN, GZIP)}
    assert answers == {("INTERNAL", "the request is not a valid ModelInferRequest")}


def test_a_region_is_read_and_written_at_any_size(server, shm_path):
    (path := shm_path()).write_bytes(b"ab..")
    body = {"key": path.name, "byte_size": 4}
    assert server.post("/v2/systemsharedmemory/region/r/register", body).status == 200
    source = parameters(shared_memory_region="r", shared_memory_byte_size=2)
    target = source | parameters(shared_memory_offset=2)
    outputs = [{"name": "out_UINT8"}, {"name": "out_INT8", "parameters": target}]
    inputs = tensor("UINT8", 2, parameters=source), tensor("INT8", 2)
    response = answer_at_any_size(server, echo(*inputs, raw=[b"xy"], outputs=outputs))
    assert (response.raw_output_contents, path.read_bytes()) == ([b"ab", b""], b"abxy")


@pytest.mark.parametrize(
    "sizes_bytes",
    [
        [MIB],
        [MAX_INLINE_COPY_BYTES + 1],
        [40_001, 0, MIB + 3, 7],  # These are moved together where they lie.
        [1, 3 * MIB, 0, 0],
        [MAX_INLINE_COPY_BYTES // 2 + 1, 5, MAX_INLINE_COPY_BYTES // 2, 0],
    ],
    ids=str,
)
def test_large_raw_tensors_come_back_unchanged(server, sizes_bytes):
    raw = [noise(size, seed) for seed, size in enumerate(sizes_bytes)]
    kinds = [("UINT8", 1), ("FP64", 8), ("INT8", 1), ("BOOL", 1)]
    raw = [one[: len(one) // unit * unit] for one, (_, unit) in zip(raw, kinds, strict=False)]
    inputs = [tensor(name, len(one) // unit) for one, (name, unit) in zip(raw, kinds, strict=False)]
    data = echo(*inputs, raw=raw).SerializeToString()
    # Another encoder may put other fields between the tensors, and after them.
    between = [field_head(7, len(one)) + one + field_head(3, 1) + b"i" for one in raw]
    mixed = b"".join(between) + echo(*inputs).SerializeToString()
    responses = [unary(server, one) for one in (data, data, mixed)]
    responses += [one.infer_response for one in streamed(server, data, mixed)]
    assert [one.raw_output_contents[:] == raw for one in responses] == [True] * 5


def test_many_typed_values_and_strings_come_back_unchanged(server):
    numbers = np.arange(-50_000, 50_000)
    words = [b"%d" % number for number in range(MAX_INLINE_ELEMENTS + 1)]
    typed = echo(
        tensor("INT64", len(numbers), contents={"int64_contents": numbers}),
        tensor("BYTES", len(words), contents={"bytes_contents": words}),
    )
    expected = [numbers.tobytes(), join_bytes(words)]
    raw = echo(tensor("INT64", len(numbers)), tensor("BYTES", len(words)), raw=expected)
    for message in typed, raw:
        assert unary(server, message.SerializeToString()).raw_output_contents == expected
    raw.raw_input_contents[1] += b"!"
    assert "1 bytes are left over" in unary(server, raw.SerializeToString())[1]


def test_a_large_output_is_classified_as_a_small_one_is(server):
    def top(count):
        values = np.zeros(count, np.float32)
        values[[3, 5]] = 1.5, 2.5
        message = echo(tensor("FP32", count), raw=[values.tobytes()], outputs=classified("FP32", 2))
        return unary(server, message.SerializeToString())

    assert top(MIB) == top(8)
    assert split_bytes(top(8).raw_output_contents[0], 2) == [b"2.500000:5", b"1.500000:3"]


def test_a_batch_of_128_images_is_accepted_by_default(server):
    images = np.random.default_rng(0).random((128, 3, 224, 224), np.float32)
    given = InferInput("INPUT0", images.shape, "FP32").set_data_from_numpy(images)
    with InferenceServerClient(server.grpc_url) as client:
        assert np.array_equal(client.infer("images", [given]).as_numpy("OUTPUT0"), images)


def test_large_responses_are_compressed_and_keep_their_order_among_small_ones(compressing):
    raw = [bytes([index]) * size for index, size in enumerate([2 * MIB, 1, 100_000, MIB, 2000])]
    messages = [echo(tensor("UINT8", len(one)), raw=[one], id="first") for one in raw]
    responses = streamed(compressing, *(one.SerializeToString() for one in messages))
    assert [one.infer_response.raw_output_contents[0] for one in responses] == raw
    record = compressing.wait_for_log(r"request_id=first .*response_bytes=(\d+)")
    assert int(record[1]) < 100_000
    message = echo(tensor("UINT8", MIB), raw=[noise(MIB)])  # It does not get smaller.
    assert unary(compressing, message.SerializeToString()).raw_output_contents == [noise(MIB)]


@pytest.mark.parametrize("is_classified", [False, True])
def test_a_decoupled_models_large_responses_keep_their_order(compressing, is_classified):
    counts = [MIB // 4, 1, 2, MIB // 2, MIB // 4, 3] * 2  # Far more than a window of credit.
    given = {"name": "sizes", "datatype": "INT32", "shape": [len(counts)]}
    message = pb.ModelInferRequest(
        model_name="counter",
        inputs=[given],
        raw_input_contents=[np.int32(counts).tobytes()],
        outputs=[
            {"name": "y", "parameters": parameters(classification=1) if is_classified else {}}
        ],
        parameters=parameters(triton_enable_empty_final_response=True),
    )
    *responses, last = streamed(compressing, PADDING + message.SerializeToString())
    expected = [
        join_bytes([f"{count - 1}:{count - 1}"])
        if is_classified
        else np.arange(count, dtype="i4").tobytes()
        for count in counts
    ]
    assert [one.infer_response.raw_output_contents[0] for one in responses] == expected
    assert summary(last) == ("", None, True)


def in_sequence(number, value, **flags):
    return pb.ModelInferRequest(
        model_name="sequence",
        inputs=[{"name": "x", "datatype": "UINT8", "shape": [1, 1]}],
        raw_input_contents=[value],
        parameters=parameters(sequence_id=number, **flags),
    )


@pytest.mark.parametrize("compression", [PLAIN, GZIP])
def test_no_small_request_of_a_sequence_overtakes_a_large_one(server, compression):
    messages = [in_sequence(1, b"a", sequence_start=True)]
    messages += [in_sequence(1, bytes([letter])) for letter in b"bcdef"]
    messages += [in_sequence(1, b"g", sequence_end=True)]
    forms = [
        encodings(one)[kind] for one, kind in zip(messages, (2, 0, 1, 0, 3, 4, 0), strict=True)
    ]
    responses = streamed(server, *forms, compression=compression)
    seen = [one.infer_response.raw_output_contents[0] for one in responses]
    assert seen == [b"abcdefg"[:count] for count in range(1, 8)]


@pytest.mark.parametrize("kind", [0, 1, 2, 4])
def test_a_refused_request_ends_its_sequence_at_any_size(server, kind):
    number = 10 + kind
    first, last = in_sequence(number, b"a", sequence_start=True), in_sequence(number, b"c")
    refused = encodings(in_sequence(number, b"too long"))[kind]
    responses = streamed(server, first.SerializeToString(), refused, last.SerializeToString())
    assert ["needs 1" in one.error_message for one in responses[1:]] == [True, True]
