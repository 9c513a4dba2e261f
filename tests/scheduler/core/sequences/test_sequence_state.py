"""What sequences keep, and what becomes of it when requests, streams and workers fail."""

import pytest

from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone
from shoal.ipc.messages.inference import SEQUENCE_START, Reply, StreamCredit
from tests.support.core.rig import FRONTEND
from tests.support.core.sequence_rig import IDLE_NS, STATE, SequenceRig, id_control, model
from tests.support.core.sources import MS, SECOND


def test_state_passes_from_one_request_to_the_next_until_a_restart():
    rig = SequenceRig(model(states=STATE))
    rig.say("<a a a a <a")
    assert rig.batch[0].state == []
    first = rig.carry()
    rig.finish()
    assert rig.batch[0].state == [first]
    second = rig.carry()
    assert not rig.is_free(first.block)  # The worker may still read it.
    rig.finish()
    assert rig.is_free(first.block)
    rig.finish(failing=[3])
    assert rig.batch[0].state == [second]
    rig.finish()
    assert rig.batch[0].state == []
    assert rig.is_free(second.block)
    rig.assert_nothing_is_left()


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize(
    ("states", "retry", "batches"),
    [
        (STATE, True, [[1, 2], [1], [2], [3]]),
        (STATE, None, [[1, 2]]),  # Their steps are lost, so the third must not run.
        ((), True, [[1, 2]]),
    ],
)
def test_a_batch_that_raises_is_retried_only_with_declared_state(direct, states, retry, batches):
    rig = SequenceRig(model(direct=direct, states=states, options={"retry": retry}))
    rig.say("<a <b a")
    rig.finish(raised=True)
    rig.assert_nothing_is_left()
    assert rig.batches == batches


def test_state_beyond_the_budget_ends_only_the_sequence_that_asks_for_it():
    rig = SequenceRig(model(states=STATE), shm_budget_bytes=8 << 20)
    rig.say("<a <b b")
    a, b = rig.batch
    kept = rig.carry(a, 1 << 20)
    rig.carry(b, 1)
    rig.finish()
    assert rig.results == {1: "ok", 2: "UNAVAILABLE", 3: "INVALID_ARG"}
    assert "an eighth of --shm-budget" in rig.error(rig.say("b"))
    last = rig.say("a>")
    assert rig.batch[0].state == [kept]
    rig.carry(size_bytes=2 << 20)  # Nothing will read it.
    rig.assert_nothing_is_left()
    assert rig.results[last] == "ok"


def test_a_dead_worker_ends_its_sequences_and_no_others():
    rig = SequenceRig(model(instances=2, states=STATE))
    rig.play("<a <b <c")
    rig.say("a a <a")
    rig.carry()
    rig.crash()
    for number in (4, 5, rig.say("c"), rig.say("c>")):
        assert rig.results[number] == "INTERNAL"
        assert "was killed by SIGSEGV" in rig.error(number)
    assert rig.batch[0].id == 6
    assert rig.batch[0].state == []
    assert rig.play("b") == [2]
    rig.assert_nothing_is_left()


@pytest.mark.parametrize("raised", [False, True])
def test_a_hung_worker_ends_its_sequences_before_it_has_exited(raised):
    options = {"execution_timeout_ns": SECOND}
    rig = SequenceRig(model(slots=3, states=STATE, options=options), holding={"exits"})
    rig.play("<a <b <c")
    rig.say("a b a")
    rig.wait(SECOND)
    for number in (4, 5, 6, rig.say("c")):
        assert "shoal.execution_timeout_ms" in rig.error(number)
    rig.carry()  # It was only slow.
    rig.finish(raised=raised)
    rig.exit()
    rig.assert_nothing_is_left()
    assert len(rig.batches) == 4


def test_a_restart_that_loses_its_slot_waits_for_another_no_longer_than_its_timeout():
    rig = SequenceRig(model())
    rig.say("<a")
    rig.say("<a", timeout_us=5000)
    rig.holding = {"loads"}
    rig.crash()
    rig.wait(5 * MS)
    assert rig.results == {1: "INTERNAL", 2: "UNAVAILABLE"}


def test_a_stream_holds_up_the_next_request_only_if_it_may_bring_state():
    for states, batches in [((), [[1], [2]]), (STATE, [[1]])]:
        rig = SequenceRig(model(decoupled=True, states=states))
        rig.say("<a a")
        [first] = rig.defer()
        assert rig.batches == batches
    state = rig.carry(first)
    rig.respond(first, final=True)
    assert rig.batch[0].state == [state]
    rig.assert_nothing_is_left()


@pytest.mark.parametrize("states", [(), STATE])
def test_a_sequence_is_not_idle_while_it_streams(states):
    rig = SequenceRig(model(decoupled=True, states=states))
    rig.say("<a")
    [first] = rig.defer()
    rig.wait(2 * IDLE_NS)
    rig.respond(first, final=True)
    rig.wait(IDLE_NS - 1)
    assert rig.play("a") == [1]
    rig.assert_nothing_is_left()


def iterative(**traits):
    return SequenceRig(model(iterative=True, decoupled=True, **traits))


@pytest.mark.parametrize("direct", [True, False])
def test_rescheduled_requests_keep_their_slots_and_batch_with_new_ones(direct):
    rig = iterative(direct=direct, states=STATE)
    rig.send()
    assert rig.batch[0].details.flags == SEQUENCE_START
    state = rig.carry()
    rig.send(2)
    rig.defer(rescheduled=True)
    assert {one.id: (one.details.flags, one.state) for one in rig.batch} == {
        1: (0, [state]),
        2: (SEQUENCE_START, []),
    }
    rig.assert_nothing_is_left()
    assert rig.batches[2:] == [[3]]


@pytest.mark.parametrize(("datatype", "kind"), [("UINT64", int), ("BYTES", str)])
def test_an_iterative_request_gets_an_id_that_the_model_takes(datatype, kind):
    rig = iterative(controls=id_control(datatype))
    rig.send(2)
    first, second = (one.details.correlation_id for one in rig.batch)
    assert first != second
    assert type(first) is kind


def stall(rig):
    rig.send()
    rig.respond(rig.batch[0], size_bytes=WINDOW_BYTES)
    rig.defer(rescheduled=True)


def test_a_slow_reader_holds_up_only_its_own_request():
    rig = iterative()
    stall(rig)
    rig.send()
    rig.finish()
    rig.tell(FRONTEND, StreamCredit(1, cost_bytes(rig.responses[0])))
    assert rig.batches == [[1], [2], [1]]
    rig.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("act", "result"),
    [
        (lambda rig: rig.cancel(1), "CANCELLED"),
        (lambda rig: rig.wait(60 * SECOND), "CANCELLED"),
        (lambda rig: rig.exit(), "INTERNAL"),
    ],
)
def test_a_stalled_request_that_ends_gives_up_its_slot(act, result):
    rig = iterative(slots=1)
    stall(rig)
    rig.send()
    act(rig)
    rig.assert_nothing_is_left()
    assert rig.results == {1: result, 2: "ok"}


@pytest.mark.parametrize("cancelled", [1, 2])
def test_a_cancelled_request_is_not_rescheduled(cancelled):
    rig = iterative(direct=False, max_batch_size=1)
    rig.send(2)
    rig.defer(rescheduled=True)
    rig.cancel(cancelled)
    rig.defer(rescheduled=True)
    rig.assert_nothing_is_left()
    assert rig.batches == [[1], [2], [3 - cancelled]]
    assert rig.results == {cancelled: "CANCELLED", 3 - cancelled: "ok"}


def test_a_request_that_has_been_rescheduled_is_not_retried():
    rig = iterative(states=STATE, options={"retry": True})
    rig.send()
    rig.send()
    rig.defer(rescheduled=True)
    replies = [Reply(one.id, [], 1, Failure("no")) for one in rig.batch]
    rig.tell(1, BatchDone(replies, raised=True))
    rig.assert_nothing_is_left()
    assert rig.results == {1: "INTERNAL", 2: "ok"}
