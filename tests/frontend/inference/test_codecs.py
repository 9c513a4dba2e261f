"""Tensors through the request and reply codecs, by every parser."""

import json
import math
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2 as pb

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import ModelSpec, TensorSpec
from shoal.config.request_checks import MAX_BYTES_ELEMENTS, RequestChecker
from shoal.errors import ShoalError
from shoal.frontend.grpc.response import EncodeResponse
from shoal.frontend.inference.codec.document import MAX_ARRAYS, MAX_DEPTH, MAX_FIELDS
from shoal.frontend.inference.codec.generate import decode_generate, encode_generate
from shoal.frontend.inference.codec.reply import ReplyPlan, encode_reply
from shoal.frontend.inference.codec.request import OutputForm, decode_request
from shoal.ipc.messages.inference import Reply, TensorRef
from shoal.ipc.shm.tensors import DTYPES, join_bytes
from tests.support.clients.raw_http import binary_input
from tests.support.server import tensor

pytestmark = pytest.mark.filterwarnings("error")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
every_datatype = pytest.mark.parametrize("datatype", DATATYPES)

FLOATS = ("FP16", "BF16", "FP32", "FP64")
# Each changes a body so that a certain parser takes it, and leaves its meaning alone.
PARSERS = {
    "msgspec": lambda text: text,
    "simdjson": lambda text: text + b" " * 2048,
    "exact": lambda text: b'{"ignored":NaN,' + text[1:],
}
every_parser = pytest.mark.parametrize("parser", PARSERS.values(), ids=PARSERS)

shapes = st.tuples(st.integers(0, 3), st.integers(0, 4))
scalars = st.one_of(
    st.sampled_from([None, True, -1, 0, 2, 255, 256, 2**63, 2**64, 10**400, "\ud800", "a\0b", "x"]),
    st.floats(),
)
json_values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def model(datatype):
    tensors = [(TensorSpec(name, datatype, (-1, -1)),) for name in "xy"]
    return ModelSpec("m", "python", 0, *tensors)


def decode(datatype, body, json_length=None):
    spec = model(datatype)
    return decode_request(body, json_length, {}, spec, RequestChecker(spec))


def outcome(datatype, body):
    """What a body means, in a form that can be compared."""
    try:
        request = decode(datatype, body)
    except ShoalError as error:
        return error.message
    return [bytes(one) for one in request.contents], request.outputs, repr(request.details)


def encode(datatype, shape, data, binary=False):
    reply = Reply(1, [TensorRef("y", datatype, shape, 0, 0, len(data))], version=1)
    plan = ReplyPlan(model(datatype), "", None, OutputForm(binary))
    return encode_reply(reply, plan, lambda _: memoryview(data))


def body_of(datatype, shape, data):
    """`data` is JSON text."""
    return b'{"inputs":[{"name":"x","datatype":"%s","shape":[%d,%d],"data":%s}]}' % (
        datatype.encode(),
        *shape,
        data,
    )


def draw_values(data, datatype, count):
    """Flat values, and their binary form."""
    if datatype == BYTES:
        values = data.draw(st.lists(st.text(max_size=5), min_size=count, max_size=count))
        return values, join_bytes(values)
    size_bytes = count * DATATYPES[datatype].size_bytes
    raw = data.draw(st.binary(min_size=size_bytes, max_size=size_bytes))
    array = np.frombuffer(raw, DTYPES[datatype]).copy()
    if datatype == "BOOL":
        array = array.view(np.uint8) % 2 == 1
    elif datatype in FLOATS:
        with np.errstate(invalid="ignore"):
            array[np.isnan(array)] = math.nan
        if count and data.draw(st.booleans()):
            array[0] = data.draw(st.sampled_from([math.nan, math.inf, -math.inf, -0.0]))
        return array.astype(float).tolist(), array.tobytes()
    return array.tolist(), array.tobytes()


@every_datatype
@seeded
@given(shape=shapes, nested=st.booleans(), data=st.data())
def test_every_parser_reads_the_exact_values(datatype, shape, nested, data):
    rows, width = shape
    values, expected = draw_values(data, datatype, rows * width)
    if nested:
        values = [values[row * width : (row + 1) * width] for row in range(rows)]
    body = body_of(datatype, shape, json.dumps(values).encode())
    for parser in PARSERS.values():
        assert bytes(decode(datatype, parser(body)).contents[0]) == expected


@every_datatype
@seeded
@given(count=st.integers(0, 6), copies=st.sampled_from([1, 600]), data=st.data())
def test_short_and_long_outputs_are_written_exactly(datatype, count, copies, data):
    values, raw = draw_values(data, datatype, count)
    (output,) = json.loads(encode(datatype, (copies, count), raw * copies).body)["outputs"]
    assert (output["datatype"], output["shape"]) == (datatype, [copies, count])
    assert list(map(repr, output["data"])) == list(map(repr, values)) * copies


@every_datatype
@seeded
@given(shape=shapes, data=st.data())
def test_binary_tensors_pass_unchanged(datatype, shape, data):
    _, raw = draw_values(data, datatype, math.prod(shape))
    text = json.dumps({"inputs": [binary_input("x", datatype, shape, len(raw))]}).encode()
    assert bytes(decode(datatype, text + raw, len(text)).contents[0]) == raw
    reply = encode(datatype, shape, raw, binary=True)
    (output,) = json.loads(reply.body[: reply.json_length])["outputs"]
    assert output == binary_input("y", datatype, list(shape), len(raw))
    assert reply.body[reply.json_length :] == raw


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def full_request(datatype):
    value = {"BOOL": True, BYTES: "a"}.get(datatype, 1)
    return {
        "id": "request",
        "inputs": [tensor("x", datatype, [1, 2], [value, value]) | {"parameters": {"a": 1}}],
        "outputs": [{"name": "y", "parameters": {"binary_data": True, "classification": 0}}],
        "parameters": {"priority": 1, "sequence_id": 2, "binary_data_output": True, "own": 0.5},
    }


@settings(seeded, max_examples=400)
@given(st.sampled_from(list(DATATYPES)), json_values, st.data())
def test_the_parsers_agree_on_a_request_with_any_one_value_replaced(datatype, value, data):
    request = full_request(datatype)
    spots = list(places(request))
    node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    node[key] = value
    first, *others = (outcome(datatype, p(json.dumps(request).encode())) for p in PARSERS.values())
    assert others == [first, first]


@settings(seeded, max_examples=300)
@given(st.sampled_from(["FP16", "UINT8", "BOOL", BYTES]), st.booleans(), st.randoms(), st.data())
def test_a_damaged_body_is_read_or_refused_and_never_crashes(datatype, binary, random, data):
    request, tail = full_request(datatype), b""
    if binary:
        _, tail = draw_values(data, datatype, 2)
        request["inputs"] = [binary_input("x", datatype, [1, 2], len(tail))]
    text = random.choice(list(PARSERS.values()))(json.dumps(request).encode())
    body = bytearray(text + tail)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(-8, 300)
        body[at : at + random.randint(0, 2)] = random.choice([b"", *b'[ } " \\ \xff \0 9'.split()])
    with suppress(ShoalError):
        decode(datatype, bytes(body), min(len(text), len(body)) if binary else None)


@every_parser
@pytest.mark.parametrize(
    ("datatype", "data", "expected"),
    [
        ("UINT8", b"[256]", "has the value 256, but UINT8 holds 0 to 255"),
        ("UINT64", b"[-1]", f"has the value -1, but UINT64 holds 0 to {2**64 - 1}"),
        ("INT64", b"[%d]" % 2**63, f"has the value {2**63}, but INT64 holds"),
        ("INT32", b"[1.5]", "is INT32 and takes integers, not 1.5"),
        ("INT32", b"[true]", "is INT32 and takes integers, not True"),
        ("FP32", b"[[null]]", "is FP32 and takes numbers, not None"),
        ("FP32", b"[1%s]" % (b"0" * 400), "has an integer too large for FP32"),
        ("FP32", b"[1,2]", "has 2 values, but its shape [1, 1] needs 1"),
        ("FP32", b"1", "needs 'data', as an array"),
        ("BOOL", b"[1]", "is BOOL and takes true or false, not 1"),
        (BYTES, rb'["\ud800"]', "has a string that is not valid Unicode"),
    ],
)
def test_a_wrong_value_is_refused_by_name(parser, datatype, data, expected):
    message = outcome(datatype, parser(body_of(datatype, (1, 1), data)))
    assert message.startswith(f"input 'x' {expected}")


@every_parser
def test_the_last_of_a_repeated_key_counts(parser):
    body = body_of("UINT8", (1, 1), b'[1],"data":[2]')
    assert bytes(decode("UINT8", parser(body)).contents[0]) == b"\2"


@every_parser
def test_unevenly_nested_values_keep_their_order(parser):
    body = body_of("UINT8", (1, 5), b"[1,[[2],3],[],[[[4]]],5]")
    assert bytes(decode("UINT8", parser(body)).contents[0]) == b"\1\2\3\4\5"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_is_read_in_any_encoding_that_an_editor_saves(encoding):
    body = body_of(BYTES, (1, 1), '["é"]'.encode()).decode().encode(encoding)
    assert decode(BYTES, body).contents == [join_bytes(["é"])]


@every_parser
def test_nesting_is_read_up_to_its_limit(parser):
    def nested(depth):
        return parser(body_of("UINT8", (1, 1), b"[" * (depth - 3) + b"7" + b"]" * (depth - 3)))

    assert bytes(decode("UINT8", nested(MAX_DEPTH)).contents[0]) == b"\7"
    for depth in (MAX_DEPTH + 1, 259, 100_000):
        assert outcome("UINT8", nested(depth)) == "the request's JSON is nested more than 100 deep"


@every_parser
def test_marks_inside_strings_count_for_nothing(parser):
    values = ["\\", '"' + "[{" * 200, ":" * (MAX_FIELDS + 1)]
    body = body_of(BYTES, (1, 3), json.dumps(values).encode())
    assert decode(BYTES, parser(body)).contents == [join_bytes(values)]


def test_a_body_of_countless_small_things_is_refused_unparsed():
    objects = b'{"inputs":[%s{}]}' % (b"{}," * MAX_FIELDS)
    keys = b'{"parameters":{%s"":1}}' % (b'"":1,' * MAX_FIELDS)
    for body in (objects, keys):
        assert outcome("BOOL", body) == "the request's JSON has more than 65536 objects and keys"
    arrays = body_of("BOOL", (1, 1), b"[%strue]" % (b"[]," * MAX_ARRAYS))
    assert outcome("BOOL", arrays).startswith("the request's JSON has more than 4194304 arrays")
    strings = body_of(BYTES, (1, MAX_BYTES_ELEMENTS + 1), b"[]")
    assert outcome(BYTES, strings).endswith("may multiply to 4194304 at most")


def test_an_array_longer_than_simdjson_can_count_is_read_whole():
    count = 2**24 + 1000
    body = b'{"inputs":[{"name":"x","datatype":"INT8","shape":[1,1],"data":[1],"parameters":'
    request = decode("INT8", body + b'{"a":[%s0]}}]}' % (b"0," * (count - 1)))
    assert len(request.inputs[0].parameters["a"]) == count


def test_an_output_that_is_not_utf8_points_to_binary():
    with pytest.raises(ShoalError, match=r"output 'y' is not UTF-8.*'binary_data': true"):
        encode(BYTES, (1, 1), join_bytes([b"\xff"]))


@every_parser
@pytest.mark.parametrize(
    ("datatype", "number", "shown"),
    [
        ("FP16", "70000", "70000"),
        ("FP16", "-65520.0", "-65520"),
        ("BF16", "3.4e38", "3.4e+38"),
        ("BF16", "1e39", "1e+39"),
        ("FP32", "1e39", "1e+39"),
        ("FP32", "-3.5e38", "-3.5e+38"),
        ("FP32", "1" + "0" * 39, "1e+39"),
        ("FP32", "1e400", "1e400"),
        ("FP64", "-1.8E+308", "-1.8E+308"),
        ("FP64", "9" * 250 + "e99", "999"),
        ("INT32", "1.5", "1.5"),
        ("INT64", "1e400", "1e400"),
        ("INT64", str(2**63), str(2**63)),
        ("UINT64", "-1", "-1"),
        ("UINT64", str(2**64), str(2**64)),
        ("UINT8", "256", "256"),
        ("BOOL", "2", "2"),
    ],
)
def test_a_number_that_does_not_fit_is_refused_by_tensor_and_value(parser, datatype, number, shown):
    data = f"[{'true' if datatype == 'BOOL' else 0},{number}]"
    message = outcome(datatype, parser(body_of(datatype, (1, 2), data.encode())))
    assert message.startswith("input 'x' ")
    assert shown in message
    spec = model(datatype)
    with pytest.raises(ShoalError) as raised:
        decode_generate(b'{"x":%s}' % data.encode(), {}, spec, RequestChecker(spec))
    assert raised.value.message == message


@every_parser
@pytest.mark.parametrize(
    ("datatype", "largest"),
    [("FP16", 65504), ("BF16", 3.39e38), ("FP32", 3.4028235e38), ("FP64", 1.7976931348623157e308)],
)
def test_the_largest_floats_and_named_infinities_are_taken(parser, datatype, largest):
    for values in ([largest, -largest], [math.inf, -largest], [largest, -math.inf]):
        body = parser(body_of(datatype, (1, 2), json.dumps(values).encode()))
        read = np.frombuffer(decode(datatype, body).contents[0], DTYPES[datatype])
        assert read.astype(float).tolist() == pytest.approx(values, rel=1e-3)


def test_an_infinity_does_not_hide_a_number_that_is_too_large():
    assert "1e+39" in outcome("FP32", body_of("FP32", (1, 2), b"[Infinity,1e39]"))


@every_parser
def test_a_parameter_that_no_double_holds_is_refused(parser):
    body = body_of("FP32", (1, 1), b"[1]")[:-1] + b',"parameters":{"gain":1e999}}'
    assert outcome("FP32", parser(body)).endswith("not 1e999")


@every_parser
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"y"}]}', b'"y"}]}\0'),
        (b'"y"}]}', b'"y"}]}\n\0\0'),
        (b'"y"}]}', b'"y"}],"parameters":[]}'),
        (b'"y"}', b'"y","parameters":[]}'),
        (b'"data"', b'"parameters":[],"data"'),
        (b'"data"', b'"parameters":null,"data"'),
        (b'"y"}', b'"y"},{"name":"y"}'),
    ],
)
def test_json_as_c_php_and_go_write_it_means_the_same(parser, old, new):
    plain = body_of("INT32", (1, 1), b"[7]")[:-1] + b',"outputs":[{"name":"y"}]}'
    assert outcome("INT32", parser(plain.replace(old, new))) == outcome("INT32", plain)


def test_an_output_that_is_asked_for_in_two_forms_is_refused():
    outputs = b',"outputs":[{"name":"y"},{"name":"y","parameters":{"classification":1}}]}'
    message = outcome("INT32", body_of("INT32", (1, 1), b"[7]")[:-1] + outputs)
    assert message == "output 'y' is asked for twice, in different forms"


@pytest.mark.parametrize(("listed", "sent"), [("", "zxy"), ("xyz", "xyz"), ("ywzx", "yzx")])
def test_outputs_keep_the_models_order_unless_the_client_lists_them(listed, sent):
    reply = Reply(1, [TensorRef(name, "UINT8", (1,), 0, 0, 1) for name in "zxy"], version=1)
    plan = ReplyPlan(model("UINT8"), "", dict.fromkeys(listed, OutputForm()) or None, OutputForm())
    document = json.loads(encode_reply(reply, plan, lambda _: b"\0").body)
    assert [one["name"] for one in document["outputs"]] == list(sent)
    _, (_prefix, *parts) = EncodeResponse(in_stream=False).encode(reply, plan, lambda _: b"\0")
    response = pb.ModelInferResponse.FromString(b"".join(parts))
    assert [one.name for one in response.outputs] == list(sent)
    assert list(json.loads(encode_generate("m", "", reply, lambda _: b"\0")))[2:] == list("zxy")


def generated_shape(dims, data):
    spec = ModelSpec("m", "python", 8, (TensorSpec("x", "INT32", dims),), ())
    return decode_generate(b'{"x":%s}' % data, {}, spec, RequestChecker(spec)).inputs[0].shape


@pytest.mark.parametrize(
    ("dims", "data", "shape"),
    [
        ((-1,), b"[1,2,3,4]", (1, 4)),
        ((-1,), b"[[1,2],[3,4]]", (2, 2)),
        ((-1, -1), b"[[1,2],[3,4]]", (1, 2, 2)),
        ((-1,), b"[[[1,2]]]", (1, 2)),
        ((2,), b"[[1],[2]]", (1, 2)),
    ],
)
def test_nested_arrays_keep_their_rows_on_generate(dims, data, shape):
    assert generated_shape(dims, data) == shape


@pytest.mark.parametrize(
    ("dims", "data"),
    [((-1,), b"[[1,2,3],[4]]"), ((-1,), b"[1,[2]]"), ((3,), b"[[1,2],[3,4],[5,6]]")],
)
def test_nested_arrays_are_not_cut_into_other_rows(dims, data):
    with pytest.raises(ShoalError, match=r"input 'x' (has arrays of different|is nested as)"):
        generated_shape(dims, data)


def test_grpc_does_not_confuse_a_cached_true_with_a_one():
    plan = ReplyPlan(ModelSpec("m", "python", 0, (), ()), "", None, OutputForm())
    for value, field in ((True, "bool_param"), (1, "int64_param"), (1.0, "double_param")):
        reply = Reply(1, [], 1, parameters={"a": value})
        _, (_prefix, *parts) = EncodeResponse(in_stream=False).encode(reply, plan, bytes)
        sent = pb.ModelInferResponse.FromString(b"".join(parts)).parameters["a"]
        assert sent.WhichOneof("parameter_choice") == field
