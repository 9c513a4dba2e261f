"""`ModelInfer`, through a raw stub."""

import json

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from shoal.ipc.shm.tensors import DTYPES
from tests.support.clients.otlp import new_trace, tree
from tests.support.server import wait_for
from tests.support.servers.frontend_models import Gate
from tests.support.servers.grpc_models import action_request, echo, gated, parameters, tensor, word

TYPED = [
    ("BOOL", "bool", [True, False, True]),
    ("INT8", "int", [-128, 127]),
    ("INT16", "int", [-32768, 32767]),
    ("INT32", "int", [-(2**31), 2**31 - 1]),
    ("INT64", "int64", [-(2**63), 2**63 - 1]),
    ("UINT8", "uint", [0, 255]),
    ("UINT16", "uint", [0, 65535]),
    ("UINT32", "uint", [0, 2**32 - 1]),
    ("UINT64", "uint64", [0, 2**64 - 1]),
    ("FP32", "fp32", [0.0, -0.0, 1.5, float("inf"), float("nan")]),
    ("FP64", "fp64", [0.0, 1e300, float("-inf")]),
]
ONE = tensor("INT32", 1)
FOUR = [bytes(4)]


def typed(datatype, field, values, length=None):
    length = len(values) if length is None else length
    return tensor(datatype, length, contents={f"{field}_contents": values})


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code(), raised.value.details()


@pytest.mark.parametrize("times", [0, 1, 5000])
@pytest.mark.parametrize(("datatype", "field", "values"), TYPED)
def test_typed_contents_come_back_raw(stub, datatype, field, values, times):
    response = stub.ModelInfer(echo(typed(datatype, field, values * times)))
    assert response.raw_output_contents == [np.array(values * times, DTYPES[datatype]).tobytes()]
    (output,) = response.outputs
    assert (output.datatype, output.shape) == (datatype, [len(values) * times])


def test_typed_bytes_keep_their_nuls(stub):
    response = stub.ModelInfer(echo(typed("BYTES", "bytes", [b"", b"\xff\0"])))
    assert response.raw_output_contents == [b"\0\0\0\0\2\0\0\0\xff\0"]


@pytest.mark.parametrize("length", [0, 1, 100_000])
def test_raw_contents_line_up_with_their_tensors(stub, length):
    raw = {
        name: np.arange(length).astype(np.uint8).astype(DTYPES[name]).tobytes()
        for name in ("FP16", "UINT8", "FP64")
    }
    response = stub.ModelInfer(echo(*(tensor(name, length) for name in raw), raw=raw.values()))
    names = [output.name.removeprefix("out_") for output in response.outputs]
    assert dict(zip(names, response.raw_output_contents, strict=True)) == raw
    assert (response.model_name, response.model_version, response.parameters) == ("echo", "1", {})


def classes(value):
    return [{"name": "out_INT32", "parameters": parameters(classification=value)}]


MISTAKES = {
    "has no data": echo(ONE),
    "'INT8' has no data": echo(ONE, tensor("INT8", 1), raw=FOUR),
    "has 3 bytes of binary data": echo(ONE, raw=[b"abc"]),
    "has 2 entries": echo(ONE, raw=FOUR * 2),
    "is not 1 BYTES elements": echo(tensor("BYTES", 1), raw=[b"\x09\0\0\0a"]),
    "negative dimension": echo(tensor("INT32", -1), raw=FOUR),
    "too large": echo(tensor("INT32", 2**62), raw=[b""]),
    "unknown datatype": echo(ONE | {"datatype": "int32"}, raw=FOUR),
    "use one or the other": echo(ONE, typed("INT8", "int", [1]), raw=FOUR),
    "go in int_contents, not in fp32": echo(typed("INT32", "fp32", [1])),
    "go in raw_input_contents": echo(typed("FP16", "fp32", [1])),
    "has 2 values": echo(typed("INT32", "int", [1, 2], length=3)),
    "has the value 128": echo(typed("INT8", "int", [0, 128])),
    "has no output 'z'": echo(ONE, raw=FOUR, outputs=[{"name": "z"}]),
    "must be 1 or more": echo(ONE, raw=FOUR, outputs=classes(0)),
    "'classification' of output": echo(ONE, raw=FOUR, outputs=classes("2")),
    "version must be a number": echo(ONE, raw=FOUR, model_version="latest"),
    "'sequence_start' must be": action_request("clerk", "", sequence_start=1),
    "'sequence_id' must be": action_request("clerk", "", sequence_id=True),
    "'priority' must be": action_request("clerk", "", priority=-1),
    "'timeout' must be": action_request("clerk", "", timeout="1"),
    "is reserved": action_request("clerk", "", triton_x=1),
    "_response' must be true": action_request("clerk", "", triton_enable_empty_final_response=1),
    "'a' has no value": action_request("clerk", "", a={}),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_an_invalid_request_is_refused_with_its_cause(stub, cause):
    code, message = refusal(stub.ModelInfer, MISTAKES[cause])
    assert code == StatusCode.INVALID_ARGUMENT
    assert cause in message


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        (pb.ModelInferRequest(), StatusCode.NOT_FOUND),
        (echo(ONE, raw=FOUR, model_version="2"), StatusCode.NOT_FOUND),
        (action_request("talker", "a"), StatusCode.UNIMPLEMENTED),
        (action_request("clerk", "fail"), StatusCode.ALREADY_EXISTS),
    ],
)
def test_an_error_has_tritons_status(stub, request_, code):
    assert refusal(stub.ModelInfer, request_)[0] == code


@pytest.mark.parametrize("data", [b"\xff", b"\x3a\xff\xff\x7f" + bytes(20_000)], ids=len)
def test_a_malformed_message_is_refused(channel, data):
    call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    assert refusal(call, data) == (
        StatusCode.INTERNAL,
        "the request is not a valid ModelInferRequest",
    )


def test_parameters_keep_their_types_and_secrets_are_not_forwarded(stub):
    own = {"b": False, "i": -2, "f": 0.5, "s": "é"}
    reserved = {"priority": {"uint64_param": 2}, "timeout": 10**9, "sequence_end": True}
    request = action_request("clerk", "", "ü", sequence_id=-1, **own, **reserved)
    headers = [("x-a", "1"), ("other", "2"), ("triton-grpc-protocol-key", "secret")]
    response = stub.ModelInfer(request, metadata=headers)
    sequence_id, flags, given = word(response).split(" ", 2)
    assert (response.id, int(sequence_id), flags) == ("ü", 2**64 - 1, "2")
    assert json.loads(given) == own | {"x-a": "1"}


def test_a_responses_parameters_keep_their_types(stub):
    expected = pb.ModelInferResponse(parameters=parameters(b=True, i=-3, s="é"))
    assert stub.ModelInfer(action_request("clerk", "annotate")).parameters == expected.parameters


def test_classification_replaces_an_output(stub):
    response = stub.ModelInfer(echo(typed("INT32", "int", [4, 9, 7]), outputs=classes(2)))
    assert (response.outputs[0].datatype, response.outputs[0].shape) == ("BYTES", [2])
    assert response.raw_output_contents == [b"\3\0\0\0009:1\3\0\0\0007:2"]


def test_a_queued_request_that_is_cancelled_or_late_never_runs(server, stub):
    with Gate(server) as gate:
        first = stub.ModelInfer.future(gated("first"))
        wait_for(lambda: gate.calls)
        cancelled = stub.ModelInfer.future(gated("cancelled"))
        gate.wait_for_queue(1)
        late = refusal(stub.ModelInfer, gated("late"), timeout=0.1)
        assert late[0] == StatusCode.DEADLINE_EXCEEDED
        cancelled.cancel()
        gate.wait_for_queue(0)
    assert [first.result().id, stub.ModelInfer(gated("last")).id] == gate.calls == ["first", "last"]


def test_a_running_model_sees_that_it_is_cancelled(server, stub):
    call = stub.ModelInfer.future(action_request("clerk", "linger", "unary"))
    wait_for((server.folder / "unary.began").exists)
    call.cancel()
    assert wait_for((server.folder / "unary.cancelled").exists)


def test_a_clients_trace_is_continued(stub, receiver):
    trace, headers = new_trace()
    stub.ModelInfer(echo(ONE, raw=FOUR), metadata=list(headers.items()))
    assert tree(receiver.trace(trace)).startswith("InferRequest(echo(")
