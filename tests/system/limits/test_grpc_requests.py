"""The costliest gRPC messages just within each limit, and just beyond it."""

import grpc
import pytest
from tritonclient.grpc import service_pb2 as pb

from shoal.config.request_checks import MAX_BYTES_ELEMENTS
from shoal.frontend.grpc.framing import field_head
from shoal.frontend.inference.codec.document import MAX_FIELDS
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES
from tests.support.clients.grpc_calls import SERVICE, channel
from tests.support.server import LIMIT_S
from tests.system.limits.capped_server import BODY_BYTES, FILL_BYTES, MIB, capped_server, within

pytestmark = pytest.mark.slow

# Protobuf field numbers. Messages are written as bytes, as objects would fill the test's memory.
INPUTS, RAW_CONTENTS = 5, 7  # Of a request.
SHAPE, PARAMETERS, CONTENTS = 3, 4, 5  # Of an input; a request's parameters are 4 too.
INT64_CONTENTS, UINT_CONTENTS, BYTES_CONTENTS = 3, 4, 8
LOAD_PARAMETERS = 3
PAIRS = FILL_BYTES // 2  # As many empty fields as fit.


def field(number, content=b""):
    return field_head(number, len(content)) + content


def request(datatype, count, in_input=b"", rest=b""):
    one = pb.ModelInferRequest.InferInputTensor(name="INPUT0", datatype=datatype, shape=[count])
    start = pb.ModelInferRequest(model_name=datatype).SerializeToString()
    return start + field(INPUTS, one.SerializeToString() + in_input) + rest


def raw(count, rest=b""):
    return request("UINT8", count, rest=field(RAW_CONTENTS, bytes(count)) + rest)


def typed(datatype, number, count):
    """Return a request with `count` zeros in a typed contents field, at one byte each."""
    return request(datatype, count, field(CONTENTS, field(number, bytes(count))))


def strings(count):
    return request("BYTES", count, field(CONTENTS, field(BYTES_CONTENTS) * count))


def parameters(count):
    true = field(2, pb.InferParameter(bool_param=True).SerializeToString())
    return b"".join(field(PARAMETERS, field(1, b"%x" % index) + true) for index in range(count))


def padding(size_bytes):
    return {"metadata": [("padding", "a" * size_bytes)]}


GZIP = {"compression": grpc.Compression.Gzip}
TOO_LARGE, INVALID = "RESOURCE_EXHAUSTED", "INVALID_ARGUMENT"

STRINGS = min(MAX_BYTES_ELEMENTS, FILL_BYTES // 4)
LARGEST = BODY_BYTES - 1000
B, F = BODY_BYTES, FILL_BYTES

# The message, the call's options, and the most bytes that it may add to a process.
WITHIN = {
    "message": (lambda: raw(LARGEST), {}, 7 * B),
    "compressed message": (lambda: raw(LARGEST), GZIP, 7 * B),
    "narrow values": (lambda: typed("UINT8", UINT_CONTENTS, F), {}, 24 * F),
    "wide values": (lambda: typed("INT64", INT64_CONTENTS, F), {}, 48 * F),
    "BYTES elements": (lambda: strings(STRINGS), {}, 96 * STRINGS),
    "parameters": (lambda: raw(1, parameters(MAX_FIELDS - 3)), {}, 32 * MIB),
    "metadata": (lambda: raw(1), padding(MAX_HEAD_BYTES - 1000), 0),
}
# As in WITHIN, followed by the status and some words of the error.
BEYOND = {
    "message": (lambda: raw(BODY_BYTES), {}, 2 * B, TOO_LARGE, "larger than max"),
    "vast message": (lambda: raw(8 * B), {}, 2 * B, TOO_LARGE, "larger than max"),
    "compressed message": (lambda: raw(4 * B), GZIP, 3 * B, TOO_LARGE, "larger than max"),
    "BYTES elements": (
        lambda: strings(max(PAIRS, MAX_BYTES_ELEMENTS + 1)), {}, 32 * B, INVALID, "at most",
    ),
    "parameters": (
        lambda: raw(1, parameters(MAX_FIELDS)), {}, 16 * MIB, INVALID, f"than {MAX_FIELDS}",
    ),
    "inputs": (lambda: raw(1, field(INPUTS) * PAIRS), {}, 8 * F, INVALID, f"than {MAX_FIELDS}"),
    "an input's parameters": (
        lambda: request("UINT8", 1, field(PARAMETERS) * PAIRS), {}, 24 * F, INVALID, "has no data",
    ),
    "dimensions": (
        lambda: request("UINT8", 1, field(SHAPE, b"\1" * F)), {}, 28 * F, INVALID, "expects [-1]",
    ),
    "metadata": (lambda: raw(1), padding(MAX_HEAD_BYTES), 0, TOO_LARGE, "metadata"),
}  # fmt: skip


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpc")
    with capped_server(folder, datatypes=["UINT8", "INT64", "BYTES"]) as server:
        yield server


def call(server, data, options, memory_bytes, method="ModelInfer"):
    unlimited = [("grpc.max_receive_message_length", -1)]
    with within(server, memory_bytes), channel(server.grpc_url, None, unlimited) as own:
        try:
            own.unary_unary(f"{SERVICE}/{method}")(data, timeout=LIMIT_S, **options)
        except grpc.RpcError as error:
            return error.code().name, error.details()
    return "OK", ""


@pytest.mark.parametrize("limit", WITHIN)
def test_a_message_within_a_limit_is_answered(server, limit):
    make, options, memory_bytes = WITHIN[limit]
    assert call(server, make(), options, memory_bytes) == ("OK", "")


@pytest.mark.parametrize("limit", BEYOND)
def test_a_message_beyond_a_limit_is_told_which(server, limit):
    make, options, memory_bytes, status, words = BEYOND[limit]
    code, details = call(server, make(), options, memory_bytes)
    assert code == status, details
    assert words in details


def test_a_load_that_is_all_empty_parameters_is_refused(server):
    code, details = call(server, field(LOAD_PARAMETERS) * PAIRS, {}, 24 * F, "RepositoryModelLoad")
    assert code == INVALID, details


def test_messages_that_arrive_together_cost_no_more_than_twice_their_size(server):
    """Nothing limits the number of such messages, which is why the manual gives this figure."""
    count, data = 8, request("UINT8", 1, rest=field(RAW_CONTENTS, bytes(LARGEST)))
    with within(server, 2 * count * B), channel(server.grpc_url) as own:
        infer = own.unary_unary(f"{SERVICE}/ModelInfer")
        calls = [infer.future(data, timeout=LIMIT_S) for _ in range(count)]
        assert {one.code().name for one in calls} == {INVALID}
