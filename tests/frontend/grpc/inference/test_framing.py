"""Shoal's own reading of a large request agrees with protobuf's."""

import random

import pytest
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from shoal.errors import ShoalError
from shoal.frontend.grpc.framing import field_head, parse_request
from shoal.frontend.inference.codec.document import MAX_FIELDS
from tests.support.servers.grpc_models import echo, parameters, tensor

BIG = bytes(range(256)) * 80
UNKNOWN = (
    b"\x78\x81\x01" + b"\x79" + bytes(8) + b"\x7d" + bytes(4) + b"\x82\x01\x02hi" + b"\x38\x01"
)
DATA = echo(
    tensor("UINT8", 3), raw=[b"abc", b"", BIG], parameters=parameters(a=1)
).SerializeToString()


def whole(data):
    request = parse_request(data)
    request.message.raw_input_contents[:] = map(bytes, request.raw)
    return request.message


@pytest.mark.parametrize("data", [DATA, UNKNOWN + DATA, DATA + UNKNOWN, DATA + DATA])
def test_fields_may_come_in_any_order_or_be_unknown(data):
    assert whole(data) == pb.ModelInferRequest.FromString(data)


def test_a_large_tensor_is_not_copied():
    assert parse_request(DATA).raw[2].obj is DATA


def test_damage_is_found_as_protobuf_finds_it():
    chance = random.Random(0)
    refused = 0
    for _ in range(500):
        damaged = bytearray(DATA)
        damaged[chance.randrange(90)] = chance.randrange(256)
        data = bytes(damaged[: chance.choice([None, None, -1])])
        try:
            expected = pb.ModelInferRequest.FromString(data)
        except DecodeError:
            refused += 1
            with pytest.raises(DecodeError):
                parse_request(data)
        else:
            assert whole(data) == expected
    assert 0 < refused < 500


def test_fields_are_counted_before_they_are_made():
    with pytest.raises(ShoalError, match=f"more than {MAX_FIELDS} tensors"):
        parse_request(field_head(5, 0) * (MAX_FIELDS + 1))


@pytest.mark.parametrize("size_bytes", [1, 127, 128, 16383, 16384, 1 << 21])
def test_a_fields_head_is_as_protobuf_writes_it(size_bytes):
    message = pb.ModelInferResponse(raw_output_contents=[bytes(size_bytes)])
    assert message.SerializeToString() == field_head(6, size_bytes) + bytes(size_bytes)
