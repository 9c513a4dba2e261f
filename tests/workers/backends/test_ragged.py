"""Ragged inputs, `batch_input` and `batch_output`."""

import numpy as np
import pytest

from shoal.errors import ConfigError, ShoalError
from shoal.testing import Model
from shoal.workers.backends.joining import Joiner
from tests.support.backends import Instance, onnx_model, write_model

RAGGED = """max_batch_size: 8 dynamic_batching {}
input { name: "x" data_type: TYPE_FP32 dims: [-1, -1] allow_ragged_batch: true }
"""
SCATTERED = """output { name: "y" data_type: TYPE_FP32 dims: [-1, -1] }
batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }
"""
BATCH = [
    {"x": np.arange(6, dtype=np.float32).reshape(2, 3, 1)},
    {"x": np.zeros((1, 0, 5), np.float32)},
    {"x": np.float32([[[6, 7], [8, 9]]])},
]
SHARES = {
    "BATCH_ELEMENT_COUNT": [[6], [0], [4]],
    "BATCH_ACCUMULATED_ELEMENT_COUNT": [[6], [6], [10]],
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": [[0, 6], [6], [10]],
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": [[0] * 6, [], []],
    "BATCH_ITEM_SHAPE": [[[3, 1], [3, 1]], [[0, 5]], [[2, 2]]],
    "BATCH_ITEM_SHAPE_FLATTEN": [[3, 1, 3, 1], [0, 5], [2, 2]],
}


def batch_input(kind, datatype="INT32", name="b"):
    fields = f'target_name: "{name}" data_type: TYPE_{datatype} source_input: "x"'
    return f"batch_input {{ kind: {kind} {fields} }}"


@pytest.fixture
def load(tmp_path):
    def load(graph, config):
        return Instance(write_model(tmp_path / "m", config, {"1/model.onnx": onnx_model(graph)}))

    return load


@pytest.mark.parametrize("kind", SHARES)
@pytest.mark.parametrize(("datatype", "element"), [("INT32", "int32"), ("FP32", "float")])
def test_an_onnx_model_gets_one_flat_tensor_and_the_whole_batch_input(
    load, kind, datatype, element
):
    shape = "[R, 2]" if kind == "BATCH_ITEM_SHAPE" else "[R]"
    graph = f"g (float[N] x, {element}{shape} b) => (float[N] y) {{ y = Neg(x) }}"
    model = load(graph, RAGGED + SCATTERED + batch_input(kind, datatype))
    joined = Joiner(model.spec).join(BATCH)
    assert joined["x"].tolist() == list(range(10))
    assert joined["b"].tolist() == [item for share in SHARES[kind] for item in share]
    for batch in (BATCH, BATCH[:1], BATCH[1:2]):
        for inputs, response in zip(batch, model.execute(*batch), strict=True):
            np.testing.assert_array_equal(response.outputs["y"], -inputs["x"], strict=True)


@pytest.mark.parametrize("kind", SHARES)
def test_a_python_model_gets_each_requests_share(python_model, kind):
    body = """
        def initialize(self, args): self.seen = []
        def one(self, x, b):
            self.seen.append((x.shape, b.tolist()))
            return answer(y=x)
    """
    with Model(python_model(RAGGED + SCATTERED + batch_input(kind), body)) as model:
        model.infer_batch(BATCH)
        shapes = [inputs["x"].shape for inputs in BATCH]
        assert model.instance.seen == list(zip(shapes, SHARES[kind], strict=True))


def test_other_outputs_are_split_by_rows_and_auto_completion_lists_no_batch_input(load):
    graph = """g (float[N] x, int32[R, 2] b) => (float[N] y, int32[R, 2] shapes)
        { y = Neg(x) shapes = Identity(b) }"""
    config = RAGGED + SCATTERED.partition("\n")[2] + batch_input("BATCH_ITEM_SHAPE")
    model = load(graph, config)
    assert [(one.name, one.dims) for one in model.spec.outputs] == [("y", (-1,)), ("shapes", (2,))]
    model = load(
        graph, f'{config} output {{ name: "y" dims: [-1, -1] }} output {{ name: "shapes" }}'
    )
    shapes = [response.outputs["shapes"].tolist() for response in model.execute(*BATCH)]
    assert shapes == SHARES["BATCH_ITEM_SHAPE"]

    graph = "g (float[N, 2] x, int32[R] b) => (float[N, 2] y) { y = Neg(x) }"
    model = load(graph, batch_input("BATCH_ELEMENT_COUNT"))
    assert [tensor.name for tensor in model.spec.inputs] == ["x"]
    assert model.infer(x=np.float32([[1, 2]]))["y"].tolist() == [[-1, -2]]


def test_an_output_of_the_wrong_size_is_an_error_with_both_counts(load):
    model = load("g (float[N] x) => (float[M] y) { y = Concat<axis=0>(x, x) }", RAGGED + SCATTERED)
    with pytest.raises(ShoalError, match="output 'y' has 20 elements, but the batch needs 10 "):
        model.execute(*BATCH)


@pytest.mark.parametrize(
    ("inputs", "problem", "path"),
    [
        ("float[N, K] x, int32[R] b", "'x' is ragged", ("input", 0, "allow_ragged_batch")),
        ("float[N] x", "batch input 'b' is not in the model", ("batch_input", 0)),
        ("float[N] x, float[R] b", "is TYPE_INT32 in the configuration", ("batch_input", 0)),
        ("float[N] x, int32[R, 1] b", r"\[-1\], but the model has \[-1, 1\]", ("batch_input", 0)),
    ],
)
def test_the_model_must_take_them_as_they_come(load, inputs, problem, path):
    graph = f"g ({inputs}) => (float[] y) {{ y = Neg(x) }}"
    with pytest.raises(ConfigError, match=problem) as raised:
        load(graph, RAGGED + SCATTERED + batch_input("BATCH_ELEMENT_COUNT"))
    assert raised.value.field == path
