"""Tensors in a client's shared memory, beside tensors in the message."""

import uuid
from pathlib import Path

import grpc
import pytest
from tritonclient.grpc import service_pb2 as pb

from tests.support.servers.grpc_models import action_request, echo, parameters, summary, tensor


@pytest.fixture
def region(stub):
    path = Path("/dev/shm", f"test-{uuid.uuid4().hex}")
    path.write_bytes(b"..abcd..........")
    try:
        request = pb.SystemSharedMemoryRegisterRequest(name="r", key=f"/{path.name}", byte_size=16)
        stub.SystemSharedMemoryRegister(request)
        yield path
    finally:
        path.unlink()
        stub.SystemSharedMemoryUnregister(pb.SystemSharedMemoryUnregisterRequest(name="r"))


def window(offset, size_bytes, name="r"):
    return parameters(
        shared_memory_region=name, shared_memory_offset=offset, shared_memory_byte_size=size_bytes
    )


def mixed(source=(2, 4), target=(8, 8), **fields):
    """The first input and the first output are in the region."""
    inputs = tensor("UINT8", 4, parameters=window(*source), **fields), tensor("INT8", 2)
    outputs = [{"name": "out_UINT8", "parameters": window(*target)}, {"name": "out_INT8"}]
    return echo(*inputs, raw=[b"xy"], outputs=outputs)


@pytest.mark.parametrize("streamed", [False, True])
def test_an_input_in_a_region_has_no_entry_and_an_output_an_empty_one(stub, region, streamed):
    if streamed:
        (response,) = [one.infer_response for one in stub.ModelStreamInfer(iter([mixed()]))]
    else:
        response = stub.ModelInfer(mixed())
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    found = {output.name: (output.shape, raw) for output, raw in pairs}
    assert found == {"out_UINT8": ([4], b""), "out_INT8": ([2], b"xy")}
    assert region.read_bytes() == b"..abcd..abcd...."


def test_a_decoupled_model_takes_and_gives_bytes_in_a_region(stub, region):
    region.write_bytes(b"\4\0\0\0a bc........")
    request = action_request("talker", "", "1", triton_enable_empty_final_response=True)
    request.inputs[0].ClearField("contents")
    request.inputs[0].MergeFrom(request.InferInputTensor(parameters=window(0, 8)))
    request.outputs.add(name="word", parameters=window(8, 8))
    said = [summary(message) for message in stub.ModelStreamInfer(iter([request]))]
    assert said == [("1", "", False), ("1", "", False), ("1", None, True)]
    assert region.read_bytes()[8:] == b"\2\0\0\0bc.."  # The last overwrites the first.


@pytest.mark.parametrize(
    ("request_", "code", "cause"),
    [
        (mixed(source=(13, 4)), "INVALID_ARGUMENT", "has only 16"),
        (mixed(source=(-1, 4)), "INVALID_ARGUMENT", "'shared_memory_offset'"),
        (mixed(source=(0, 3)), "INVALID_ARGUMENT", "needs 4"),
        (mixed(source=(0, 4, "s")), "NOT_FOUND", "not registered"),
        (mixed(contents={"uint_contents": [1]}), "INVALID_ARGUMENT", "has both"),
        (mixed(target=(8, 3)), "INVALID_ARGUMENT", "has 4 bytes"),
    ],
)
def test_an_invalid_part_of_a_region_is_refused_with_its_cause(stub, region, request_, code, cause):
    with pytest.raises(grpc.RpcError) as raised:
        stub.ModelInfer(request_)
    assert raised.value.code().name == code
    assert cause in raised.value.details()
    (message,) = stub.ModelStreamInfer(iter([request_]))
    assert cause in message.error_message
    assert region.read_bytes() == b"..abcd.........."
