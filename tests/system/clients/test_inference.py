"""Inference through each of tritonclient's four forms."""

import json

import ml_dtypes
import numpy as np
import pytest
from tritonclient.utils import np_to_triton_dtype

from tests.system.clients.forms import plain

ROWS = np.arange(8, dtype=np.int32).reshape(2, 4)
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
SAMPLES = [
    np.array([True, False]),
    *(np.array([np.iinfo(one).min, 1, np.iinfo(one).max], one) for one in INTEGERS),
    *(np.array([-0.0, 1.5, np.inf, np.nan], one) for one in FLOATS),
    np.array([b"", b"\xff\x00", "émeu".encode()], object),
]


def text(value):
    return np.array([value.encode()], object)


def content(array):
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


@pytest.mark.parametrize("length", [None, 0], ids=["full", "empty"])
def test_every_datatype_comes_back_as_it_went(client, length):
    for sample in SAMPLES:
        array, datatype = sample[:length], np_to_triton_dtype(sample.dtype)
        inputs = client.inputs(**{f"IN_{datatype}": array})
        result = client.infer("identity", inputs, outputs=[client.output(f"OUT_{datatype}")])
        assert content(result.as_numpy(f"OUT_{datatype}")) == content(array)


def test_a_tensor_may_be_larger_than_a_default_grpc_message(client):
    array = np.arange(1_200_000, dtype=np.float32)
    result = client.infer("identity", client.inputs(IN_FP32=array))
    assert np.array_equal(result.as_numpy("OUT_FP32"), array)


def test_a_response_names_its_model_request_and_outputs(client):
    result = client.infer("add_sub", client.inputs(B=ROWS, A=ROWS * 3), request_id="né 1")
    response = plain(result.get_response())
    assert (response["model_name"], response["model_version"]) == ("add_sub", "1")
    assert response["id"] == "né 1"
    assert not response.get("parameters")
    described = {one["name"]: (one["datatype"], one["shape"]) for one in response["outputs"]}
    assert described == {"SUM": ("INT32", [2, 4]), "DIFF": ("INT32", [2, 4])}
    assert np.array_equal(result.as_numpy("SUM"), ROWS * 4)
    assert np.array_equal(result.as_numpy("DIFF"), ROWS * 2)


def test_only_the_requested_outputs_come_back(client):
    result = client.infer("add_sub", client.inputs(A=ROWS, B=ROWS), outputs=[client.output("DIFF")])
    assert result.as_numpy("SUM") is None
    assert result.as_numpy("DIFF").tolist() == [[0] * 4] * 2


def test_the_highest_version_serves_unless_one_is_named(client):
    for asked, served in [("", 10), ("2", 2)]:
        result = client.infer("versioned", client.inputs(VALUE=np.int32([0])), asked)
        assert plain(result.get_response())["model_version"] == str(served)
        assert result.as_numpy("RESULT").tolist() == [served]


def test_parameters_and_forwarded_headers_reach_the_model(client):
    parameters = {"word": "é", "count": -3, "flag": True, "ratio": 0.5}
    result = client.infer(
        "request_info",
        client.inputs(text_input=text("")),
        request_id="seven",
        parameters=parameters,
        priority=1,
        timeout=5_000_000,
        headers={"x-forward-user": "ann", "x-other": "no"},
    )
    seen = json.loads(result.as_numpy("request_parameters")[0])
    assert seen == {**parameters, "x-forward-user": "ann"}
    fields = json.loads(result.as_numpy("request_fields")[0])
    assert (fields["id"], fields["timeout"]) == ("seven", 5_000_000)


def test_classification_gives_scores_indices_and_labels(client):
    logits = np.float32([[0.1, 0.7, 0.2, 0, 0], [0, 0, 0, 2, 3]])
    outputs = [client.output("SCORES", class_count=2), client.output("UNLABELLED", class_count=1)]
    result = client.infer("classifier", client.inputs(LOGITS=logits), outputs=outputs)
    assert result.as_numpy("SCORES").tolist() == [
        [b"0.700000:1:bee", b"0.200000:2:cat"],
        ["3.000000:4:émeu".encode(), b"2.000000:3:sea lion"],
    ]
    assert result.as_numpy("UNLABELLED").tolist() == [[b"0.700000:1"], [b"3.000000:4"]]


def test_an_ensemble_runs_its_steps(client):
    result = client.infer("chain", client.inputs(LEFT=ROWS * 5, RIGHT=ROWS))
    assert np.array_equal(result.as_numpy("FIRST"), ROWS * 4)
    assert np.array_equal(result.as_numpy("SECOND"), ROWS * 7)


def test_sequences_keep_their_own_totals(client):
    def step(sequence, value, **flags):
        inputs = client.inputs(VALUE=np.int32([[value]]))
        result = client.infer("keyed_sum", inputs, sequence_id=sequence, **flags)
        return result.as_numpy("TOTAL").item()

    assert [step(41, 1, sequence_start=True), step("b", 10, sequence_start=True)] == [1, 10]
    assert [step(41, 2), step("b", 20)] == [3, 30]
    assert [step(41, 3, sequence_end=True), step("b", 30, sequence_end=True)] == [6, 60]
    for sequence in (0, 42):  # No id, and no start.
        with client.refusal(400, "INVALID_ARGUMENT"):
            step(sequence, 1)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_messages_may_be_compressed(client, algorithm):
    prefixes = [""] if client.grpc else ["request_", "response_"]
    options = {f"{prefix}compression_algorithm": algorithm for prefix in prefixes}
    array = np.arange(20_000, dtype=np.int32) % 7
    result = client.infer("identity", client.inputs(IN_INT32=array), **options)
    assert np.array_equal(result.as_numpy("OUT_INT32"), array)


def test_an_unknown_model_or_version_is_not_found(client):
    for model, version in [("absent", ""), ("matrix", ""), ("add_sub", "2")]:
        with client.refusal(404, "NOT_FOUND", model):
            client.infer(model, client.inputs(A=ROWS, B=ROWS), version)


def test_a_mistaken_request_is_an_invalid_argument(client):
    nine = np.zeros((9, 4), np.int32)
    mistakes = [
        {"A": ROWS},
        {"A": ROWS, "C": ROWS},
        {"A": ROWS, "B": ROWS.astype(np.float32)},
        {"A": ROWS, "B": ROWS[:, :3]},
        {"A": ROWS, "B": ROWS[:1]},
        {"A": ROWS[0], "B": ROWS[0]},
        {"A": ROWS[:0], "B": ROWS[:0]},
        {"A": nine, "B": nine},
    ]
    for arrays in mistakes:
        with client.refusal(400, "INVALID_ARGUMENT"):
            client.infer("add_sub", client.inputs(**arrays))
    with client.refusal(400, "INVALID_ARGUMENT", "PRODUCT"):
        client.infer("add_sub", client.inputs(A=ROWS, B=ROWS), outputs=[client.output("PRODUCT")])
    short = client.inputs(A=ROWS, B=ROWS[:1])
    short[1].set_shape([2, 4])
    with client.refusal(400, "INVALID_ARGUMENT", "'B'"):
        client.infer("add_sub", short)


def test_a_models_error_keeps_its_code_and_message(client):
    statuses = {
        "raise": (500, "INTERNAL"),
        "error": (500, "INTERNAL"),
        "code:UNKNOWN": (400, "UNKNOWN"),
        "code:NOT_FOUND": (404, "NOT_FOUND"),
        "code:INVALID_ARG": (400, "INVALID_ARGUMENT"),
        "code:UNAVAILABLE": (503, "UNAVAILABLE"),
        "code:UNSUPPORTED": (501, "UNIMPLEMENTED"),
        "code:ALREADY_EXISTS": (400, "ALREADY_EXISTS"),
        "code:CANCELLED": (400, "CANCELLED"),
    }
    for mode, (http, grpc) in statuses.items():
        with client.refusal(http, grpc, "kaboom"):
            client.infer("faulty", client.inputs(MODE=text(mode)))
    assert client.infer("faulty", client.inputs(MODE=text("ok"))).as_numpy("RESULT") == [1]


def test_a_decoupled_model_needs_a_stream(client):
    with client.refusal(501, "UNIMPLEMENTED", "decoupled"):
        client.infer("streamer", client.inputs(text_input=text("a")))
