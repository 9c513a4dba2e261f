"""The response cache, and the splitting of requests that exceed `max_batch_size`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton

from shoal.config.request_checks import MAX_BYTES_ELEMENTS, MAX_PIECES
from tests.support.backends import onnx_model, write_model
from tests.support.server import tensor
from tests.support.servers.action_models import load_all, option
from tests.system.pipelines.models.scripted import call, x_of, y_of
from tests.system.pipelines.scripted_models import (
    BATCHED,
    add_chain,
    add_model,
    as_parameters,
    server_fixtures,
    wait_until_memory_is_returned,
)

CACHED = "response_cache { enable: true }\n"
SPLIT = option("split_oversized", "true")
TEXT = BATCHED.replace("INT32", "STRING")
RESHAPED = """max_batch_size: 2
input { name: "x" data_type: TYPE_FP32 dims: [4] reshape { shape: [2, 2] } }
output { name: "y" data_type: TYPE_FP32 dims: [4] reshape { shape: [2, 2] } }
"""
PADDED = "dynamic_batching {}\n" + option("pad_inputs", "x=0") + option("trim_outputs", "y")
GRAPHS = {
    "twice": ("(string[N, K] x) => (string[N, K] y) { y = StringConcat(x, x) }", TEXT),
    "negate": ("(float[N, 2, 2] x) => (float[N, 2, 2] y) { y = Neg(x) }", RESHAPED),
    "padded": ("(int32[N, K] x) => (int32[N, K] y) { y = Neg(x) }", BATCHED + PADDED),
}


def limited(signature, rows):
    return signature.replace("max_batch_size: 4", f"max_batch_size: {rows}")


def populate(root):
    add_model(root, "plain", signature=BATCHED)
    add_model(root, "split", SPLIT, signature=limited(BATCHED, 3))
    add_model(root, "cached", CACHED + SPLIT, signature=BATCHED)
    for name, (graph, config) in GRAPHS.items():
        write_model(root / name, config + SPLIT, {"1/model.onnx": onnx_model(f"g {graph}")})
    add_chain(root, "steps", "split", "cached", "split", signature=limited(BATCHED, 64))
    add_chain(root, "whole", "plain", "split", signature=BATCHED + SPLIT)
    add_chain(root, "nested", "whole", "cached", signature=limited(BATCHED, 7) + SPLIT)
    add_chain(root, "kept", "plain", signature=BATCHED + CACHED)
    add_chain(root, "words", "twice", "twice", signature=limited(TEXT, 6) + SPLIT)
    wide = limited(TEXT, 1).replace("dims: -1", "dims: 2048") + SPLIT
    add_chain(root, "wide", "twice", signature=wide)


running, server = server_fixtures(
    populate,
    "--frontends=2",
    "--shm-budget=134217728",
    "--cache-config=local,size=1073741824",
    "--http-header-forward-pattern=^tenant$",
)


def infer(server, model, x, binary=True, output=None, **options):
    given = triton.InferInput("x", x.shape, triton.np_to_triton_dtype(x.dtype))
    given.set_data_from_numpy(x, binary)
    wanted = triton.InferRequestedOutput("y", binary, **output or {})
    with triton.InferenceServerClient(server.url) as client:
        return client.infer(model, [given], outputs=[wanted], **options).as_numpy("y")


def numbers(rows, length=2, first=0):
    return np.arange(first, first + rows * length, dtype=np.int32).reshape(rows, length)


class StatisticsSince:
    """Gives the growth of a model's statistics since this object was made."""

    def __init__(self, server, model):
        self._read = lambda: server.statistics(model)
        self._before = self._counts()

    def __getitem__(self, name):
        return self._counts()[name] - self._before[name]

    def _counts(self):
        found = self._read()
        return found | {name: one["count"] for name, one in found["inference_stats"].items()}


@pytest.mark.parametrize(
    ("model", "shape", "datatype", "error"),
    [
        ("plain", [5, 0], "INT32", "takes batch sizes from 1 to 4"),
        ("split", [3 * MAX_PIECES + 1, 0], "INT32", f"at most {MAX_PIECES} pieces"),
        ("wide", [MAX_PIECES, 2048], "BYTES", f"may multiply to {MAX_BYTES_ELEMENTS} at most"),
    ],
)
def test_too_many_rows_are_a_400(server, model, shape, datatype, error):
    reply = server.infer(model, tensor("x", datatype, shape, []))
    assert (reply.status, error in reply.error) == (400, True)


@pytest.mark.parametrize(("binary", "length"), [(False, 2), (False, 0), (True, 0), (True, 5000)])
@pytest.mark.parametrize(("model", "added"), {"split": 1, "steps": 3, "nested": 3}.items())
def test_an_oversized_request_is_split_run_and_rejoined(server, model, added, binary, length):
    counts, x = StatisticsSince(server, model), numbers(23, length)
    y = infer(server, model, x, binary)
    assert (y.shape, (y == x + added).all()) == (x.shape, True)
    assert (counts["success"], counts["inference_count"]) == (1, 23)
    assert counts["execution_count"] == {"split": 8, "steps": 1, "nested": 4}[model]


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(("model", "times"), [("twice", 2), ("words", 4)])
def test_strings_of_any_length_keep_their_rows(server, model, times, binary):
    x = np.array([["é" * (row % 5), str(row)] for row in range(19)], object)
    y = infer(server, model, x, binary)
    assert [one.decode() if binary else one for one in y.flat] == list((x * times).flat)


def test_reshape_and_classification_apply_to_the_whole(server):
    x = -np.eye(4, dtype=np.float32)[[2, 0, 3, 1, 2]]
    assert (infer(server, "negate", x) == -x).all()
    classes = infer(server, "negate", x, output={"class_count": 1})
    assert [one.split(b":")[1] for one in classes.flat] == [b"2", b"0", b"3", b"1", b"2"]


def test_pieces_share_length_buckets_with_other_requests(server):
    batch = [numbers(rows, 1 + rows % 7) for rows in range(1, 25)]
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda x: infer(server, "padded", x).tolist(), batch)
    assert list(answers) == [(-x).tolist() for x in batch]


def test_a_model_can_call_with_too_many_rows_and_is_answered_from_the_cache(server):
    def plain(request):
        x = x_of(request).reshape(-1, 1)
        return y_of(call(request, "cached", x).exec()).reshape(1, -1)

    counts, x = StatisticsSince(server, "cached"), numbers(1, 9)
    for _ in range(2):
        assert (
            infer(server, "plain", x, parameters=as_parameters({"plain": plain})) == x + 1
        ).all()
    assert (counts["execution_count"], counts["cache_hit"]) == (3, 1)


def test_a_failing_piece_fails_the_request_and_is_not_cached(server):
    def cached(request):
        assert 8 not in x_of(request), "not eight"
        return x_of(request)

    counts = StatisticsSince(server, "cached")
    x = tensor("x", "INT32", [40, 1], list(range(40)))
    for _ in range(2):
        reply = server.infer("cached", x, parameters=as_parameters({"cached": cached}))
        assert (reply.status, reply.error[:15]) == (500, "in rows 8 to 11")
    assert (counts["fail"], counts["cache_hit"], counts["execution_count"] <= 6) == (2, 0, True)


@pytest.mark.parametrize("length", [3, 100_000])  # A large body is received in shared memory.
@pytest.mark.parametrize("model", ["cached", "kept"])
def test_the_form_of_a_request_is_not_part_of_the_key(server, model, length):
    counts, x = StatisticsSince(server, model), numbers(1, length, first=100)
    forms = [
        {},
        {"binary": False},
        {"request_id": "r", "priority": 1, "timeout": 10**7},
        {"request_compression_algorithm": "gzip"},
        {"headers": {"other": "a"}},
    ]
    for form in forms:
        assert (infer(server, model, x, **form) == x + 1).all()
    assert (counts["cache_miss"], counts["cache_hit"], counts["success"]) == (1, 4, 5)
    x[0, -1] = 0
    assert (infer(server, model, x) == x + 1).all()


def test_parameters_forwarded_headers_and_shapes_are_part_of_the_key(server):
    counts, x = StatisticsSince(server, "cached"), numbers(2, first=200)
    forms = [{"parameters": {"p": value}} for value in (1, True, 1.0, "1")]
    forms += [{"headers": {"tenant": name}} for name in "ab"]
    for _ in range(2):
        for form in forms:
            infer(server, "cached", x, **form)
        for shape in [(1, 4), (4, 1)]:
            assert infer(server, "cached", x.reshape(shape)).shape == shape
    assert (counts["cache_miss"], counts["cache_hit"]) == (8, 8)


def test_generate_shares_entries_with_infer(server):
    counts = StatisticsSince(server, "cached")
    infer(server, "cached", np.int32([[300]]))
    assert server.post("/v2/models/cached/generate", {"x": 300}).json["y"] == 301
    assert counts["cache_hit"] == 1


def test_a_step_is_cached_between_steps_that_are_split(server):
    counts, x = StatisticsSince(server, "cached"), numbers(10, first=400)
    for given in (x, x, x[::-1]):
        assert (infer(server, "steps", given) == given + 3).all()
    assert (counts["cache_miss"], counts["cache_hit"]) == (2, 1)


def test_the_cache_has_at_most_a_quarter_of_the_budget(server):
    assert "the response cache is limited to 32" in server.log
    before = server.metrics()
    for first in range(10):
        infer(server, "cached", numbers(1, 1 << 20, first))
    after = server.metrics()
    assert (0.85 < after["nv_cache_util"] <= 1, after["nv_cache_num_entries"]) == (True, 7)
    for series in (
        "nv_cache_num_misses",
        'nv_cache_num_misses_per_model{model="cached",version="1"}',
    ):
        assert after[series] - before[series] == 10


@pytest.fixture
def restored_afterwards(server):
    """Undo the next test's changes to the models, which other tests share."""
    yield
    server.repository.remove("plain/2")
    load_all(server)


@pytest.mark.usefixtures("restored_afterwards")
def test_a_reload_of_a_step_invalidates_and_all_memory_comes_back(server):
    x = numbers(1, first=500)
    assert (infer(server, "kept", x) == x + 1).all()
    add_model(server.repository.root, "plain", signature=BATCHED, versions=(2,))
    assert server.post("/v2/repository/models/plain/load").status == 200
    assert (infer(server, "kept", x) == x + 2).all()
    assert server.post("/v2/repository/models/cached/unload").status == 200
    wait_until_memory_is_returned(server)
