"""Controls and implicit state, as a worker gives them to a model and takes them back."""

import json

import numpy as np
import pytest

from shoal.errors import Code
from shoal.ipc.messages.batches import BatchDone, SequenceState, StreamedReply
from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START

TENSORS = """
input { name: "x" data_type: TYPE_INT32 dims: [1] }
output { name: "y" data_type: TYPE_INT32 dims: [-1] }
output { name: "seen" data_type: TYPE_STRING dims: [1] }
"""
CONTROLS = """
control_input { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
control_input { name: "end" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [-1, 2] } }
control_input { name: "ready" control { kind: CONTROL_SEQUENCE_READY
    bool_false_true: [false, true] } }
control_input { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_%s } }
"""
STATE = 'state { input_name: "total" output_name: "next" data_type: TYPE_INT32 dims: [-1] }'
SHOW_THE_BATCH = """
    def execute(self, requests):
        import json
        batch = [{name: one.tolist() for name, one in given(each).items()} for each in requests]
        seen = np.array([json.dumps(batch, default=bytes.decode)], object)
        return [answer(seen=seen.reshape(given(each)["x"].shape)) for each in requests]
"""
ADD = "def one(self, x, total): return answer(y=total + x, next=total + x)"
ADD_BY_SENDER = """
    def execute(self, requests):
        for request in requests:
            sum = given(request)["total"] + given(request)["x"]
            request.get_response_sender().send(answer(y=sum, next=sum))
"""


def config(section, rows=4):
    return f"max_batch_size: {rows} {TENSORS} sequence_batching {{ {section} }}"


def x(value):
    return {"x": np.int32([[value]])}


def seen(worker, reply):
    return json.loads(np.ravel(worker.read(reply.outputs)["seen"])[0])


def test_controls_follow_the_flags(python_model, start_worker):
    worker = start_worker(python_model(config("oldest {}" + CONTROLS % "UINT64"), SHOW_THE_BATCH))
    flags = [0, SEQUENCE_START, SEQUENCE_END, SEQUENCE_START | SEQUENCE_END]
    (done,) = worker.run(*(worker.infer(x(1), 7 + one, one) for one in flags))
    assert seen(worker, done.replies[0]) == [
        {"x": [[1]], "start": [[start]], "end": [[end]], "ready": [[True]], "id": [[sequence]]}
        for start, end, sequence in [(0, -1, 7), (1, -1, 8), (0, 2, 9), (1, 2, 10)]
    ]


@pytest.mark.parametrize(
    ("datatype", "sequence", "expected"),
    [
        ("UINT64", 2**64 - 1, 2**64 - 1),
        ("INT64", 2**64 - 1, -1),
        ("UINT32", 2**32 + 5, 5),
        ("INT32", 2**31, -(2**31)),
        ("STRING", "café", "café"),
    ],
)
def test_an_id_takes_its_controls_datatype(
    python_model, start_worker, datatype, sequence, expected
):
    worker = start_worker(python_model(config(CONTROLS % datatype, rows=0), SHOW_THE_BATCH))
    (done,) = worker.run(worker.infer({"x": np.int32([1])}, sequence, slot=0))
    assert seen(worker, done.replies[0])[0]["id"] == [expected]


def test_gaps_between_slots_are_filled_with_requests_that_are_not_ready(python_model, start_worker):
    worker = start_worker(python_model(config(CONTROLS % "STRING" + STATE), SHOW_THE_BATCH))
    first = worker.infer(x(5), "a", slot=1, state=worker.write(total=np.int32([[3, 4]])))
    (done,) = worker.run(first, worker.infer(x(6), "b", SEQUENCE_START, slot=3))
    assert [reply.id for reply in done.replies] == [1, 2]
    gap = {"x": [[0]], "start": [[0]], "end": [[-1]], "ready": [[False]], "id": [[""]]}
    assert seen(worker, done.replies[1]) == [
        gap | {"total": [[0, 0]]},
        gap | {"x": [[5]], "ready": [[True]], "id": [["a"]], "total": [[3, 4]]},
        gap | {"total": [[0, 0]]},
        gap | {"x": [[6]], "ready": [[True]], "id": [["b"]], "total": [[0]], "start": [[1]]},
    ]


def test_state_is_sent_in_a_block_of_its_own_ahead_of_the_reply(python_model, start_worker):
    worker = start_worker(python_model(config(STATE), ADD))
    new_state, done = worker.run(worker.infer(x(2), 1, SEQUENCE_START, slot=2))
    assert (new_state.ticket, worker.read(new_state.state)) == (1, {"total": [[2]]})
    assert worker.read(done.replies[0].outputs) == {"y": [[2]]}
    assert new_state.state[0].block != done.replies[0].outputs[0].block
    assert len(worker.worker_arena) == 2  # Nothing was written for the slots before it.
    new_state, done = worker.run(worker.infer(x(3), 1, slot=2, state=new_state.state))
    assert worker.read(new_state.state) == {"total": [[5]]}


def test_state_is_sent_from_a_sender_and_a_gaps_sender_goes_nowhere(python_model, start_worker):
    worker = start_worker(python_model(config(STATE), ADD_BY_SENDER))
    new_state, streamed, done = worker.run(worker.infer(x(2), 1, SEQUENCE_START, slot=1))
    assert (type(new_state), type(streamed), done.replies) == (SequenceState, StreamedReply, [None])
    assert worker.read(new_state.state + streamed.reply.outputs) == {"total": [[2]], "y": [[2]]}


@pytest.mark.parametrize(("outputs", "sent"), [(None, ["y"]), (["y"], ["y"]), (["seen"], [])])
def test_a_state_output_that_is_declared_is_sent_if_asked_for(
    python_model, start_worker, outputs, sent
):
    body = """
        def execute(self, requests):
            assert "y" in requests[0].requested_output_names()
            return [answer(y=np.int32([[4]]))]
    """
    worker = start_worker(python_model(config(STATE.replace('"next"', '"y"')), body))
    new_state, done = worker.run(worker.infer(x(2), 1, slot=0, outputs=outputs))
    assert worker.read(new_state.state) == {"total": [[4]]}
    assert [tensor.name for tensor in done.replies[0].outputs] == sent


def test_a_response_without_the_state_sends_no_state(python_model, start_worker):
    worker = start_worker(
        python_model(config(STATE), "def one(self, x, total): return answer(y=x)")
    )
    (done,) = worker.run(worker.infer(x(2), 1, slot=0))
    assert done.replies[0].failure is None


@pytest.mark.parametrize(
    ("state", "found"), [("np.int64([[1]])", "INT64 [1, 1]"), ("np.int32([1])", "INT32 [1]")]
)
def test_a_wrong_state_fails_its_own_request(python_model, start_worker, state, found):
    body = f"def one(self, x, total): return answer(y=x, next={state} if x[0, 0] else x)"
    worker = start_worker(python_model(config(STATE), body))
    new_state, done = worker.run(worker.infer(x(1), 1, slot=0), worker.infer(x(0), 2, slot=1))
    assert new_state.ticket == 2
    assert done.replies[0].failure.message == (
        f"state output 'next' is {found}, but the configuration declares INT32 [1, -1]"
    )


@pytest.mark.parametrize("outputs", ["y=x, next=large", "y=large, next=x"])
def test_without_memory_for_either_block_no_state_is_sent_or_kept(
    python_model, start_worker, outputs
):
    body = f"""
        def one(self, x, total):
            large = np.zeros((1, x[0, 0]), np.int32)
            return answer({outputs})
    """
    worker = start_worker(python_model(config(STATE), body))
    worker.run(worker.infer(x(1), 1, slot=0))
    held = len(worker.worker_arena)
    worker.refusal = "shared memory is full"
    (done,) = worker.run(worker.infer(x(1 << 18), 1, slot=0))
    assert isinstance(done, BatchDone)
    assert done.replies[0].failure.code is Code.UNAVAILABLE
    assert len(worker.worker_arena) == held
