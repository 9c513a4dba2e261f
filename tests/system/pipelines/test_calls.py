"""Calls from one model to another (BLS)."""

import asyncio
import json

import numpy as np
import pytest

from tests.support.server import in_thread
from tests.support.servers.action_models import instances, load, unload, wait_until_queued
from tests.system.pipelines.models.scripted import (
    add,
    call,
    crash,
    end_stream,
    in_background,
    note,
    pb_utils,
    send_y,
    this_model,
    until,
    wait_at,
    x_of,
    y_of,
)
from tests.system.pipelines.scripted_models import (
    ASYNC,
    DECOUPLED,
    add_chain,
    add_model,
    infer_with,
    server_fixtures,
    wait_for_note,
    wait_until_memory_is_returned,
)

TIMEOUTS = "dynamic_batching { default_queue_policy { allow_timeout_override: true } }"


def populate(root):
    add_model(root, "a")
    add_model(root, "b", TIMEOUTS)
    add_model(root, "pair", instances(2))
    add_model(root, "awaiting", code=ASYNC)
    add_model(root, "counter", DECOUPLED)
    add_chain(root, "b_then_a", "b", "a")


running, server = server_fixtures(populate)


def call_b(request):
    return y_of(call(request, "b").exec())


def held(request):
    note("began")
    wait_at("go")
    return add(request)


def endless(request):
    while not request.is_cancelled():
        send_y(request, np.zeros(1 << 14))
    note("cancelled")
    end_stream(request)


def test_a_call_returns_the_other_models_outputs(server):
    assert infer_with(server, "a", 1, a=call_b).outputs == {"y": [2]}


def test_a_call_that_cannot_be_made_returns_an_error(server):
    def try_each(request):
        calls = [
            call(request, "nobody"),
            call(request, "b", model_version=9),
            call(request, "b", [[[1]]]),
            call(request, "counter"),
        ]
        note("errors", [one.exec().error().message() for one in calls])
        return add(request)

    infer_with(server, "a", a=try_each)
    words = ["'nobody'", "version 9", "[1, 1, 1]", "decoupled=True"]
    for word, error in zip(words, wait_for_note("errors"), strict=True):
        assert word in error


def test_the_callees_error_code_and_response_parameters_reach_the_caller(server):
    def answer(request):
        if x_of(request).item():
            return pb_utils.InferenceResponse(parameters={"reason": "length"})
        error = pb_utils.TritonError("gone", pb_utils.TritonError.NOT_FOUND)
        return pb_utils.InferenceResponse(error=error)

    def ask_twice(request):
        note("parameters", json.loads(call(request, "b", 1).exec().parameters()))
        return call(request, "b", 0).exec()

    reply = infer_with(server, "a", a=ask_twice, b=answer)
    assert (reply.status, reply.error, wait_for_note("parameters")) == (
        404,
        "gone",
        {"reason": "length"},
    )


def test_awaited_calls_run_at_the_same_time(server):
    async def gather(request):
        answers = await asyncio.gather(*(call(request, one).async_exec() for one in "ab"))
        return sum(map(y_of, answers))

    def meet(request):
        note(this_model.name)
        wait_at("a")
        wait_at("b")
        return add(request)

    assert infer_with(server, "awaiting", 1, awaiting=gather, a=meet, b=meet).outputs == {"y": [4]}


@pytest.mark.parametrize("begun", [False, True])
def test_cancelling_an_awaited_call_cancels_its_request(server, begun):
    async def give_up(request):
        pending = call(request, "b").async_exec()
        wait_at("began")
        if x_of(request).item():
            await asyncio.sleep(0)
        pending.cancel()
        return add(request)

    def await_cancel(request):
        note("began")
        until(request.is_cancelled)
        note("cancelled")
        return add(request)

    assert (
        infer_with(server, "awaiting", int(begun), awaiting=give_up, b=await_cancel).status == 200
    )
    assert wait_for_note("cancelled")


def test_threads_each_get_the_answers_to_their_own_calls(server):
    def fan_out(request):
        from concurrent.futures import ThreadPoolExecutor

        def ask(x):
            return y_of(call(request, "pair", np.full(50 * x + 1, x)).exec()).max()

        with ThreadPoolExecutor(8) as pool:
            return [list(pool.map(ask, range(300)))]

    assert infer_with(server, "a", a=fan_out).outputs == {"y": list(range(1, 301))}


def test_a_thread_may_make_its_models_first_call_while_the_model_is_idle(server):
    def leave_a_thread(request):
        prepared = call(request, "b", 41)
        in_background(lambda: (wait_at("go"), note("y", y_of(prepared.exec()).item())))
        return add(request)

    add_model(server.repository.root, "fresh")
    load(server, "fresh")
    assert infer_with(server, "fresh", fresh=leave_a_thread).status == 200
    note("go")
    assert wait_for_note("y") == 42
    assert infer_with(server, "fresh").outputs == {"y": [1]}


def test_a_call_that_waits_past_its_timeout_fails(server):
    def impatient(request):
        return call(request, "b", timeout=1000).exec()

    busy = in_thread(infer_with, server, "b", b=held)
    wait_for_note("began")
    reply = infer_with(server, "a", a=impatient)
    note("go")
    assert reply.status == 503 and "timeout" in reply.error
    assert busy.result().status == 200


def test_an_iterator_gives_every_response_of_a_long_stream(server):
    def collect(request):
        values = map(y_of, call(request, "counter").exec(decoupled=True))
        return [[y.item() for y in values if y is not None]]

    assert infer_with(server, "a", 3000, a=collect).outputs == {"y": list(range(3000))}


def test_an_awaited_iterator_also_reads_a_model_that_is_not_decoupled(server):
    async def collect(request):
        return [[y_of(one).item() for one in await call(request, "b").async_exec(decoupled=True)]]

    assert infer_with(server, "awaiting", 6, awaiting=collect).outputs == {"y": [7]}


def test_a_cancelled_iterator_ends_with_an_error_and_stops_its_producer(server):
    def cancel(request):
        answers = call(request, "counter").exec(decoupled=True)
        next(answers)
        answers.cancel()
        return [[list(answers)[-1].error().code() == pb_utils.TritonError.CANCELLED]]

    assert infer_with(server, "a", a=cancel, counter=endless).outputs == {"y": [1]}
    assert wait_for_note("cancelled")


def test_a_dropped_iterator_stops_its_producer_while_execute_goes_on(server):
    def take_one(request):
        for _ in call(request, "counter").exec(decoupled=True):
            break
        wait_at("go")
        return add(request)

    caller = in_thread(infer_with, server, "a", a=take_one, counter=endless)
    try:
        assert wait_for_note("cancelled")
    finally:
        note("go")
    assert caller.result().status == 200


def test_a_callee_that_crashes_gives_its_caller_an_error(server):
    reply = infer_with(server, "a", a=call_b, b=crash)
    assert reply.status == 500 and "the worker of model 'b' version 1 exited" in reply.error
    assert infer_with(server, "a", a=call_b).outputs == {"y": [1]}


def test_a_caller_that_crashes_cancels_its_calls_and_their_inputs_stay_readable(server):
    def call_and_crash(request):
        in_background(call(request, "b", np.full(1 << 18, 3)).exec)
        wait_at("began")
        crash(request)

    def read_late(request):
        note("began")
        until(request.is_cancelled)
        note("total", int(x_of(request).sum()))
        return add(request)

    assert infer_with(server, "a", a=call_and_crash, b=read_late).status == 500
    assert wait_for_note("total") == 3 << 18


def recurse(request):
    x = x_of(request)
    return y_of(call(request, this_model.name, x - 1).exec()) + 1 if x.item() else x


def test_a_model_may_call_itself_as_deep_as_it_has_instances(server):
    assert infer_with(server, "pair", 1, pair=recurse).outputs == {"y": [1]}
    assert "deadlock" in infer_with(server, "pair", 2, pair=recurse).error
    assert "deadlock" in infer_with(server, "a", 1, a=recurse).error


def test_a_cycle_of_several_models_is_an_error(server):
    def call_a(request):
        return y_of(call(request, "a").exec())

    error = infer_with(server, "a", a=call_b, b=call_a).error
    assert "deadlock: every instance of model 'a' version 1" in error


def test_a_cycle_through_an_ensemble_is_an_error(server):
    def call_ensemble(request):
        return y_of(call(request, "b_then_a").exec())

    assert (
        "step 2 (model 'a' version 1): deadlock" in infer_with(server, "a", a=call_ensemble).error
    )


def test_of_two_requests_that_wait_for_each_others_model_only_one_fails(server):
    def cross(request):
        if not x_of(request).item():
            return add(request)
        note(this_model.name)
        wait_at("a")
        wait_at("b")
        return y_of(call(request, "b" if this_model.name == "a" else "a", 0).exec())

    calls = [in_thread(infer_with, server, model, 1, a=cross, b=cross) for model in "ab"]
    assert sorted(one.result().status for one in calls) == [200, 500]


def test_a_call_to_a_model_that_is_only_busy_waits_its_turn(server):
    def hold_the_first(request):
        if x_of(request).item():
            note("began")
            wait_at("go")
        return add(request)

    busy = in_thread(infer_with, server, "b", 1, b=hold_the_first)
    wait_for_note("began")
    caller = in_thread(infer_with, server, "a", a=call_b)
    wait_until_queued(server, "b", 1)
    assert "deadlock" in infer_with(server, "pair", 2, pair=recurse).error  # The check has run.
    note("go")
    assert (busy.result().outputs, caller.result().outputs) == ({"y": [2]}, {"y": [1]})


def test_a_model_loads_calls_and_unloads_another(server):
    def manage(request):
        before = pb_utils.is_model_ready("spare")
        pb_utils.load_model("spare")
        loaded = [pb_utils.is_model_ready("spare", version) for version in ("", "1", "2")]
        y = y_of(call(request, "spare", 6).exec()).item()
        pb_utils.unload_model("spare")
        return [[before, *loaded, y, pb_utils.is_model_ready("spare")]]

    add_model(server.repository.root, "spare")
    assert infer_with(server, "a", a=manage).outputs == {"y": [0, 1, 1, 0, 7, 0]}


def test_a_load_that_fails_raises_in_the_model(server):
    def load_nobody(request):
        pb_utils.load_model("nobody")

    error = infer_with(server, "a", a=load_nobody).error
    assert "nobody" in error and error.startswith("TritonModelException")


def test_a_model_loads_what_it_needs_while_it_initializes(server):
    code = """
        class TritonPythonModel(TritonPythonModel):
            def initialize(self, args):
                super().initialize(args)
                if not pb_utils.is_model_ready("needed"):
                    pb_utils.load_model("needed")

            def finalize(self):
                pb_utils.unload_model("needed")
                note("unloaded")
    """
    add_model(server.repository.root, "needed")
    add_model(server.repository.root, "needy", code=code)
    assert load(server, "needy").status == 200
    assert server.ready("needed")
    unload(server, "needy")
    assert wait_for_note("unloaded") and not server.ready("needed")


def test_large_tensors_go_both_ways_and_their_memory_is_returned(server):
    def send_much(request):
        x = np.arange(3 << 20)
        return [[np.array_equal(y_of(call(request, "b", x).exec())[0], x + 1)]]

    assert infer_with(server, "a", a=send_much).outputs == {"y": [1]}
    wait_until_memory_is_returned(server)
