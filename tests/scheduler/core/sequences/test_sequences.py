"""How sequences get slots, form batches and wait."""

import sys

import pytest

from shoal.config.request_checks import RequestChecker
from shoal.config.scheduling import Batching
from shoal.errors import Code, ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone
from shoal.ipc.messages.inference import Cancel, Reply, TensorRef
from tests.support.core.rig import FRONTEND
from tests.support.core.sequence_rig import IDLE_NS, STATE, SequenceRig, declared, id_control, model
from tests.support.core.sources import MS, SECOND, ensemble, source, step

BAD = "INVALID_ARG"


@pytest.mark.parametrize(
    ("traits", "words", "batches"),
    [
        ({}, "<a a a>", [[1], [2], [3]]),
        ({}, "<a <b b a", [[1, 2], [4, 3]]),
        ({}, "<a <b <c a> c", [[1, 2], [4], [3], [5]]),
        ({}, "<a <b <c <a", [[1, 2], [4]]),
        ({"slots": 1}, "<a> <b> <a>", [[1], [3], [2]]),
        ({"instances": 2}, "<a <b <c <d", [[1, 3], [2, 4]]),
        ({"direct": False}, "<a a a <b b", [[1, 4], [2, 5], [3]]),
        ({"direct": False}, "<a <b <c b>", [[1, 2], [4], [3]]),
        ({"direct": False, "slots": 9, "max_batch_size": 2}, "<a <b <c a", [[1, 2], [3, 4]]),
        ({"direct": False, "slots": 9, "batching": Batching((2,))}, "<a <b <c", [[1, 2], [3]]),
        ({"direct": False, "max_batch_size": 0}, "<a <b", [[1], [2]]),
    ],
)
def test_a_batch_has_one_request_each_of_sequences_with_slots(traits, words, batches):
    rig = SequenceRig(model(**traits))
    rig.say(words)
    rig.finish_all()
    assert rig.batches == batches
    rig.assert_nothing_is_left()


def test_a_sequence_keeps_its_slot_and_a_new_one_takes_the_lowest_that_is_free():
    rig = SequenceRig(model(slots=4))
    rig.play("<a <b <c <d c> a>")
    rig.say("d <e <f")
    assert [(one.details.correlation_id, one.slot) for one in rig.batch] == [
        ("e", 0),
        ("f", 2),
        ("d", 3),
    ]


@pytest.mark.parametrize("direct", [True, False])
def test_sequences_spread_over_instances_and_stay_there(direct):
    rig = SequenceRig(model(instances=2, direct=direct))
    assert rig.play("<a <b b b a <c b> <d") == [1, 2, 2, 2, 1, 1, 2, 2]


@pytest.mark.parametrize("direct", [True, False])
def test_a_batch_waits_to_fill_for_at_most_the_delay(direct):
    rig = SequenceRig(model(slots=4, direct=direct, batching=Batching((2,), 5 * MS)))
    rig.say("<a")
    rig.wait(5 * MS - 1)
    assert rig.batches == []
    rig.wait(1)
    rig.finish()
    rig.say("a")
    rig.say("<b")
    assert rig.batches == [[1], [2, 3]]


@pytest.mark.parametrize("direct", [True, False])
def test_other_shapes_of_input_or_state_take_turns(direct):
    rig = SequenceRig(model(direct=direct, states=STATE))
    rig.say("<a")
    rig.say("a a")
    rig.say("<b b", x=2)
    rig.finish_all()
    rig.say("a")
    rig.carry(size_bytes=3)
    rig.say("b a")
    rig.finish_all()
    assert rig.batches == [[1], [4], [2], [5], [3], [6], [7], [8]]


def test_preserve_ordering_follows_the_order_of_dispatch():
    batching = Batching((8,), preserve_ordering=True)
    rig = SequenceRig(model(slots=1, instances=2, direct=False, batching=batching))
    rig.say("<a <b <c b>")
    rig.finish(2)
    rig.finish(2)
    assert not rig.replies
    rig.finish_all()
    assert list(rig.replies) == [1, 2, 4, 3]
    rig.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("datatype", "words", "outcomes"),
    [
        (None, "<7 <a 7 a", [1, 1, 1, 1]),
        (None, "<0 0 <", [BAD] * 3),
        (None, "a a> <a a> a", [BAD, BAD, 1, 1, BAD]),
        (None, "<a> a", [1, BAD]),
        (None, f"<{'a' * 1024} <{'a' * 1025}", [1, BAD]),
        ("UINT64", "<7 <a", [1, BAD]),
        ("BYTES", "<7 <a", [BAD, 1]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_request_needs_an_open_sequence_and_an_id_that_the_model_takes(datatype, words, outcomes):
    rig = SequenceRig(model(controls=id_control(datatype) if datatype else ()))
    assert rig.play(words) == outcomes
    rig.assert_nothing_is_left()


def test_a_request_of_two_rows_is_not_admitted():
    with pytest.raises(ShoalError, match="batch size 1, and input 'x' has 2"):
        RequestChecker(declared()).check_inputs([TensorRef("x", "UINT8", (2, 1), 0, 0, 2)])


def test_cancelling_a_queued_request_cancels_those_behind_it():
    rig = SequenceRig(model())
    rig.say("<a a a a")
    rig.cancel(2)
    rig.finish_all()
    assert rig.results == {1: "ok", 2: "CANCELLED", 3: "CANCELLED", 4: "CANCELLED"}


def test_a_running_request_that_the_model_gives_up_after_a_cancel_aborts_its_sequence():
    rig = SequenceRig(model())
    rig.say("<a a")
    rig.cancel(1)
    rig.finish(failing={1})
    assert (rig.batches, rig.results[2]) == ([[1]], "CANCELLED")


@pytest.mark.parametrize(("raised", "result"), [(True, BAD), (False, "ok")])
def test_a_sequence_outlasts_an_error_that_the_model_returns_but_no_exception(raised, result):
    rig = SequenceRig(model())
    rig.say("<a a")
    rig.finish(raised=raised, failing={1})
    rig.finish_all()
    assert rig.results == {1: "INTERNAL", 2: result}


def test_after_a_batch_of_sequences_fails_their_new_starts_run_singly():
    rig = SequenceRig(model())
    rig.say("<a <b")
    rig.finish(raised=True)
    rig.say("<a <b")
    rig.finish_all()
    assert rig.batches == [[1, 2], [3], [4]]


def test_idle_time_counts_from_the_last_response():
    rig = SequenceRig(model(slots=1))
    rig.say("<a <b")
    rig.wait(3 * IDLE_NS)
    rig.finish()
    rig.wait(IDLE_NS - 1)
    assert rig.play("a") == [1]
    rig.wait(IDLE_NS)
    assert rig.batches[-1] == [2]
    assert "idle for 10000000 microseconds" in rig.error(rig.say("a"))
    rig.assert_nothing_is_left()


@pytest.mark.parametrize(("timeout_us", "target_ns"), [(5000, 0), (0, 5 * MS), (9000, 5 * MS)])
def test_only_the_wait_for_a_slot_is_limited(timeout_us, target_ns):
    rig = SequenceRig(model(slots=1, options={"latency_target_ns": target_ns}))
    rig.say("<a a <b b", timeout_us)
    rig.wait(5 * MS - 1)
    assert not rig.results
    rig.wait(1)
    assert rig.results == {3: "UNAVAILABLE", 4: BAD}
    assert "for a sequence slot" in rig.error(rig.say("b"))
    rig.assert_nothing_is_left()
    assert rig.results[2] == "ok"


def test_a_request_whose_time_is_up_still_takes_a_free_slot():
    rig = SequenceRig(source("first"), model(), ensemble("e", step("first", y="t"), step("m", "t")))
    rig.say("<a", timeout_us=1, model="e")
    rig.wait(MS)
    rig.answer("first")
    assert rig.running == [("m", 1)]


@pytest.mark.parametrize("limit", [{"queue_requests": 2}, {"queue_bytes": 2}])
def test_a_full_queue_still_takes_the_next_request_of_a_sequence_with_a_slot(limit):
    rig = SequenceRig(model(slots=1), **limit)
    assert rig.play("<a <b <c <d a a>") == [1, "waits", "waits", "UNAVAILABLE", 1, 1]
    rig.assert_nothing_is_left()


def test_no_request_runs_past_one_that_a_full_queue_refused():
    rig = SequenceRig(model(), queue_requests=2)
    rig.say("<a a a")
    rig.finish_all()
    assert rig.results == {1: "ok", 2: "ok", 3: "UNAVAILABLE"}
    assert "queue is full" in rig.error(rig.say("a"))
    rig.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("words", "cancelled", "ran", "goes_on"),
    [
        ("a a a", 2, [1], False),
        ("a a a", 3, [1, 2], False),
        ("a a <a a", 2, [1, 4, 5], True),
        ("a <a a", 3, [1, 2], False),
        ("a a", 1, [1, 2, 3], True),
    ],
)
def test_a_cancel_in_the_queue_aborts_the_sequence_up_to_a_restart(words, cancelled, ran, goes_on):
    rig = SequenceRig(model())
    rig.say("<a")
    rig.say(words)
    rig.cancel(cancelled)
    rig.finish_all()
    assert list(rig.ran) == ran
    later = rig.say("a")
    assert later in rig.ran if goes_on else "was cancelled" in rig.error(later)
    rig.assert_nothing_is_left()


def test_an_ensemble_passes_its_sequence_to_its_steps():
    rig = SequenceRig(model(instances=2), ensemble("e", step("m")))
    for word, peer in [("<a", 1), ("<b", 2), ("b>", 2), ("a", 1)]:
        rig.say(word, model="e")
        assert rig.worker("m").peer == peer
        rig.answer("m")
    assert set(rig.results.values()) == {"ok"}
    assert "no open sequence 'b'" in rig.error(rig.say("b", model="e"))
    rig.assert_nothing_is_left()


def test_a_models_calls_share_sequences_with_clients():
    rig = SequenceRig(model(), source("caller"))
    rig.play("<a")
    number = rig.call_with("a>")
    rig.finish_all()
    assert rig.returned[number].failure is None
    assert "no open sequence" in rig.returned[rig.call_with("a")].failure.message
    rig.assert_nothing_is_left()


MANY = 100_000


def many_waiting_sequences(size, slots=1):
    rig = SequenceRig(model(slots=slots, direct=False), queue_requests=2 * MANY)
    rig.say(" ".join(f"<{number}" for number in range(1, size + 1)))
    rig.finish_all()
    return rig, lambda: (rig.say("1"), rig.finish())


def many_with_slots(size):
    return many_waiting_sequences(size, slots=size)


def many_after_a_reload(size):
    rig, _ = many_waiting_sequences(size)
    old = rig.models["m"]
    rig.reload(model(versions={1: "b"}, max_batch_size=4))
    rig.models["m"] = old
    return rig, lambda: (rig.say("1"), rig.finish())


def one_long_sequence(size):
    rig = SequenceRig(model(), queue_requests=2 * MANY)
    rig.say("<a> " * size)
    return rig, lambda: (rig.tell(FRONTEND, Cancel(size // 2)), rig.finish())


@pytest.mark.parametrize(
    "scenario", [many_waiting_sequences, many_with_slots, many_after_a_reload, one_long_sequence]
)
def test_a_request_costs_no_more_when_thousands_wait(scenario):
    """Counts lines of Python, which unlike time are the same on every run."""

    def lines(size):
        _, act = scenario(size)
        seen, before = [], sys.gettrace()

        def trace(frame, event, argument):
            seen.append(event)
            return trace

        sys.settrace(trace)
        try:
            act()
        finally:
            sys.settrace(before)
        return len(seen)

    assert lines(MANY // 20) <= 1.1 * lines(16)


def test_two_open_sequences_never_look_alike_to_a_32_bit_control():
    rig = SequenceRig(model(controls=id_control("INT32")))
    alike = 2**32 + 1
    assert rig.play(f"<1 <{alike} 1> <{alike}") == [1, BAD, 1, 1]


def test_a_request_whose_response_finds_no_memory_aborts_its_sequence():
    rig = SequenceRig(model())
    rig.say("<a a")
    rig.workers[1].batch = []
    rig.tell(1, BatchDone([Reply(1, [], 1, Failure("shared memory is full", Code.UNAVAILABLE))]))
    assert (rig.batches, rig.results[2]) == ([[1]], BAD)


def test_a_request_whose_stream_stands_still_aborts_its_sequence():
    rig = SequenceRig(model(decoupled=True, states=STATE, options={"execution_timeout_ns": SECOND}))
    rig.say("<a a")
    rig.defer()
    rig.wait(SECOND)
    assert (rig.batches, rig.results) == ([[1]], {1: "INTERNAL", 2: BAD})


def test_a_cancelled_stream_leaves_no_state_and_so_aborts_its_sequence():
    rig = SequenceRig(model(decoupled=True, states=STATE))
    rig.say("<a a")
    (first,) = rig.defer()
    rig.cancel(1)
    rig.respond(first, size_bytes=0, final=True)
    assert (rig.batches, rig.results[2]) == ([[1]], "CANCELLED")


def test_a_missing_start_is_refused_in_tritons_words():
    rig = SequenceRig(model())
    assert "must specify the START flag" in rig.error(rig.say("a"))
