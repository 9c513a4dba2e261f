"""ONNX models behind a real server, including outputs with the wrong rows and wrong dims."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton

from tests.support.backends import onnx_model, write_model
from tests.support.server import Server, tensor, wait_for

# A batch leaves only when it has three rows, so the tests choose which requests share one.
THREE_ROWS = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
NEGATE = "g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }"
NEGATE_CONFIG = """max_batch_size: 8
input {{ name: "x" data_type: TYPE_FP32 dims: {} }}
output {{ name: "y" data_type: TYPE_FP32 dims: [-1] }}
"""
MODELS = {
    "lookup": (
        """g (int64[N] i) => (float[N] y, string[N] word)
        <float[3] values = {10, 11, 12}, string[3] words = {"zero", "one", "two"}>
        { y = Gather(values, i) word = Gather(words, i) }""",
        THREE_ROWS,
    ),
    "halves": (
        "g (float16[N, K] a, bfloat16[N, K] b) => (float16[N, K] c, bfloat16[N, K] d)"
        "{ c = Identity(a) d = Identity(b) }",
        "",
    ),
    "twice": ("g (string[N, K] s) => (string[N, K] t) { t = StringConcat(s, s) }", ""),
    "more_rows": ("g (float[N] x) => (float[M] y) { y = Concat <axis = 0> (x, x) }", ""),
    "fewer_rows": ("g (float[N] x) => (float[M] y) { y = Unique(x) }", THREE_ROWS),
    "any_size": (NEGATE, NEGATE_CONFIG.format("[-1]")),
    "repeated": (NEGATE, NEGATE_CONFIG.format("[-1, 2]")),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    for name, (graph, config) in MODELS.items():
        write_model(repository / name, config, {"1/model.onnx": onnx_model(graph)})
    with Server(repository, "--exit-on-error=false", ready=False) as server:
        wait_for(lambda: all(map(server.ready, MODELS.keys() - {"repeated"})), "the models")
        yield server


def infer_together(server, model, name, datatype, *columns):
    def infer(column):
        return server.infer(model, tensor(name, datatype, [len(column), 1], column))

    with ThreadPoolExecutor(len(columns)) as threads:
        return list(threads.map(infer, columns))


def test_metadata_comes_from_the_model_file(server):
    metadata = server.get("/v2/models/lookup").json
    assert metadata["platform"] == "onnxruntime_onnx"
    assert metadata["inputs"] == [{"name": "i", "datatype": "INT64", "shape": [-1, 1]}]


def test_requests_share_one_run_and_get_their_own_rows(server):
    runs = server.statistics("lookup")["execution_count"]
    first, second = infer_together(server, "lookup", "i", "INT64", [2, 0], [1])
    assert first.outputs == {"y": [12, 10], "word": ["two", "zero"]}
    assert second.outputs == {"y": [11], "word": ["one"]}
    assert first.json["outputs"][0]["shape"] == [2, 1]
    assert server.statistics("lookup")["execution_count"] == runs + 1


def test_an_index_out_of_range_fails_only_its_own_request(server):
    first, bad, last = infer_together(server, "lookup", "i", "INT64", [0], [9], [2])
    assert (first.outputs["y"], last.outputs["y"]) == ([10], [12])
    assert bad.status == 400
    assert "out of data bounds, idx=9" in bad.error


@pytest.mark.parametrize("values", [[1.5, -2], []])
def test_half_precision_and_empty_tensors_pass_through(server, values):
    shape = [1, len(values)]
    reply = server.infer(
        "halves", tensor("a", "FP16", shape, values), tensor("b", "BF16", shape, values)
    )
    assert reply.outputs == {"c": values, "d": values}
    assert [output["shape"] for output in reply.json["outputs"]] == [shape, shape]


def test_strings_keep_their_bytes_and_must_be_utf8(server):
    def twice(element):
        text = triton.InferInput("s", [1, 1], "BYTES")
        text.set_data_from_numpy(np.array([[element]], object))
        with triton.InferenceServerClient(server.url) as client:
            return client.infer("twice", [text]).as_numpy("t").item()

    assert twice("é\0".encode()) == "é\0é\0".encode()
    with pytest.raises(triton.InferenceServerException, match=r"\[400\].*element 0 is not UTF-8"):
        twice(b"\xff")


def test_an_output_with_more_rows_is_an_error_and_is_not_cut(server):
    reply = server.infer("more_rows", tensor("x", "FP32", [2, 1], [1, 2]))
    assert reply.status == 500
    assert "output 'y' has 4 rows, but the batch had 2" in reply.error


def test_an_output_with_fewer_rows_gives_nobody_the_rows_of_another(server):
    short, other = infer_together(server, "fewer_rows", "x", "FP32", [5, 5], [7])
    assert short.status == 500
    assert "output 'y' has 1 row, but the batch had 2" in short.error
    assert other.outputs == {"y": [7]}


def test_any_size_on_a_fixed_axis_loads_and_refuses_other_sizes(server):
    assert server.infer("any_size", tensor("x", "FP32", [1, 2], [1, 2])).outputs == {"y": [-1, -2]}
    wrong = server.infer("any_size", tensor("x", "FP32", [1, 3], [1, 2, 3]))
    assert wrong.status == 400
    assert "'x'" in wrong.error


def test_a_repeated_batch_dimension_names_line_axis_and_hint(server):
    server.wait_for_log(r"repeated/config\.pbtxt:2:\d+: input 'x' repeats the batch .* axis 0")
    server.wait_for_log(r"write dims: \[2\], or set max_batch_size: 0")
    assert not server.ready("repeated")
