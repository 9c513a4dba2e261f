"""`ModelStreamInfer`, in the two forms that have it. tritonclient has no streams over HTTP."""

import numpy as np
from tritonclient.utils import InferenceServerException

from tests.system.clients.forms import plain


def speak(client, words, **fields):
    inputs = client.inputs(text_input=np.array([words.encode()], object))
    return {"model_name": "streamer", "inputs": inputs, **fields}


def fail(client, mode):
    return {"model_name": "faulty", "inputs": client.inputs(MODE=np.array([mode.encode()], object))}


def is_final(result):
    return plain(result.get_response())["parameters"]["triton_final_response"]["bool_param"]


def test_a_decoupled_model_streams_its_responses_in_order(grpc_client):
    texts = {"one": "a b c", "none": "", "two": "d e"}
    requests = [speak(grpc_client, words, request_id=key) for key, words in texts.items()]
    heard = {key: [] for key in texts}
    for result in grpc_client.stream(requests):
        assert not is_final(result)
        heard[result.get_response().id].append(result.as_numpy("text_output")[0].decode())
    assert {key: " ".join(words) for key, words in heard.items()} == texts


def test_the_empty_final_response_comes_when_asked_for(clients):
    client = clients["grpc"]  # The asyncio form has no way to ask.
    request = speak(client, "a b", request_id="x", enable_empty_final_response=True)
    results = client.stream([request])
    assert [is_final(result) for result in results] == [False, False, True]
    last = results[-1].get_response()
    assert (last.id, last.model_name, last.model_version) == ("x", "streamer", "")
    assert not last.outputs


def test_a_sequence_is_answered_in_order(grpc_client):
    requests = [
        {
            "model_name": "keyed_sum",
            "inputs": grpc_client.inputs(VALUE=np.int32([[value]])),
            "sequence_id": 77,
            "sequence_start": value == 1,
            "sequence_end": value == 20,
        }
        for value in range(1, 21)
    ]
    results = grpc_client.stream(requests, compression_algorithm="gzip")
    assert [one.as_numpy("TOTAL").item() for one in results] == np.cumsum(range(1, 21)).tolist()
    assert all(is_final(result) for result in results)


def test_an_error_is_a_message_and_the_stream_goes_on(grpc_client):
    absent = {**fail(grpc_client, "ok"), "model_name": "absent"}
    requests = [absent, fail(grpc_client, "error"), fail(grpc_client, "ok")]
    unknown, error, result = grpc_client.stream(requests)
    assert "absent" in unknown.message() and "kaboom" in error.message()
    assert unknown.status() is error.status() is None
    assert result.as_numpy("RESULT") == [1]


def test_a_decoupled_models_error_follows_its_responses(grpc_client):
    result, error = grpc_client.stream([speak(grpc_client, "a FAIL b")])
    assert result.as_numpy("text_output") == [b"a"]
    assert isinstance(error, InferenceServerException) and "kaboom" in error.message()


def test_the_error_header_makes_an_error_the_streams_status(clients):
    client = clients["grpc"]  # The asyncio form leaves a stream's status to grpcio's exception.
    requests = [fail(client, "code:NOT_FOUND")]
    [error] = client.stream(requests, headers={"triton_grpc_error": "true"})
    assert error.status() == "StatusCode.NOT_FOUND"
    assert "kaboom" in error.message()
