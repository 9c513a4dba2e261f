"""Inference as real clients send it: every datatype, mixed lengths, wrong sizes and NaN."""

import asyncio
import json
import math
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio

from shoal.config.datatypes import BYTES
from shoal.ipc.shm.tensors import DTYPES
from tests.support.clients.raw_http import JSON_LENGTH, binary_input, exchange, head, post
from tests.support.server import tensor, wait_for
from tests.support.servers.frontend_models import server_fixture

ODD_NAME = "modèle +1%"
server = server_fixture(
    ["echo", "pairs", "stats", ODD_NAME], "--http-header-forward-pattern=^x-|priority"
)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url) as client:
        yield client


def sample(datatype, count):
    if datatype == BYTES:
        return np.array([b"ab\0"[: index % 4] for index in range(count)], object)
    return (np.arange(count) % 101).astype(DTYPES[datatype])


def arguments(arrays, binary):
    """For the model `echo`. The datatypes in `binary` go and come back as binary."""
    inputs = [
        triton.InferInput(name, array.shape, name).set_data_from_numpy(array, name in binary)
        for name, array in arrays.items()
    ]
    outputs = [triton.InferRequestedOutput(f"out_{name}", name in binary) for name in arrays]
    return {"model_name": "echo", "inputs": inputs, "outputs": outputs}


def assert_echoed(result, arrays):
    for name, array in arrays.items():
        echoed = result.as_numpy(f"out_{name}")
        if name == BYTES:
            echoed = np.array([e.encode() if isinstance(e, str) else e for e in echoed], object)
        np.testing.assert_array_equal(echoed, array, strict=True)


@pytest.mark.parametrize("count", [0, 3, 2001])
@pytest.mark.parametrize("form", ["binary", "json", "mixed"])
def test_every_datatype_comes_back(client, form, count):
    binary = {"binary": DTYPES, "json": [], "mixed": list(DTYPES)[::2]}[form]
    # The client has no JSON form of BF16.
    arrays = {name: sample(name, count) for name in DTYPES if name != "BF16" or name in binary}
    assert_echoed(client.infer(**arguments(arrays, binary)), arrays)


@pytest.mark.parametrize("count", [75_001, 2_200_001], ids=["in the arena", "beyond its share"])
def test_a_large_tensor_after_an_odd_number_of_bytes_comes_back(client, count):
    arrays = {"UINT8": sample("UINT8", 3), "FP64": np.random.default_rng(1).random(count)}
    assert_echoed(client.infer(**arguments(arrays, arrays)), arrays)


@pytest.mark.parametrize("count", [3, 50_000])
@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression_works_both_ways(client, algorithm, count):
    arrays = {"FP32": sample("FP32", count), "INT8": sample("INT8", 5)}
    result = client.infer(
        **arguments(arrays, ["FP32"]),
        request_compression_algorithm=algorithm,
        response_compression_algorithm=algorithm,
    )
    assert_echoed(result, arrays)


def test_concurrent_asyncio_requests_each_get_their_own_values(server):
    async def echo(client, index):
        arrays = {"INT64": np.full(index * 1000, index), "UINT8": sample("UINT8", index)}
        assert_echoed(await client.infer(**arguments(arrays, list(arrays)[: index % 3])), arrays)

    async def main():
        async with triton_aio.InferenceServerClient(server.url) as client:
            await asyncio.gather(*(echo(client, index) for index in range(24)))

    asyncio.run(main())


@pytest.mark.parametrize("copies", [1, 500])
def test_nan_and_the_infinities_survive_json(client, copies):
    values = [math.nan, math.inf, 0.5, -math.inf] * copies
    arrays = {name: np.array(values, DTYPES[name]) for name in ("FP32", "FP64")}
    assert_echoed(client.infer(**arguments(arrays, [])), arrays)


def negate(server, values):
    return server.infer("pairs", tensor("x", "FP32", [1, len(values)], values)).outputs


def test_mixed_lengths_are_batched_by_length(server):
    rows = [list(range(start, start + length)) for start, length in enumerate([5, 7, 5, 7])]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda row: negate(server, row), rows))
    assert outputs == [{"y": [-value for value in row], "batch": [2]} for row in rows]


@pytest.mark.parametrize("sent", [3, 7])
def test_a_wrong_size_is_refused_and_its_batch_is_unharmed(server, sent):
    path = "/v2/models/pairs/infer"
    text = json.dumps({"inputs": [binary_input("x", "FP32", [1, 5], 4 * sent)]}).encode()
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(negate, server, [1, 2, 3, 4, 5])
        series = 'nv_inference_pending_request_count{model="pairs",version="1"}'
        wait_for(lambda: server.metrics()[series] == 1, "the first request to queue")
        as_json = server.infer("pairs", tensor("x", "FP32", [1, 5], [9] * sent))
        as_binary = server.post(path, text + bytes(4 * sent), {JSON_LENGTH: len(text)})
        assert negate(server, [6] * 5) == {"y": [-6] * 5, "batch": [2]}
        assert first.result() == {"y": [-1, -2, -3, -4, -5], "batch": [2]}
    assert (as_json.status, as_binary.status) == (400, 400)
    assert as_json.error == f"input 'x' has {sent} values, but its shape [1, 5] needs 5"
    assert as_binary.error == (
        f"input 'x' has {4 * sent} bytes of binary data, but FP32 [1, 5] needs 20"
    )


def test_matching_headers_reach_the_model_as_parameters(server):
    body = json.dumps({"inputs": [tensor("x", "INT32", [1], [0])], "parameters": {"own": 1}})
    fields = ["X-Trace_Id: a b ", "x-twice: 1", "x-twice: 2", "priority: u=1", "Other: no"]
    reply = exchange(server, post("/v2/models/stats/infer", body.encode(), *fields))
    parameters = json.loads(reply.outputs["y"][0])  # As in Triton, a name keeps its letter case.
    assert parameters == {"own": 1, "X-Trace_Id": "a b", "x-twice": "1, 2"}


@pytest.mark.parametrize("name", ["stats", ODD_NAME])
@pytest.mark.parametrize("version", ["", "/versions/1", "/versions/01"])
def test_a_model_with_an_odd_name_has_all_its_routes(server, name, version):
    model = quote(name) + version
    assert server.ready(model)
    assert server.get(f"/v2/models/{model}/config").json["name"] == name
    assert server.statistics(model)["name"] == name
    reply = server.infer(model, tensor("x", "INT32", [1], [0])).json
    assert (reply["model_name"], reply["model_version"]) == (name, "1")


@pytest.mark.parametrize(
    "model", ["", "..", "%00", "%ff", "a%2Fb", "Echo", "echo/versions/2", "echo/versions/-1"]
)
def test_a_path_that_names_no_model_is_404(server, model):
    reply = server.infer(model)
    assert (reply.status, list(reply.json)) == (404, ["error"])


@pytest.mark.parametrize("query", ["a=1", "a=%ff"])
def test_a_query_string_is_ignored(server, query):
    reply = exchange(server, head(f"/v2/models/echo?{query}", method="GET"))
    assert reply.json["name"] == "echo"


def test_each_port_serves_only_its_own_routes(server):
    assert server.get("/metrics").status == 404
    for method, path in [("POST", "/v2/models/echo/infer"), ("GET", "/v2/health/live")]:
        assert server.request(method, path, port=server.metrics_port).status == 404
    reply = server.request("GET", "/metrics", port=server.metrics_port)
    assert reply.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert f'\nnv_inference_count{{model="{ODD_NAME}",version="1"}} ' in reply.body.decode()
