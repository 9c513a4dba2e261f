"""The walk over a large `ModelInferRequest` agrees with protobuf, and its tensors are checked.

Neither a remembered layout nor moving the tensors together changes what is decoded.
"""

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from shoal.frontend.client_shm.regions import Regions
from shoal.frontend.grpc import framing
from shoal.frontend.grpc.layouts import Layouts
from shoal.frontend.grpc.request import decode_message, names_of
from tests.fuzz.models import ECHO, MODELS, assert_fit_for_a_worker, attempt

_PADDING = framing.field_head(15, framing._SMALL_BYTES) + b"\xff" * framing._SMALL_BYTES


def tensor(datatype, count, **contents):
    fields = {"contents": contents} if contents else {}
    return {"name": datatype, "datatype": datatype, "shape": [count], **fields}


def message(*inputs, **fields):
    return pb.ModelInferRequest(model_name="echo", inputs=inputs, **fields).SerializeToString()


SEEDS = [
    message(tensor("INT16", 2), tensor("UINT8", 1), raw_input_contents=[b"abcd", b"e"]),
    message(tensor("FP32", 1), raw_input_contents=[b"abcd"], outputs=[{"name": "out_FP32"}]),
    message(tensor("FP16", 1), tensor("BYTES", 1), raw_input_contents=[b"ab", b"\1\0\0\0c"]),
    message(tensor("INT8", 2, int_contents=[1, -128]), tensor("FP32", 1, fp32_contents=[0.5])),
    message(tensor("BOOL", 2, bool_contents=[1, 0]), tensor("BYTES", 1, bytes_contents=[b"a"])),
    message(
        tensor("UINT64", 1, uint64_contents=[2**63]),
        id="7",
        parameters={"sequence_id": {"int64_param": -1}},
        outputs=[{"name": "out_UINT64", "parameters": {"classification": {"int64_param": 1}}}],
    ),
]
WORDS = [b"\x3a\0", b"\xba\0\1a", b"\x3a\x81\0a", b"\x38\1", b"\x80" * 4, b"\xff" * 9, b"\x7b\x7c"]
FOUND = [
    b"\x7b\x3a\1a\x7c" + SEEDS[0],  # A group, with what looks like a tensor in it.
    b"\xba" + b"\x80" * 3 + b"\0\1a",  # A tensor whose key is as long as a key may be.
    b"\xba" + b"\x80" * 4 + b"\0\1a",  # One byte longer.
    b"\x3a\x81" + b"\x80" * 8 + b"\2a",  # A length with bits beyond the 64 that count.
]


def check(data):
    check_framing(_PADDING + data)
    check_framing(data + _PADDING)
    if (request := parsed(framing.parse_request, data)) is not None:
        for model in MODELS[:2]:
            if decoded := attempt(decode_message, request, {}, True, model, Regions()):
                assert_fit_for_a_worker(decoded, model)
    check_layouts(data)


def check_layouts(data):
    """Whichever layout a message is taken to have, the plain decoder must agree with it."""
    changed = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data[:256]))]
    for first, later in [*((seed, [data]) for seed in SEEDS), (data, [data, *changed])]:
        layouts = Layouts()
        if (given := parsed(framing.parse_request, first)) is None:
            continue
        if (decoded := decode(given)) and len(given.raw) == len(decoded.inputs) > 0:
            layouts.remember(first, names_of(given.message), ECHO, decoded)
        for one in later:
            if layout := layouts.find(one):
                given, found = framing.parse_request(one), layout.decode(one)
                if (offset := found.tail_offset) is not None:
                    assert one[offset:].startswith(b"".join(found.contents))
                    found.tail_offset = None
                assert (layout.names, found) == (names_of(given.message), decode(given))


def decode(given):
    return attempt(decode_message, given, {}, True, ECHO, Regions())


def parsed(parse, data):
    try:
        return parse(data)
    except DecodeError:
        return None


def check_framing(data):
    expected = parsed(pb.ModelInferRequest.FromString, data)
    view = memoryview(bytearray(data))
    request = parsed(framing.parse_request, view)
    assert (request is None) == (expected is None)
    if request is not None:
        raw = expected.raw_input_contents[:]
        assert list(map(bytes, request.raw)) == raw
        assert names_of(framing.parse_without_inputs(data)) == names_of(expected)
        request.pack_tensors(view)
        assert list(map(bytes, request.raw)) == raw
        if request.is_packed:
            assert bytes(view[request.raw_offset :]).startswith(b"".join(raw))
        assert without_raw(request.message) == without_raw(expected)


def without_raw(request):
    request.ClearField("raw_input_contents")
    return request.SerializeToString(deterministic=True)
