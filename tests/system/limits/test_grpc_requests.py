"""The costliest gRPC messages just within each limit, and just beyond it."""

from contextlib import ExitStack

import grpc
import pytest
from tritonclient.grpc import service_pb2 as pb

from shoal.config.request_checks import MAX_BYTES_ELEMENTS
from shoal.frontend.buffers import DEFAULT_BYTES
from shoal.frontend.grpc.framing import field_head
from shoal.frontend.inference.codec.document import MAX_FIELDS
from shoal.frontend.inference.costs import MAX_INLINE_TEXT_BYTES
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES
from tests.support.clients.grpc_calls import SERVICE, channel
from tests.support.server import LIMIT_S, wait_for
from tests.system.limits.capped_server import (
    BODY_BYTES,
    FILL_BYTES,
    MIB,
    PROCESS_CAP_BYTES,
    capped_server,
    within,
)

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


def test_a_load_may_upload_as_much_as_its_limit(server):
    files = {"file:1/weights": {"bytes_param": bytes(LARGEST)}, "config": {"string_param": "{}"}}
    data = pb.RepositoryModelLoadRequest(model_name="new", parameters=files).SerializeToString()
    _, details = call(server, data, {}, 7 * B, "RepositoryModelLoad")
    assert "--allow-model-upload" in details  # So it has reached the scheduler.


def test_messages_that_arrive_together_cost_no_more_than_twice_their_size(server):
    """These fit --max-buffered-bytes, so they may all be in memory at once."""
    count, data = 8, request("UINT8", 1, rest=field(RAW_CONTENTS, bytes(LARGEST)))
    with within(server, 2 * count * B), channel(server.grpc_url) as own:
        infer = own.unary_unary(f"{SERVICE}/ModelInfer")
        calls = [infer.future(data, timeout=LIMIT_S) for _ in range(count)]
        assert {one.code().name for one in calls} == {INVALID}


# Each message is as costly as any of its kind that is decoded on the event loop.
ON_THE_LOOP = {
    "values": (lambda: typed("UINT8", UINT_CONTENTS, MAX_INLINE_TEXT_BYTES - 1000), "OK"),
    "fields": (lambda: raw(1, parameters(4000)), "OK"),
    "inputs": (lambda: strings(1) + field(INPUTS) * 8000, INVALID),
}


@pytest.mark.parametrize("kind", ON_THE_LOOP)
def test_many_messages_just_too_small_for_a_helper_are_all_answered(server, kind):
    make, status = ON_THE_LOOP[kind]
    data = make()
    with ExitStack() as stack:
        channels = [stack.enter_context(channel(server.grpc_url)) for _ in range(200)]
        for own in channels:
            own.unary_unary(f"{SERVICE}/ServerLive")(b"", timeout=LIMIT_S)
        with within(server, 200 * MIB):
            methods = [own.unary_unary(f"{SERVICE}/ModelInfer") for own in channels]
            calls = [infer.future(data, timeout=LIMIT_S) for infer in methods]
            assert {one.code().name for one in calls} == {status}


@pytest.fixture
def unlimited(tmp_path):
    """As by default, only its budget limits a message."""
    flags = ["--grpc-max-input-size=0", f"--max-buffered-bytes={DEFAULT_BYTES}"]
    flags += [f"--shm-budget={4 * DEFAULT_BYTES}"]
    with capped_server(tmp_path, *flags, datatypes=["UINT8", "INT64"]) as server:
        yield server


@pytest.mark.gigabytes
def test_a_tensor_may_be_nearly_as_large_as_the_budget(unlimited):
    size_bytes = 900 * MIB
    assert call(unlimited, raw(size_bytes), {}, 3.1 * size_bytes) == ("OK", "")
    with within(unlimited, 0):
        wait_for(lambda: unlimited.shared_bytes() < MIB, "its segments to be returned")


@pytest.mark.gigabytes
def test_a_megabyte_of_gzip_that_needs_more_than_a_helper_may_take_is_refused(unlimited):
    data = typed("INT64", INT64_CONTENTS, DEFAULT_BYTES - 1000)
    code, details = call(unlimited, data, GZIP, PROCESS_CAP_BYTES)
    assert (code, "a codec helper's limit" in details) == ("INTERNAL", True), details
