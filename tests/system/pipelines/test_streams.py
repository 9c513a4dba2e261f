"""Response senders, decoupled models and rescheduling."""

import asyncio
import json

import numpy as np
import pytest

from tests.support.server import in_thread, wait_for
from tests.support.servers.action_models import load, unload
from tests.system.pipelines.models.scripted import (
    FINAL,
    LATER,
    RESCHEDULE,
    add,
    await_gate,
    call,
    count,
    crash,
    end_stream,
    in_background,
    note,
    pb_utils,
    response,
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
    ITERATIVE,
    EventStream,
    add_model,
    events,
    generate,
    infer_with,
    server_fixtures,
    wait_for_note,
    wait_until_memory_is_returned,
)

WARMUP = """model_warmup { name: "first" batch_size: 1
    inputs { key: "x" value { data_type: TYPE_INT32 dims: [1, 1] zero_data: true } } }"""
ABANDONED = "the model let go of the request without sending its last response"


def populate(root):
    add_model(root, "plain")
    add_model(root, "talker", DECOUPLED)
    add_model(root, "overlapping", DECOUPLED, ASYNC)
    add_model(root, "iterative", DECOUPLED + ITERATIVE)


running, server = server_fixtures(populate)


def pause_on_a_thread(request):
    def talk():
        send_y(request, this_model.version)
        wait_at("go")
        send_y(request, x_of(request), FINAL)

    in_background(talk)


def test_threads_answer_after_execute_has_returned_from_inputs_that_they_kept(server):
    streams = [EventStream(server, "talker", x, talker=pause_on_a_thread) for x in range(100, 120)]
    assert [next(stream) for stream in streams] == [1] * 20
    assert events(server, "talker", 3) == [0, 1, 2]  # This reuses their inputs' memory.
    note("go")
    for x, stream in enumerate(streams, 100):
        with stream:
            assert list(stream) == [x]


def test_several_threads_share_one_sender(server):
    def send_from_four_threads(request):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda y: send_y(request, y), range(3000)))
        end_stream(request)

    assert sorted(events(server, "talker", talker=send_from_four_threads)) == list(range(3000))


def test_a_model_that_is_not_decoupled_may_answer_later_through_a_sender(server):
    def defer(request):
        in_background(lambda: (wait_at("go"), send_y(request, x_of(request), FINAL)))
        note("deferred")
        return LATER

    deferred = in_thread(infer_with, server, "plain", 7, plain=defer)
    wait_for_note("deferred")
    assert infer_with(server, "plain", 1).outputs == {"y": [2]}
    note("go")
    assert deferred.result().outputs == {"y": [7]}


def test_a_model_that_is_not_decoupled_cannot_send_twice(server):
    def twice(request):
        send_y(request, 1)
        try:
            send_y(request, 2)
        except pb_utils.TritonModelException as error:
            note("error", str(error))
        return LATER

    assert infer_with(server, "plain", plain=twice).outputs == {"y": [1]}
    assert wait_for_note("error") == "a model that is not decoupled sends exactly one response"


def test_a_model_learns_that_its_client_has_hung_up(server):
    def await_cancel(request):
        sender = request.get_response_sender()
        sender.send(response(1))
        in_background(lambda: (until(sender.is_cancelled), end_stream(request), note("cancelled")))

    with EventStream(server, "talker", talker=await_cancel) as stream:
        assert next(stream) == 1
    assert wait_for_note("cancelled")


def test_a_dropped_sender_ends_its_stream_with_an_error(server):
    def forget(request):
        in_background(send_y, request, 1)

    assert events(server, "talker", talker=forget) == [1, ABANDONED]


def test_an_exception_ends_the_stream_after_what_was_sent(server):
    def fail(request):
        send_y(request, 1)
        raise ValueError("no good")

    async def fail_later(request):
        send_y(request, 1)
        await await_gate("go")
        raise ValueError("no good")

    note("go")
    assert events(server, "talker", talker=fail) == [1, "ValueError: no good"]
    assert events(server, "overlapping", overlapping=fail_later) == [1, "ValueError: no good"]


def test_async_executes_overlap_and_one_that_raises_fails_alone(server):
    async def divide(request):
        send_y(request, 0)
        await await_gate("go")
        send_y(request, 6 // x_of(request).item(), FINAL)

    with (
        EventStream(server, "overlapping", 0, overlapping=divide) as bad,
        EventStream(server, "overlapping", 2, overlapping=divide) as good,
    ):
        assert (next(bad), next(good)) == (0, 0)
        note("go")
        assert next(bad).startswith("ZeroDivisionError")
        assert list(good) == [3]


def test_an_overlapping_execute_may_await_a_call(server):
    async def relay(request):
        send_y(request, y_of(await call(request, "plain").async_exec()), FINAL)

    assert events(server, "overlapping", 4, overlapping=relay) == [5]


def test_a_crash_ends_every_open_stream_with_an_error(server):
    with EventStream(server, "talker", talker=pause_on_a_thread) as stream:
        assert next(stream) == 1
        assert generate(server, "talker", talker=crash).status == 500
        (error,) = stream
    assert error.startswith("the worker of model 'talker' version 1 exited")
    assert events(server, "talker", 2) == [0, 1]


def test_an_open_stream_outlasts_a_reload_and_an_unload(server):
    add_model(server.repository.root, "changing", DECOUPLED)
    load(server, "changing")
    with EventStream(server, "changing", 10, changing=pause_on_a_thread) as old:
        assert next(old) == 1
        add_model(server.repository.root, "changing", DECOUPLED, versions=(2,))
        assert load(server, "changing").status == 200
        with EventStream(server, "changing", 20, changing=pause_on_a_thread) as new:
            assert next(new) == 2
            unload(server, "changing")
            note("go")
            assert (list(old), list(new)) == ([10], [20])
    wait_for(lambda: len(server.workers()) == 4, "both workers to exit")


def count_down(request):
    left = vars(this_model).setdefault("left", {})
    key = request.correlation_id()
    left[key] = left.get(key, x_of(request).item()) - 1
    if left[key]:
        request.set_release_flags(RESCHEDULE)
        send_y(request, left[key])
    else:
        send_y(request, left.pop(key), FINAL)


@pytest.mark.parametrize("model", ["iterative", "talker"])
def test_a_rescheduled_request_comes_again_until_it_ends(server, model):
    assert events(server, model, 4, **{model: count_down}) == [3, 2, 1, 0]


def test_a_model_that_is_not_decoupled_reschedules_and_then_answers(server):
    def third_time(request):
        this_model.runs = getattr(this_model, "runs", 0) + 1
        if this_model.runs == 3:
            return add(request)
        request.set_release_flags(RESCHEDULE)
        return LATER

    assert infer_with(server, "plain", 5, plain=third_time).outputs == {"y": [6]}


def test_only_the_first_run_of_an_iterative_request_is_a_start(server):
    def tell_flags(request):
        send_y(request, request.flags(), 0 if request.flags() else FINAL)
        if request.flags():
            request.set_release_flags(RESCHEDULE)

    assert events(server, "iterative", iterative=tell_flags) == [1, 0]


def test_a_request_that_is_rescheduled_for_ever_shares_its_model_and_ends_on_hang_up(server):
    def cancellations():
        series = 'nv_inference_request_failure{model="iterative",reason="CANCELED",version="1"}'
        return server.metrics()[series]

    before = cancellations()
    with EventStream(server, "iterative", 10**9, iterative=count_down) as endless:
        next(endless)
        assert events(server, "iterative", 3, iterative=count_down) == [2, 1, 0]
    wait_for(lambda: cancellations() == before + 1, "the cancellation")


def test_an_overlapping_execute_is_told_that_it_cannot_reschedule(server):
    async def reschedule(request):
        request.set_release_flags(RESCHEDULE)

    assert "iterative_sequence" in generate(server, "overlapping", overlapping=reschedule).error


def test_warming_up_follows_a_stream_through_rescheduling_and_threads(server):
    code = """
        def count(request):
            this_model.runs = getattr(this_model, "runs", 0) + 1
            if this_model.runs < 3:
                request.set_release_flags(RESCHEDULE)
                send_y(request, 0)
            else:
                in_background(lambda: (note("runs", this_model.runs), end_stream(request)))
    """
    add_model(server.repository.root, "warm", DECOUPLED + ITERATIVE + WARMUP, code)
    reply = load(server, "warm")
    assert reply.status == 200, reply.error
    assert wait_for_note("runs") == 3
    unload(server, "warm")


def test_a_sender_that_is_dropped_while_warming_up_fails_the_load(server):
    add_model(server.repository.root, "cold", DECOUPLED + WARMUP, "def count(request): pass")
    assert ABANDONED in load(server, "cold").error


# Each response of these floods is 256 KiB, and x is their number.


def flood_on_a_thread(request):
    def flood():
        for index in range(x_of(request).item()):
            note("sent", index)
            send_y(request, np.full(1 << 16, index))
        end_stream(request)

    in_background(flood)


def test_a_slow_reader_holds_back_its_own_stream_and_loses_nothing(server):
    def read_slowly(request):
        answers = call(request, "talker", 40).exec(decoupled=True)
        wait_at("go")
        return [[y.max() for y in map(y_of, answers) if y is not None]]

    reader = in_thread(infer_with, server, "plain", plain=read_slowly, talker=flood_on_a_thread)
    wait_for(lambda: wait_for_note("sent") == 4, "a window of responses")
    assert events(server, "talker", 3000, talker=count) == list(range(3000))
    assert wait_for_note("sent") == 4
    note("go")
    assert reader.result().outputs == {"y": list(range(40))}


async def flood_on_the_loop(request):
    for index in range(x_of(request).item()):
        send_y(request, np.full(1 << 16, index))
        await await_gate("both open")
        await asyncio.sleep(0)
    end_stream(request)


def flood_through_one_thread(request):
    """Send for every request from one thread, in turns, as Triton's vLLM backend does."""

    def take_turns(turns):
        while turns:
            request, index = turns.pop(0)
            send_y(request, np.full(1 << 16, index))
            if index + 1 < x_of(request).item():
                turns.append((request, index + 1))
            else:
                end_stream(request)

    if first := vars(this_model).pop("first", None):
        in_background(take_turns, [(first, 0), (request, 0)])
    else:
        this_model.first = request


def read_the_second_stream_first(request):
    model = "overlapping" if "overlapping" in json.loads(request.parameters()) else "talker"
    first, second = (call(request, model, x).exec(decoupled=True) for x in (x_of(request), 60))
    next(second)
    note("both open")
    ends = [list(answers)[-1].error() for answers in (second, first)]
    note("errors", [error and error.message() for error in ends])
    return add(request)


SHARED_THREADS = [{"overlapping": flood_on_the_loop}, {"talker": flood_through_one_thread}]


@pytest.mark.parametrize("script", SHARED_THREADS, ids=["loop", "thread"])
def test_a_thread_that_serves_several_streams_runs_ahead_of_a_reader_who_pauses(server, script):
    infer_with(server, "plain", 20, plain=read_the_second_stream_first, **script)
    assert wait_for_note("errors") == [None, None]


@pytest.mark.parametrize("script", SHARED_THREADS, ids=["loop", "thread"])
def test_a_thread_that_serves_several_streams_drops_a_reader_who_is_far_behind(server, script):
    infer_with(server, "plain", 60, plain=read_the_second_stream_first, **script)
    assert wait_for_note("errors") == [
        None,
        "the stream was ended because nothing of it was read for 1 s",
    ]


def test_streams_leave_no_shared_memory_behind(server):
    with EventStream(server, "talker", 100, talker=flood_on_a_thread) as stream:
        next(stream)
    wait_until_memory_is_returned(server)
