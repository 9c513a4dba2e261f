"""Queue policies on a real server: timeouts, preferred sizes, priorities, resources and padding.

The steps of an ensemble inherit its request's priority and what is left of its timeout.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.backends import onnx_model, write_model
from tests.support.server import tensor, wait_for
from tests.support.servers.action_models import option, wait_until_queued
from tests.system.pipelines.models.scripted import note, noted, this_model, wait_at, x_of
from tests.system.pipelines.scripted_models import (
    BATCHED,
    add_chain,
    add_model,
    as_parameters,
    infer_with,
    row,
    server_fixtures,
    wait_for_note,
)

OVERRIDE = "default_queue_policy { allow_timeout_override: true }"
CLAIM = 'instance_group { rate_limiter { resources { name: "R" count: 1 } } }'
# The mean depends on the mask, and the running sum has a value for each position.
POOLING = """g (float[N, L] x, float[N, L] mask) => (float[N, 1] mean, float[N, L] sums)
    <int64[1] axes = {1}, int64 axis = {1}> {
    kept = Mul(x, mask) total = ReduceSum(kept, axes) count = ReduceSum(mask, axes)
    mean = Div(total, count) sums = CumSum(x, axis) }"""


def populate(root):
    timeout = "default_queue_policy { default_timeout_microseconds: 300000 }"
    add_model(root, "impatient", f"dynamic_batching {{ {timeout} }}")
    levels = "priority_levels: 2 default_priority_level: 2"
    add_model(root, "ranked", f"dynamic_batching {{ {levels} {OVERRIDE} }}")
    add_model(root, "first", CLAIM)
    add_model(root, "rival", CLAIM)
    add_chain(root, "chain", "first", "ranked")
    sizes = "preferred_batch_size: [4, 8] max_queue_delay_microseconds: 600000000"
    signature = BATCHED.replace("max_batch_size: 4", "max_batch_size: 16")
    add_model(root, "preferring", f"dynamic_batching {{ {sizes} }}", signature=signature)
    add_model(root, "sleeper", option("idle_unload_secs", 0.2))
    config = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 600000000 }"
    config += option("pad_inputs", "x=99,mask=0") + option("trim_outputs", "sums")
    write_model(root / "padded", config, {"1/model.onnx": onnx_model(POOLING)})


running, server = server_fixtures(populate, "--rate-limit=execution_count")


def hold(request):
    note("held")
    wait_at("gate")
    return x_of(request)


def tell(request):
    note("ran")
    return x_of(request)


@pytest.fixture
def send(server):
    """A function that sends a request from another thread, and returns a future of the reply."""
    with ThreadPoolExecutor(16) as threads:
        yield lambda model, **parameters: threads.submit(
            server.infer, model, row("x", 0), parameters=parameters
        )
        note("gate")


@contextmanager
def held(send, model, times=1):
    """Keep the model busy during the block, with `times` requests that wait at a gate."""
    replies = [send(model, **as_parameters({model: hold})) for _ in range(times)]
    wait_for_note("held")
    yield
    note("gate")
    assert {reply.result().status for reply in replies} == {200}


def test_a_request_is_refused_when_its_time_is_up_and_never_runs(server, send):
    with held(send, "impatient"):
        reply = infer_with(server, "impatient", impatient=tell)
        assert (reply.status, "Request timeout expired" in reply.error) == (503, True)
    assert infer_with(server, "impatient").status == 200
    assert not noted("ran")


def test_a_standing_backlog_leaves_in_preferred_sizes(server, send):
    def size(request):
        return [[this_model.batch_size]]

    with held(send, "preferring", 4):
        replies = [send("preferring", **as_parameters({"preferring": size})) for _ in range(12)]
        wait_until_queued(server, "preferring", 12)
    assert sorted(reply.result().outputs["y"] for reply in replies) == [[4]] * 4 + [[8]] * 8


def test_the_steps_of_an_urgent_request_pass_the_queue(server, send):
    def look(request):
        return [[noted("ran")]]

    with held(send, "ranked"):
        ordinary = send("ranked", **as_parameters({"ranked": look}))
        wait_until_queued(server, "ranked", 1)
        urgent = send("chain", priority=1, **as_parameters({"ranked": tell}))
        wait_until_queued(server, "ranked", 2)
    assert (urgent.result().status, ordinary.result().outputs) == (200, {"y": [1]})


def test_a_timeout_that_one_step_has_used_up_does_not_begin_again_at_the_next(server, send):
    def dawdle(request):
        time.sleep(request.timeout() / 1e6)
        return x_of(request)

    reply = send(
        "chain", timeout=50_000, **as_parameters({"first": dawdle, "ranked": tell})
    ).result()
    assert reply.status == 503
    assert "step 2 (model 'ranked'" in reply.error and not noted("ran")


def test_a_model_waits_for_the_resource_that_another_holds(server, send):
    with held(send, "rival"):
        reply = send("first", **as_parameters({"first": tell}))
        wait_until_queued(server, "first", 1)
        assert not noted("ran")
    assert reply.result().status == 200


def test_an_idle_model_has_no_process_but_is_ready_and_answers(server):
    assert server.workers("first")  # A model that does not sleep has its worker.
    for _ in range(2):
        wait_for(lambda: not server.workers("sleeper"), "the worker to stop")
        assert server.ready() and server.ready("sleeper")
        assert infer_with(server, "sleeper", 4).outputs == {"y": [5]}


def test_padded_requests_share_a_batch_and_get_what_they_would_alone(server):
    def infer(length):
        x = tensor("x", "FP32", [1, length], list(range(1, length + 1)))
        return server.infer("padded", x, tensor("mask", "FP32", [1, length], [1] * length)).outputs

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(infer, [1, 4, 2])) == [
            {"mean": [1], "sums": [1]},
            {"mean": [2.5], "sums": [1, 3, 6, 10]},
            {"mean": [1.5], "sums": [1, 3]},
        ]
    metrics, labels = server.metrics(), '{model="padded",version="1"}'
    assert metrics[f"nv_inference_exec_count{labels}"] == 1
    assert metrics[f"shoal_batching_given_positions_total{labels}"] == 7
    assert metrics[f"shoal_batching_padding_positions_total{labels}"] == 5
