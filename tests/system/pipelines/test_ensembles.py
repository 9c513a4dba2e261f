"""Ensembles, with real workers."""

import os

import numpy as np
import pytest

from tests.support.backends import onnx_model, write_model
from tests.support.server import in_thread, tensor
from tests.support.servers.action_models import BATCHES_OF_FOUR, load, wait_until_queued
from tests.system.pipelines.models.scripted import (
    add,
    crash,
    end_stream,
    note,
    noted,
    send_y,
    this_model,
    until,
    wait_at,
    x_of,
)
from tests.system.pipelines.scripted_models import (
    BATCHED,
    DECOUPLED,
    EventStream,
    X,
    Y,
    Z,
    add_chain,
    add_ensemble,
    add_model,
    as_parameters,
    events,
    infer_with,
    row,
    server_fixtures,
    step,
    successes,
    wait_for_note,
    wait_until_memory_is_returned,
)

NEGATE = onnx_model("negate (int32[N, M] x) => (int32[N, M] y) { y = Neg(x) }")


def populate(root):
    for name in "abc":
        add_model(root, name)
    add_model(root, "both", "version_policy { all {} }", versions=(1, 2))
    add_model(root, "fours", BATCHES_OF_FOUR, signature=BATCHED)
    add_model(root, "counter", DECOUPLED)
    write_model(root / "negate", f'backend: "onnxruntime"\n{X}{Y}', {"1/model.onnx": NEGATE})
    add_chain(root, "abc", "a", "b", "c")
    add_chain(root, "nested", "abc", "negate", "abc")
    add_chain(root, "a_fours", "a", "fours")
    add_chain(root, "counted", "a", "counter", "b", signature=X + Y + DECOUPLED)
    fork = [step("a", "x", "left"), step("b", "x", "right")]
    join = step("c", {"x": "left", "z": "right"}, "y")
    add_ensemble(root, "diamond", *fork, join, signature=X + Y + Y.replace('"y"', '"left"'))


running, server = server_fixtures(populate)


def deploy(server, name):
    reply = load(server, name)
    assert reply.status == 200, reply.error


def held(request):
    note(f"{this_model.name} began")
    wait_at("go")
    return add(request)


def test_branches_run_at_the_same_time(server):
    def meet(request):
        note(this_model.name)
        wait_at("a")
        wait_at("b")
        return add(request)

    assert infer_with(server, "diamond", 10, a=meet, b=meet).outputs == {"y": [23], "left": [11]}


def test_a_branch_does_not_see_what_another_writes_to_their_input(server):
    def scribble(request):
        x_of(request)[:] = 100
        note("written")
        return x_of(request)

    def read_afterwards(request):
        wait_at("written")
        return x_of(request)

    assert infer_with(server, "diamond", 5, a=scribble, b=read_afterwards).outputs["y"] == [106]


def test_only_the_steps_that_the_wanted_outputs_need_are_run(server):
    before = [successes(server, model) for model in "abc"]
    assert server.infer("diamond", row("x", 1), outputs=[{"name": "left"}]).outputs == {"left": [2]}
    assert [successes(server, model) for model in "abc"] == [before[0] + 1, *before[1:]]


def test_ensembles_nest_and_mix_backends(server):
    assert infer_with(server, "nested", 10).outputs == {"y": [-10]}


def test_a_step_runs_the_version_that_it_names_or_else_the_latest(server):
    for version, y in [(1, 1), (2, 2), (-1, 2)]:
        add_ensemble(server.repository.root, f"pinned{version}", step("both", "x", "y", version))
        deploy(server, f"pinned{version}")
        assert infer_with(server, f"pinned{version}").outputs == {"y": [y]}


def test_an_optional_input_may_be_left_out(server):
    steps = step("a", "x", "link"), step("b", {"x": "link", "z": "z"}, "y")
    add_ensemble(server.repository.root, "optional", *steps, signature=X + Z + Y)
    deploy(server, "optional")
    assert server.infer("optional", row("x", 1)).outputs == {"y": [3]}
    assert server.infer("optional", row("x", 1), row("z", 10)).outputs == {"y": [13]}


def test_a_step_batches_requests_from_ensembles_and_from_clients_together(server):
    def add_batch_size(request):
        return x_of(request) + 100 * this_model.batch_size

    models = ["a_fours", "a_fours", "a_fours", "fours"]
    calls = [
        in_thread(infer_with, server, one, 10 * x, fours=add_batch_size)
        for x, one in enumerate(models)
    ]
    assert [call.result().outputs["y"] for call in calls] == [[401], [411], [421], [430]]


def test_a_batching_ensemble_feeds_steps_that_do_not_batch(server):
    add_chain(server.repository.root, "batching", "a", "fours", "negate", signature=BATCHED)
    deploy(server, "batching")
    reply = server.infer("batching", tensor("x", "INT32", [4, 2], list(range(8))))
    assert reply.json["outputs"] == [tensor("y", "INT32", [4, 2], list(range(-2, -10, -1)))]


def test_an_ensemble_reshapes_its_inputs_and_outputs(server):
    reshaped = (X + Y).replace("[-1, -1]", "4 reshape { shape: [2, 2] }")
    add_chain(server.repository.root, "square", "a", signature=reshaped)
    deploy(server, "square")

    def transpose(request):
        return x_of(request).T

    x = tensor("x", "INT32", [4], [1, 2, 3, 4])
    reply = server.infer("square", x, parameters=as_parameters({"a": transpose}))
    assert reply.json["outputs"] == [tensor("y", "INT32", [4], [1, 3, 2, 4])]


def test_max_inflight_requests_keeps_requests_out_of_a_steps_queue(server):
    add_ensemble(
        server.repository.root, "narrow", "max_inflight_requests: 2\n", step("a", "x", "y")
    )
    deploy(server, "narrow")
    first = in_thread(infer_with, server, "narrow", 0, a=held)
    wait_for_note("a began")
    with EventStream(server, "narrow", 1) as second, EventStream(server, "narrow", 2) as third:
        assert infer_with(server, "b").outputs == {"y": [1]}  # By now the scheduler has both.
        wait_until_queued(server, "a", 1)
        note("go")
        assert (first.result().outputs["y"], *second, *third) == ([1], 2, 3)


def test_each_response_of_a_decoupled_step_goes_through_the_rest_in_order(server):
    assert events(server, "counted", 299) == list(range(1, 301))
    assert events(server, "counted", -1) == []


def test_a_response_leaves_the_ensemble_while_its_stream_is_still_open(server):
    def pause(request):
        send_y(request, 1)
        wait_at("go")
        send_y(request, 2)
        end_stream(request)

    with EventStream(server, "counted", counter=pause) as stream:
        assert next(stream) == 2
        note("go")
        assert list(stream) == [3]


def test_a_failure_below_a_stream_comes_after_the_responses_before_it(server):
    def refuse_two(request):
        return [[10 // (2 - x_of(request).item())]]

    *values, error = events(server, "counted", 9, b=refuse_two)
    assert values == [5, 10]
    assert "step 3 (model 'b' version 1): ZeroDivisionError" in error


def test_an_error_names_the_ensemble_the_step_and_the_cause_and_later_steps_do_not_run(server):
    def fail(request):
        raise ValueError("no good")

    before = successes(server, "c")
    reply = infer_with(server, "abc", b=fail)
    assert (reply.status, reply.error) == (
        500,
        "ensemble 'abc' version 1, step 2 (model 'b' version 1): ValueError: no good",
    )
    assert successes(server, "c") == before


def test_a_step_that_is_given_the_wrong_shape_is_named(server):
    def flatten(request):
        return x_of(request).ravel()

    error = infer_with(server, "abc", a=flatten).error
    assert error.startswith("ensemble 'abc' version 1, step 2 (model 'b' version 1): ")
    assert "'x'" in error and "[1]" in error


def test_a_crash_in_one_branch_answers_at_once_and_cancels_the_other(server):
    def await_cancel(request):
        note("a began")
        until(request.is_cancelled)
        note("cancelled")
        return add(request)

    def crash_later(request):
        wait_at("a began")
        crash(request)

    reply = infer_with(server, "diamond", a=await_cancel, b=crash_later)
    assert reply.status == 500
    assert "step 2 (model 'b' version 1): the worker of model 'b' version 1 exited" in reply.error
    assert wait_for_note("cancelled")
    assert infer_with(server, "diamond").outputs["y"] == [3]


def test_a_request_keeps_the_versions_that_it_started_with(server):
    add_model(server.repository.root, "moving")
    add_chain(server.repository.root, "follows", "a", "moving")
    deploy(server, "follows")
    early = in_thread(infer_with, server, "follows", a=held)
    wait_for_note("a began")
    add_model(server.repository.root, "moving", versions=(5,))
    deploy(server, "moving")
    assert infer_with(server, "moving").outputs == {"y": [5]}
    note("go")
    assert early.result().outputs == {"y": [2]}
    assert infer_with(server, "follows").outputs == {"y": [6]}


def test_no_request_fails_while_a_step_gains_a_version(server):
    def pid(request):
        return [[os.getpid()]]

    latest_two = "version_policy { latest { num_versions: 2 } }"
    add_model(server.repository.root, "growing", latest_two, versions=(1, 2))
    add_ensemble(server.repository.root, "on_two", step("growing", "x", "y", 2))
    deploy(server, "on_two")
    pids = set()

    def call_until(condition):
        while not condition():
            pids.update(infer_with(server, "on_two", growing=pid).outputs["y"])
            assert server.ready()

    call_until(lambda: pids)
    add_model(
        server.repository.root,
        "growing",
        latest_two,
        "note('loading'); wait_at('go')",
        versions=(3,),
    )
    loading = in_thread(load, server, "growing")
    call_until(lambda: noted("loading"))
    note("go")
    call_until(loading.done)
    assert infer_with(server, "growing").outputs == {"y": [3]}
    assert [*pids] == infer_with(server, "on_two", growing=pid).outputs["y"]


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([step("negat", "x", "y")], ["'negat'", "'negate'"]),
        ([step("a", "x", "y", 7)], ["'a'", "version 7"]),
        ([step("a", "x", "link"), step("b", "linc", "y")], ["'linc'", "'link'"]),
        ([step("a", {"xx": "x"}, "y")], ["'xx'", "'x'"]),
        ([step("a", "x", "link")], ["'y'"]),
        ([step("a", {"x": "x", "z": "y"}, "link"), step("b", "link", "y")], ["cycle"]),
        ([step("broken", "x", "y")], ["has itself as a step"]),
    ],
)
def test_a_mistake_in_the_graph_fails_the_load_and_is_named(server, steps, words):
    add_ensemble(server.repository.root, "broken", *steps)
    reply = load(server, "broken")
    assert reply.status == 400
    assert [word for word in words if word not in reply.error] == [], reply.error
    assert server.ready()


@pytest.mark.parametrize(("old", "new"), [("INT32", "INT64"), ("[-1, -1]", "[1, 2, 3]")])
def test_an_input_that_its_step_cannot_take_fails_the_load(server, old, new):
    add_chain(server.repository.root, "mismatched", "a", signature=X.replace(old, new) + Y)
    assert new in load(server, "mismatched").error


def test_intermediates_are_freed_after_successes_and_failures(server):
    def inflate(request):
        return np.ones((1, 1 << 20))

    def total(request):
        return [[x_of(request).sum()]]

    def fail(request):
        raise ValueError

    assert infer_with(server, "abc", a=inflate, c=total).outputs == {"y": [2 << 20]}
    assert infer_with(server, "diamond", a=inflate, b=inflate, c=fail).status == 500
    wait_until_memory_is_returned(server)
