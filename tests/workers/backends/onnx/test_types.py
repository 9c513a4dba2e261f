"""ONNX tensors of unknown rank, optional outputs, sequences and maps; and options as in Triton."""

import json

import numpy as np
import onnx.parser
import pytest

from shoal.config.repository.source import read_source
from shoal.config.scheduling import BatchInput
from shoal.errors import Code, ShoalError
from shoal.ipc.shm.tensors import DTYPES
from shoal.testing import Model
from shoal.workers.backends.batch_inputs import shares
from shoal.workers.backends.casts import checked_cast
from tests.support.backends import Instance, write_model
from tests.support.configs import parameter
from tests.support.server import Server, tensor

NEGATE = "g (int32[N, 1] x) => (int32[N, 1] y) { y = Neg(x) }"
OPEN_RANK = "g (int32[] x) => (int32[] y) { y = Neg(x) }"
DETECTOR = "g (int32[N, 1] x) => (int64[F, 2] y) { z = NonZero(x) y = Transpose(z) }"
OPTIONAL = """g (int32[N, 1] x, optional(int32[N, 1]) w) => (int32[N, 1] y, optional(int32[N, 1]) v)
    { y = Neg(x) v = Identity(w) }"""
PAIR = "g (float[N, 2] x) => (seq(float[N, 2]) y) { n = Neg(x) y = SequenceConstruct(x, n) }"
ROWS = np.float32([[1, 2], [3, 4], [5, 6]])


def files(graph):
    header = '<ir_version: 9, opset_import: ["": 20, "ai.onnx.ml": 3]>'
    return {"1/model.onnx": onnx.parser.parse_model(f"{header} {graph}")}


def listed(dims):
    fields = f"data_type: TYPE_INT32 dims: {dims}"
    return f'input {{ name: "x" {fields} }} output {{ name: "y" {fields} }}'


@pytest.fixture
def load(tmp_path):
    return lambda graph, config="": Instance(write_model(tmp_path / "m", config, files(graph)))


@pytest.mark.parametrize(
    ("rows", "dims", "shape"), [(4, [1], (3, 1)), (0, [1], (1,)), (0, [2, -1], (2, 3))]
)
def test_the_configuration_gives_a_rank_that_the_file_leaves_open(load, rows, dims, shape):
    x = np.full(shape, 3, np.int32)
    y = load(OPEN_RANK, f"max_batch_size: {rows} {listed(dims)}").infer(x=x)["y"]
    assert y.tolist() == (-x).tolist()


def test_an_input_of_unknown_rank_is_not_taken_for_a_scalar(load):
    graph = "g (int32[] x) => (int64[R] y) { y = Shape(x) }"
    model = load(graph, 'input { name: "x" dims: [1] }')
    assert model.infer(x=np.int32([7]))["y"].tolist() == [1]
    with pytest.raises(ShoalError, match="does not say how many axes its input 'x' has"):
        load(graph)


def test_an_output_of_unknown_rank_is_completed_with_any_size(load):
    model = load(OPEN_RANK, 'input { name: "x" dims: [3] }')
    assert model.spec.outputs[0].dims == (-1,)


def test_a_written_zero_keeps_batching_off(load):
    model = load(DETECTOR, "max_batch_size: 0")
    assert (model.spec.max_batch_size, model.spec.batching) == (0, None)
    assert model.infer(x=np.int32([[0]]))["y"].shape == (0, 2)
    assert "batching_is_off" not in model.spec.config_json
    assert load(DETECTOR, "# max_batch_size: 0").spec.max_batch_size == 4


@pytest.mark.parametrize("key", ["max_batch_size", "maxBatchSize"])
def test_a_zero_in_a_load_request_counts_as_written_and_calls_for_new_workers(tmp_path, key):
    folder = write_model(tmp_path / "m", "", files(NEGATE))
    zero, silent = (
        read_source("m", folder, shown_as=folder, config_json=json.dumps(config))
        for config in ({key: 0}, {})
    )
    assert zero.config == silent.config | {"batching_is_off": True}
    assert zero.fingerprints != silent.fingerprints


@pytest.mark.parametrize(
    "config",
    [
        "optimization { graph { level: 3 } }",
        "optimization { graph { level: -2 } }",
        *(parameter("intra_op_thread_count", text) for text in ("-1", "-4", "", "+1", "1.0")),
        *(parameter(key, "") for key in ("execution_mode", "enable_mem_arena", "gpu_mem_limit")),
    ],
)
def test_options_are_read_as_triton_reads_them(load, config):
    model = load(NEGATE, config)
    options = model.backend._options
    assert (options.graph_level, options.intra_op_threads) == ("ORT_ENABLE_ALL", 1)
    assert model.infer(x=np.int32([[3]]))["y"].tolist() == [[-3]]


@pytest.mark.parametrize("config", ["", "max_batch_size: 0"])
def test_an_optional_output_is_sent_only_if_it_is_present(load, config):
    model, x = load(OPTIONAL, config), np.int32([[3]])
    assert [list(one.outputs) for one in model.execute({"x": x}, {"x": x})] == [["y"], ["y"]]
    assert model.infer(x=x, w=x + 1)["v"].tolist() == [[4]]


@pytest.mark.parametrize(
    ("key", "labels"), [("int64", "int64s = [7, -3]"), ("string", 'strings = ["b", "a"]')]
)
def test_a_zip_map_has_a_column_for_each_label_in_the_models_order(load, key, labels):
    model = load(f"""g (float[N, 2] x) => (seq(map({key}, float)) y)
        {{ y = ai.onnx.ml.ZipMap <classlabels_{labels}> (x) }}""")
    assert (model.spec.max_batch_size, model.spec.outputs[0].dims) == (4, (2,))
    first, second = model.execute({"x": ROWS[:1]}, {"x": ROWS[1:]})
    assert first.outputs["y"].tolist() + second.outputs["y"].tolist() == ROWS.tolist()
    assert model.infer(x=ROWS[:0])["y"].shape == (0, 2)


def test_a_sequence_of_like_tensors_is_one_tensor_and_is_not_batched(load):
    model = load(PAIR)
    assert (model.spec.max_batch_size, model.spec.outputs[0].dims) == (0, (-1, -1, 2))
    assert model.infer(x=ROWS)["y"].tolist() == [ROWS.tolist(), (-ROWS).tolist()]


@pytest.mark.parametrize("config", ["", 'output { name: "y" }'])
def test_a_sequence_is_never_split_as_if_its_tensors_were_rows(load, config):
    with pytest.raises(ShoalError, match="is a sequence"):
        load(PAIR, f"max_batch_size: 2 {config}")


def test_a_sequence_may_be_empty_and_one_of_unlike_tensors_is_an_error(tmp_path):
    graph = """g (float[N] x) => (seq(float[P]) y) <int64 size = {2}>
        { y = SplitToSequence(x, size) }"""
    with Model(write_model(tmp_path / "m", "", files(graph))) as model:
        assert model.infer({"x": [1, 2, 3, 4]})["y"].tolist() == [[1, 2], [3, 4]]
        assert model.infer({"x": np.float32([])})["y"].shape == (0, 0)
        with pytest.raises(ShoalError, match=r"'y' .* differ in shape, such as \[2\] and \[1\]"):
            model.infer({"x": [1, 2, 3]})


def test_a_model_whose_outputs_cannot_be_served_does_not_load(load):
    graph = """g (float[N] x, optional(seq(bfloat16[N])) w) => (optional(seq(bfloat16[N])) w) {}"""
    with pytest.raises(ShoalError, match="no output that can be served, not even 'w'"):
        load(graph)


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (70000, "FP32", "FP16"),
        (1e39, "FP64", "FP32"),
        (256, "INT32", "UINT8"),
        (-1, "INT32", "UINT32"),
        (2**63, "UINT64", "INT64"),
        (2**24 + 1, "INT32", "FP32"),
        (2**53 + 1, "INT64", "FP64"),
        (2**63 - 1, "INT64", "FP64"),
        (257, "INT32", "BF16"),
        (2, "INT8", "BOOL"),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused(value, source, target):
    def cast(*values):
        return checked_cast(np.array(values, DTYPES[source]), DTYPES[target], "x", Code.INTERNAL)

    assert cast(0, 1).tolist() == [0, 1]
    with pytest.raises(ShoalError, match=f"x has the value .*, which {target} cannot hold"):
        cast(0, value)


def test_a_count_that_an_fp32_batch_input_would_round_is_refused():
    counts = BatchInput(name="n", kind="BATCH_ELEMENT_COUNT", datatype="FP32", source="x")
    assert shares(counts, [{"x": np.broadcast_to(0, 2**25)}])[0].tolist() == [2**25]
    with pytest.raises(ShoalError, match="batch input 'n' has the value 16777217"):
        shares(counts, [{"x": np.broadcast_to(0, 2**24 + 1)}])


@pytest.mark.slow
def test_a_server_answers_for_each_of_them(tmp_path):
    models = {
        "open": (OPEN_RANK, f"max_batch_size: 4 {listed([1])}", 3, [-3]),
        "detector": (DETECTOR, "max_batch_size: 0", 0, []),
        "level": (NEGATE, "optimization { graph { level: 3 } }", 3, [-3]),
        "optional": (OPTIONAL, "", 3, [-3]),
    }
    for name, (graph, config, _, _) in models.items():
        write_model(tmp_path / name, config, files(graph))
    with Server(tmp_path) as server:
        for name, (_, _, x, y) in models.items():
            assert server.infer(name, tensor("x", "INT32", [1, 1], [x])).outputs == {"y": y}
