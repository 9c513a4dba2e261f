"""How the ONNX backend runs a batch."""

from pathlib import Path

import numpy as np
import pytest

from shoal.errors import Code, ShoalError
from shoal.ipc.shm.tensors import DTYPES
from shoal.workers.backends.onnx.error_text import plain_message
from shoal.workers.backends.onnx.session import OnnxSession
from tests.support.backends import Instance, onnx_model, write_model

TWO_OUTPUTS = """g (float[N, K] x) => (float[N, K] negated, float[N, K] doubled)
    { negated = Neg(x) doubled = Add(x, x) }"""


def floats(values):
    return np.array(values, np.float32)


@pytest.fixture
def load(tmp_path):
    def load(graph, config=""):
        return Instance(write_model(tmp_path / "m", config, {"1/model.onnx": onnx_model(graph)}))

    return load


@pytest.fixture
def runs(monkeypatch):
    """The output names and the inputs of each run."""
    runs, run = [], OnnxSession.run

    def record(session, names, inputs):
        runs.append((list(names), inputs))
        return run(session, names, inputs)

    monkeypatch.setattr(OnnxSession, "run", record)
    return runs


def test_a_batch_is_one_run_and_each_request_gets_its_own_rows_and_outputs(load, runs):
    model = load(TWO_OUTPUTS)
    first, second = model.execute(
        model.request({"x": floats([[1], [2]])}, ["negated"]),
        model.request({"x": floats([[3]])}, ["doubled"]),
    )
    assert {name: it.tolist() for name, it in first.outputs.items()} == {"negated": [[-1], [-2]]}
    assert {name: it.tolist() for name, it in second.outputs.items()} == {"doubled": [[6]]}
    assert len(runs) == 1


def test_an_output_that_nobody_wants_is_not_fetched(load, runs):
    model = load(TWO_OUTPUTS)
    model.execute(model.request({"x": floats([[1]])}, ["doubled"]))
    assert runs[0][0] == ["doubled"]


@pytest.mark.parametrize(("offset", "is_shared"), [(0, True), (1, False)])
def test_a_lone_input_is_copied_only_if_it_is_unaligned(load, runs, offset, is_shared):
    x = np.ndarray((1, 2), np.float32, bytes(offset) + floats([1, 2]).tobytes(), offset)
    assert load(TWO_OUTPUTS).infer(x=x)["doubled"].tolist() == [[2, 4]]
    fed = runs[0][1]["x"]
    assert fed.flags.aligned
    assert np.shares_memory(fed, x) == is_shared


@pytest.mark.parametrize("shape", [(2, 3), (2, 0)])
@pytest.mark.parametrize(
    ("element", "datatype"),
    [
        *((name, name.upper()) for name in ("bool", "uint8", "uint16", "uint32", "uint64")),
        *((name, name.upper()) for name in ("int8", "int16", "int32", "int64")),
        ("float16", "FP16"),
        ("bfloat16", "BF16"),
        ("float", "FP32"),
        ("double", "FP64"),
    ],
)
def test_every_numeric_datatype_passes_through_even_when_empty(load, element, datatype, shape):
    model = load(f"g ({element}[N, K] x) => ({element}[N, K] y) {{ y = Identity(x) }}")
    x = np.arange(np.prod(shape)).reshape(shape).astype(DTYPES[datatype])
    assert model.spec.inputs[0].datatype == datatype
    for response in [*model.execute({"x": x}), *model.execute({"x": x}, {"x": x})]:
        y = response.outputs["y"]
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, shape, x.tobytes())


def test_bfloat16_mixes_with_other_datatypes(load):
    model = load("""g (bfloat16[N] a, float[N] b) => (float[N] wide, bfloat16[N] narrow)
        { wide = Cast <to = 1> (a) narrow = Cast <to = 16> (b) }""")
    inputs = {"a": np.array([1.5], DTYPES["BF16"]), "b": floats([2.5])}
    assert {name: it.tolist() for name, it in model.infer(**inputs).items()} == {
        "wide": [1.5],
        "narrow": [2.5],
    }
    assert model.execute(model.request(inputs, ["wide"]))[0].outputs["wide"].tolist() == [1.5]


def test_bfloat16_out_with_strings_in_is_refused_at_load(load):
    with pytest.raises(ShoalError, match="output 'y' is BF16"):
        load("g (string[N] s, bfloat16[N] x) => (bfloat16[N] y) { y = Identity(x) }")


def test_strings_are_decoded_and_bad_utf8_fails_its_own_request(load):
    model = load("g (string[N, K] s) => (string[N, K] twice) { twice = StringConcat(s, s) }")
    texts = ([["é".encode(), b"a\0"]], [[b"ok", b"\xff"]], [[b"", b"z"]])
    first, bad, last = model.execute(*({"s": np.array(text, object)} for text in texts))
    assert first.outputs["twice"].tolist() == [["éé", "a\0a\0"]]
    assert last.outputs["twice"].tolist() == [["", "zz"]]
    assert bad.code == Code.INVALID_ARG
    assert bad.message.startswith("input 's': element 1 is not UTF-8")
    assert model.execute({"s": np.array(texts[1], object)})[0].message == bad.message


def test_scalars_have_the_shape_one_for_clients(load):
    model = load("g (float x) => (float y, int64[K] shape) { y = Neg(x) shape = Shape(x) }")
    outputs = model.infer(x=floats([2]))
    assert (model.spec.inputs[0].dims, model.spec.outputs[0].dims) == ((1,), (1,))
    assert (outputs["y"].tolist(), outputs["shape"].tolist()) == ([-2], [])


def test_an_initializer_can_be_an_optional_input(load):
    graph = """g (float[2] x, float[2] scale) => (float[2] y) <float[2] scale = {10, 10}>
        { y = Mul(x, scale) }"""
    assert [tensor.name for tensor in load(graph).spec.inputs] == ["x"]
    model = load(graph, 'input [{ name: "x" }, { name: "scale" optional: true }]')
    assert model.infer(x=floats([1, 2]))["y"].tolist() == [10, 20]
    assert model.infer(x=floats([1, 2]), scale=floats([3, 4]))["y"].tolist() == [3, 8]


@pytest.mark.parametrize(("node", "rows"), [("Concat <axis = 0> (x, x)", 6), ("Unique(x)", 2)])
def test_an_output_with_the_wrong_number_of_rows_names_both_counts(load, node, rows):
    model = load(f"g (float[N] x) => (float[M] y) {{ y = {node} }}")
    with pytest.raises(ShoalError, match=f"output 'y' has {rows} rows, but the batch had 3"):
        model.execute({"x": floats([1, 2])}, {"x": floats([2])})


def test_an_index_out_of_range_is_the_clients_error(load):
    model = load("g (int64[N] i) => (float[N] y) <float[2] w = {1, 2}> { y = Gather(w, i) }")
    with pytest.raises(ShoalError, match=r"Gather node: .*out of data bounds, idx=5") as raised:
        model.infer(i=np.array([5]))
    assert raised.value.code == Code.INVALID_ARG


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Reshape(a, shape)", "Reshape node: The input tensor cannot be reshaped"),
        ("Add(a, b)", "Add node: Attempting to broadcast an axis"),
        ("MatMul(a, b)", "MatMul node: MatMul dimension mismatch"),
    ],
)
def test_a_failed_run_gives_its_cause_without_source_locations(load, node, cause):
    model = load(f"""g (float[N, K] a, float[N, L] b) => (float[N, M] y)
        <int64[2] shape = {{-1, 3}}> {{ y = {node} }}""")
    with pytest.raises(ShoalError) as raised:
        model.infer(a=floats([[1, 2]]), b=floats([[1, 2, 3]]))
    assert raised.value.message.startswith(f"ONNX Runtime failed: {cause}")


@pytest.mark.parametrize(
    "place",
    [
        "/src/a.cc:1 void ort::F(std::function<void(int)>) const [with T = int[2]; U = long]",
        "/src/a.h:1 ort::F(int)::<lambda(ort::G&)>",
        "/src/a.cc:1 bool ort::F::operator()(int) const x > 0 && (y) was false.",
        "a.cc:12 Compute",
    ],
)
def test_each_form_of_source_location_is_removed(place):
    error = Exception(f"[ONNXRuntimeError] : 1 : FAIL : {place} No file /models/m/1/w (really)\n")
    assert plain_message(error, Path("/models/m")) == "No file 1/w (really)"
