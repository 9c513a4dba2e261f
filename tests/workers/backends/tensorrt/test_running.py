"""Profiles, shape tensors, data-dependent outputs and CUDA graphs, on the fake TensorRT."""

import numpy as np
import pytest

from shoal.errors import Code, ConfigError, ShoalError
from tests.support.fakes.plans import doubler, finder, plan, resizer, tensor

SHORT_AND_LONG = [{"K": (1, 2, 8)}, {"N": (1, 1, 2), "K": (4, 32, 64)}]
BOTH = 'instance_group { profile: ["0", "1"] }'


def x(*shape, start=1):
    return {"x": np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)}


def check_doubled(model, *batch):
    for response, inputs in zip(model.execute(*batch), batch, strict=True):
        np.testing.assert_array_equal(response.outputs["y"], inputs["x"] * 2, strict=True)


def graphs(*specs):
    written = " ".join(f"graph_spec {{ {spec} }}" for spec in specs)
    return f"optimization {{ cuda {{ graphs: true {written} }} }}"


def sized(rows, length):
    return f'batch_size: {rows} input {{ key: "x" value {{ dim: {length} }} }}'


def test_a_batch_is_one_run_and_only_wanted_outputs_come_back(load, gpu, trt):
    model = load(plan(tensor("x", "NK"), tensor("y", "NK", "x * 2"), tensor("z", "NK", "-x")))
    first, second = model.execute(model.request(x(2, 1), ["z"]), model.request(x(1, 1), ["z"]))
    assert (first.outputs["z"].tolist(), second.outputs["z"].tolist()) == ([[-1], [-2]], [[-1]])
    assert trt._runs == [(0, {"x": (3, 1)})]
    assert [(kind, size) for kind, _, size, _ in gpu.copies] == [(1, 8), (1, 4), (2, 12)]


def test_each_batch_runs_in_the_nearest_profile_that_fits(load, trt):
    model = load(doubler(profiles=SHORT_AND_LONG), BOTH)
    for shape in [(1, 2), (1, 40), (1, 8), (2, 64), (8, 8)]:
        check_doubled(model, x(*shape))
    assert [profile for profile, _ in trt._runs] == [0, 1, 0, 1, 0]


def test_of_two_that_fit_the_one_tuned_for_it_wins(load, trt):
    model = load(doubler(profiles=[{"N": (1, 1, 8)}, {"N": (1, 8, 8)}]), BOTH)
    for rows in (2, 7):
        check_doubled(model, x(rows, 4))
    assert [profile for profile, _ in trt._runs] == [0, 1]


def test_a_batch_too_large_for_its_profile_runs_in_parts(load, trt):
    model = load(doubler(profiles=SHORT_AND_LONG), BOTH)
    check_doubled(model, *(x(1, 20, start=100 * index) for index in range(4)))
    assert trt._runs == [(1, {"x": (2, 20)})] * 2


def test_a_shape_that_fits_no_profile_is_told_the_ranges_and_harms_no_other(load):
    bad, good = load(doubler(profiles=SHORT_AND_LONG), BOTH).execute(x(3, 20), x(1, 20))
    assert bad.code == Code.INVALID_ARG
    assert bad.message == (
        "no optimisation profile fits: profile 0 takes input 'x' from [1, 1] to [8, 8], "
        "not [3, 20]; profile 1 takes input 'x' from [1, 4] to [2, 64], not [3, 20]"
    )
    assert good.outputs["y"].shape == (1, 20)


def test_only_the_first_profile_is_used_unless_others_are_named(load):
    with pytest.raises(ShoalError, match=r"fits: profile 0 [^;]*$"):
        load(doubler(profiles=SHORT_AND_LONG)).infer(**x(1, 20))


def test_shapes_that_disagree_are_the_requests_fault(load):
    model = load(plan(tensor("x", "NK"), tensor("w", "NK"), tensor("y", "NK", "x + w")))
    good = x(1, 2) | {"w": x(1, 2)["x"]}
    check_doubled(model, good)
    with pytest.raises(ShoalError, match=r"'w' \[1, 3\].*K must be equal") as raised:
        model.infer(**x(1, 2), w=x(1, 3)["x"])
    assert raised.value.code == Code.INVALID_ARG
    check_doubled(model, good)


def test_scalars_have_dims_of_one(client):
    model = client(plan(tensor("x", []), tensor("y", [], "x.item() + np.ndim(x)")))
    assert model.infer({"x": [3]})["y"].tolist() == [3]


def test_tensors_on_the_host_are_not_sent_to_the_gpu(load, gpu):
    model = load(plan(tensor("x", [2], host=True), tensor("y", [2], "x * 2", host=True)))
    check_doubled(model, x(2), x(2, start=7))
    assert gpu.copies == []


def test_a_fault_of_the_gpu_fails_the_batch_and_those_after_it(load):
    model = load(plan(tensor("x", "N", dtype="INT32"), tensor("y", "N", "np.ones(2)[x]")))
    for index in (5, 0):
        with pytest.raises(ShoalError, match="cudaErrorIllegalAddress"):
            model.infer(x=np.array([index], np.int32))


def test_a_failure_part_way_leaves_the_stream_idle_and_the_model_usable(load, gpu):
    model = load(doubler())
    gpu.free_bytes = 256  # For the input, but not for the output.
    with pytest.raises(ShoalError, match="GPU memory cannot be had"):
        model.infer(**x(1, 2))
    assert gpu.idle
    gpu.free_bytes = 256
    check_doubled(model, x(1, 2))


@pytest.mark.parametrize("host", [True, False])
def test_only_requests_with_equal_shape_tensors_share_a_run(client, trt, host):
    sizes = [[1, 2], [2, 1], [1, 2]]
    batch = [x(n, 2, start=10 * n) | {"size": size} for n, size in enumerate(sizes, 1)]
    results = client(resizer(host=host)).infer_batch(batch)
    for outputs, inputs in zip(results, batch, strict=True):
        assert outputs["y"].tolist() == inputs["x"].reshape(-1, *inputs["size"]).tolist()
        assert outputs["made"].tolist() == [inputs["size"]] * len(inputs["x"])
    assert [shapes["x"] for _, shapes in trt._runs] == [(4, 2), (2, 2)]


@pytest.mark.parametrize("size", [[3, 1], [2, 3, 1], [[3, 1], [3, 1]]])
def test_a_shape_tensor_may_leave_out_the_rows_or_count_them_or_have_them(client, size):
    assert client(resizer()).infer({"size": size} | x(2, 3))["y"].shape == (2, 3, 1)


@pytest.mark.parametrize(
    ("size", "problem"),
    [
        ([5, 1], r"from \[1, 1, 1\] to \[6, 4, 4\], not \[2, 5, 1\]"),
        ([-1, 1], r"not \[2, -1, 1\]"),
        ([1, 3, 1], "starts with 1, but the request has batch size 2"),
        ([[3, 1], [1, 3]], "rows of shape tensor 'size' must be equal"),
        ([[3, 1]], "has batch size 1"),
        ([1, 1, 1, 1], r"has shape \[4\]"),
    ],
)
def test_a_bad_shape_tensor_is_explained(client, size, problem):
    with pytest.raises(ShoalError, match=problem) as raised:
        client(resizer()).infer(x(2, 3) | {"size": size})
    assert raised.value.code == Code.INVALID_ARG


def test_without_batching_a_shape_tensor_is_passed_whole(client):
    model = client(resizer(), 'input [{ name: "x" }, { name: "size" dims: 3 }]')
    outputs = model.infer(x(2, 2) | {"size": [2, 1, 2]})
    assert (outputs["y"].shape, outputs["made"].tolist()) == ((2, 1, 2), [2, 1, 2])


UNBATCHED = 'input { name: "x" dims: -1 }'


def test_an_output_may_depend_on_values_for_its_size(load):
    batch = [np.array(one, np.float32) for one in ([0, 3, 0, 4], [0, 0, 0, 0], [1] * 4000, [7])]
    responses = load(finder(), UNBATCHED).execute(*({"x": one} for one in batch))
    for response, one in zip(responses, batch, strict=True):
        np.testing.assert_array_equal(response.outputs["found"], np.flatnonzero(one), strict=True)


def test_no_memory_for_such_an_output_is_said(load, gpu):
    model = load(finder(), UNBATCHED)
    gpu.free_bytes = 256
    with pytest.raises(ShoalError, match="GPU memory cannot be had"):
        model.infer(**x(4))


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ("dynamic_batching { preferred_batch_size: [3, 5] }", [1, 3, 5, 8]),
        ("sequence_batching { oldest { max_candidate_sequences: 8 } }", [1, 8]),
        ("sequence_batching { direct {} }", [1, 2, 3, 4, 6, 8]),
    ],
)
def test_default_graphs_have_tritons_sizes(load, gpu, trt, config, sizes):
    load(doubler(), graphs() + config)
    assert [shapes["x"] for _, shapes in trt._runs] == [(rows, 4) for rows in sizes]
    assert len(gpu.graphs) == len(sizes)


def test_a_model_without_batches_gets_one_graph(load, gpu):
    check_doubled(load(plan(tensor("x", [3]), tensor("y", [3], "x * 2")), graphs()), x(3), x(3))
    assert (len(gpu.graphs), gpu.calls.count("cudaGraphLaunch")) == (1, 2)


def test_graphs_outlast_batches_of_other_shapes(load, gpu, trt):
    model = load(doubler(profiles=SHORT_AND_LONG), graphs(sized(1, 2), sized(2, 40)) + BOTH)
    for start in (1, 50):
        trt._enqueues.clear()
        check_doubled(model, x(1, 2, start=start))
        check_doubled(model, x(1, 40, start=start), x(1, 40))
        assert trt._enqueues == []
        check_doubled(model, x(2, 64))
        check_doubled(model, x(8, 8))
        assert trt._enqueues == [1, 0]
    model.backend.finalize()
    assert (gpu.graphs, gpu.allocations, gpu.registered, gpu.streams) == ({}, {}, {}, {})


def test_a_short_batch_within_the_lower_bound_is_filled_with_zeros(load, trt):
    engine = plan(tensor("x", "NK"), tensor("y", "NK", "x * 0 + x.sum()"))
    model = load(engine, graphs(sized(4, 1) + " graph_lower_bound { batch_size: 2 }"))
    trt._runs.clear()
    for rows, total in [(4, 10), (2, 3), (3, 6), (1, 1)]:
        assert model.infer(**x(rows, 1))["y"].tolist() == [[total]] * rows
    assert [shapes["x"][0] for _, shapes in trt._runs] == [4, 4, 4, 1]


@pytest.mark.parametrize("failing", ["", "cudaGraphInstantiate", "cudaStreamBeginCapture"])
def test_a_failed_capture_costs_only_a_warning(load, gpu, caplog, failing):
    gpu.failures[failing] = "cudaErrorNotSupported"
    check_doubled(load(doubler(capturable=bool(failing)), graphs(sized(1, 2))), x(1, 2))
    assert "batches of x [1, 2] run without a CUDA graph" in caplog.text
    assert gpu.graphs == {}


def test_models_that_no_graph_can_serve_run_without(client, gpu, caplog):
    assert client(finder(), graphs() + UNBATCHED).infer(x(4))["found"].tolist() == [0, 1, 2, 3]
    assert "depends on the inputs' values" in caplog.text
    assert client(resizer(), graphs()).infer(x(1, 2) | {"size": [2, 1]})["y"].shape == (1, 2, 1)
    assert "would freeze the values of 'size'" in caplog.text
    assert "cudaStreamBeginCapture" not in gpu.calls


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        (sized(9, 2), "cannot have batch_size 9"),
        (sized(0, 2), "cannot have batch_size 0"),
        (sized(1, 65), "no optimisation profile fits"),
        (sized(1, [2, 2]), "no optimisation profile fits"),
        ("batch_size: 1", "needs a fixed shape for input 'x'"),
        (sized(1, 2).replace('"x"', '"w"'), "has no input 'w'"),
        (sized(2, 2) + " graph_lower_bound { batch_size: 3 }", "lower bound of 3"),
    ],
)
def test_a_wrong_graph_spec_stops_the_load(load, spec, problem):
    with pytest.raises(ConfigError, match=problem) as raised:
        load(doubler(), graphs(spec))
    assert raised.value.field[:4] == ("optimization", "cuda", "graph_spec", 0)
