"""What a worker makes of a Python model's responses: their values, names, order and rows."""

import tracemalloc

import numpy as np
import pytest

from shoal.ipc.messages.batches import SequenceState, StreamedReply
from shoal.ipc.messages.inference import SEQUENCE_START
from shoal.testing import Model, ShoalError
from shoal.workers.backends.python import pb_utils as pb
from shoal.workers.backends.python.pb_utils.copy_on_write import MIN_BYTES

SIGNATURE = """max_batch_size: 8 input { name: "x" data_type: TYPE_INT64 dims: -1 }
output [{ name: "y" data_type: TYPE_INT64 dims: -1 }, { name: "z" data_type: TYPE_INT64 dims: -1 }]
"""
BATCHED = SIGNATURE + "dynamic_batching {}"
DECOUPLED = "model_transaction_policy { decoupled: true }"
STATE = """sequence_batching {
  state { input_name: "total" output_name: "new_total" data_type: TYPE_INT64 dims: 1 } }"""
LARGE = np.arange(MIN_BYTES // 8)[None]


def batch(*values):
    return [{"x": [[value]]} for value in values]


def ys(results):
    return [one.message if isinstance(one, ShoalError) else one["y"].tolist() for one in results]


def test_a_reused_buffer_changes_no_response_and_no_state(python_model):
    body = """
    buffer = np.zeros((1, 1), np.int64)
    def one(self, x, total):
        self.buffer[:] = x + total
        return answer(y=self.buffer, new_total=self.buffer)
    """
    with Model(python_model(SIGNATURE + STATE, body)) as model:
        model.infer_batch(batch(1, 2), sequence_ids=[1, 2], sequence_start=True)
        assert ys(model.infer_batch(batch(10, 10), sequence_ids=[1, 2])) == [[[11]], [[12]]]


def test_responses_that_are_made_first_and_sent_later_keep_their_values(python_model):
    body = """
    def execute(self, requests):
        y, sender = np.zeros((1, 1), np.int64), requests[0].get_response_sender()
        for response in [answer(y=np.add(y, 1, out=y)) for _ in range(3)]:
            sender.send(response)
        sender.send(flags=1)
    """
    with Model(python_model(SIGNATURE + DECOUPLED, body)) as model:
        assert ys(model.stream({"x": [[0]]})) == [[[1]], [[2]], [[3]]]


def test_an_object_in_a_response_becomes_text_at_once():
    document = {"n": 1}
    response = pb.InferenceResponse([pb.Tensor("y", np.array([document, b"\xff"], object))])
    document["n"] = 2
    assert response.output_tensors()[0].as_numpy().tolist() == ["{'n': 1}", b"\xff"]


def test_an_array_may_be_filled_between_making_its_tensor_and_its_response():
    array = np.zeros(1)
    tensor = pb.Tensor("y", array)
    array[:] = 5
    assert pb.InferenceResponse([tensor]).output_tensors()[0].as_numpy().tolist() == [5]


@pytest.mark.torch
def test_a_reused_torch_tensor_changes_no_response():
    import torch

    buffer = torch.zeros(2)
    responses = [pb.InferenceResponse([pb.Tensor.from_dlpack("y", buffer.add_(1))]) for _ in "ab"]
    assert [one.output_tensors()[0].as_numpy().tolist() for one in responses] == [[1, 1], [2, 2]]


def test_a_large_output_is_copied_straight_to_shared_memory(python_model, start_worker):
    body = """
    y = np.arange(1 << 19)[None]
    def one(self, x): return answer(y=self.y, z=x)
    """
    rig = start_worker(python_model(SIGNATURE, body))
    tracemalloc.start()
    try:
        (done,) = rig.run(rig.infer({"x": [[5]]}))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rig.read(done.replies[0].outputs) == {"y": [list(range(1 << 19))], "z": [[5]]}
    assert peak_bytes < 1 << 21, "half of the output"


@pytest.mark.parametrize(
    ("ending", "blocks"),
    [("return answer(y=x, z=x)", 1), ("return answer(Y=x)", 0), ("raise KeyError", 0)],
)
def test_a_large_output_that_is_not_sent_leaves_no_block(
    python_model, start_worker, ending, blocks
):
    rig = start_worker(python_model(SIGNATURE, f"def one(self, x): answer(y=x, z=x); {ending}"))
    rig.run(rig.infer({"x": LARGE}, outputs=["y"]))
    assert len(rig.worker_arena) == blocks


def test_a_large_output_without_room_fails_only_its_request(python_model, start_worker):
    rig = start_worker(python_model(SIGNATURE, "def one(self, x): return answer(y=x)"))
    small, large = rig.infer({"x": [[1]]}), rig.infer({"x": LARGE})
    rig.run(small)
    rig.refusal = "shared memory is full"
    (done,) = rig.run(small, large)
    assert [one.failure and one.failure.message for one in done.replies] == [None, rig.refusal]


@pytest.mark.parametrize(
    ("given", "requested", "sent"),
    [
        ("z y", None, ["z", "y"]),
        ("z y", ["y", "z"], ["z", "y"]),
        ("z y", ["y"], ["y"]),
        ("z", None, ["z"]),
        ("y z debug", None, ["y", "z"]),
        ("y debug", ["y"], ["y"]),
        ("z", ["y"], []),
        ("Y z", None, "lacks output 'y', and has output 'Y', which the configuration does not"),
        ("Y z", ["y"], "lacks output 'y', and has output 'Y'"),
        ("Y Z", None, "lacks outputs 'y', 'z', and has outputs 'Y', 'Z'"),
    ],
)
def test_outputs_keep_their_order_and_a_misspelt_one_is_an_error(
    python_model, start_worker, given, requested, sent
):
    body = f"def one(self, x): return answer(**dict.fromkeys({given.split()}, x))"
    folder = python_model(SIGNATURE, body)
    with Model(folder) as model:
        (tested,) = model.stream({"x": [[1]]}, requested or ())
    rig = start_worker(folder)
    (reply,) = rig.run(rig.infer({"x": [[1]]}, outputs=requested))[-1].replies
    if isinstance(sent, str):
        assert sent in reply.failure.message
        assert tested.message == reply.failure.message
    else:
        assert [tensor.name for tensor in reply.outputs] == list(tested) == sent


def test_a_misspelt_state_is_an_error_and_an_unchanged_one_is_not(python_model, start_worker):
    body = "def one(self, x, total): return answer(y=x, **{'newtotal': x} if x.item() else {})"
    rig = start_worker(python_model(SIGNATURE + STATE, body))
    requests = [rig.infer({"x": [[n]]}, n + 1, SEQUENCE_START, outputs=["y"]) for n in (0, 1)]
    *others, done = rig.run(*requests)
    assert not any(isinstance(message, SequenceState) for message in others)
    assert (done.replies[0].failure, len(rig.worker_arena)) == (None, 1)
    assert "lacks output 'new_total', and has output 'newtotal'" in done.replies[1].failure.message


JOINING = """
def execute(self, requests):
    xs = [given(request)["x"] for request in requests]
    whole = np.concatenate([x for x in xs if x.min() >= 0]) * 2
    failure = pb.InferenceResponse(error=pb.TritonError("negative"))
    return [answer(y=%s) if x.min() >= 0 else failure for x in xs]
"""
UNDIVIDED = "output 'y' has 3 rows for a request of 1"


@pytest.mark.parametrize(
    "y", ["whole", "whole.astype(np.int64)", "whole.ravel()", "whole.astype(object)"]
)
@pytest.mark.parametrize("values", [(1, 2, 3), (1, 1, 3), (1, -1, 2, 3)])
def test_the_whole_batchs_array_reaches_no_client(python_model, y, values):
    with Model(python_model(BATCHED, JOINING % y)) as model:
        for _ in range(2):
            results = ys(model.infer_batch(batch(*values)))
            assert [UNDIVIDED in one for one in results] == [value > 0 for value in values]


@pytest.mark.filterwarnings("ignore:output 'y' is")
@pytest.mark.parametrize(
    ("dims", "y"),
    [
        ("-1", "np.pad(whole, ((0, 8 - len(whole)), (0, 0)))"),
        ("-1", "np.pad(whole, ((0, int(len(whole) == 3)), (0, 0)))"),
        ("-1", "whole[None]"),
        ("1", "whole.T"),
        ("2", "np.repeat(whole, 2)"),
    ],
)
def test_the_whole_batchs_array_is_refused_though_padded_wrapped_or_flattened(
    python_model, dims, y
):
    config = BATCHED.replace(
        '"y" data_type: TYPE_INT64 dims: -1', f'"y" data_type: TYPE_INT64 dims: {dims}'
    )
    with Model(python_model(config, JOINING % y)) as model:
        model.infer({"x": [[1]]})
        for values in (1, 2, 3), (1, 2, 3, 4):
            assert all(
                "other requests' results" in one for one in ys(model.infer_batch(batch(*values)))
            )


def test_the_whole_batchs_array_is_refused_when_only_one_client_asks_for_it(
    python_model, start_worker
):
    body = """
    def execute(self, requests):
        whole = np.concatenate([given(request)["x"] for request in requests])
        parts = [{"y": whole, "z": given(request)["x"]} for request in requests]
        return [answer(**{name: part[name] for name in request.requested_output_names()})
                for request, part in zip(requests, parts)]
    """
    rig = start_worker(python_model(SIGNATURE, body))
    asked = [rig.infer({"x": [[n]]}, outputs=[name]) for n, name in enumerate("yzz")]
    first, *others = rig.run(*asked)[-1].replies
    assert UNDIVIDED in first.failure.message
    assert [rig.read(one.outputs) for one in others] == [{"z": [[1]]}, {"z": [[2]]}]


@pytest.mark.parametrize("others", [0, 1], ids=["all joined", "one left out"])
def test_the_whole_batchs_array_is_refused_when_a_sender_sends_it(
    python_model, start_worker, others
):
    body = """
    def execute(self, requests):
        whole = np.concatenate([given(request)["x"] for request in requests[:3]])
        for request in requests:
            request.get_response_sender().send(answer(y=whole))
            request.get_response_sender().send(flags=1)
    """
    rig = start_worker(python_model(SIGNATURE + DECOUPLED, body))
    messages = rig.run(*[rig.infer({"x": [[n]]}) for n in range(3 + others)])
    replies = [one.reply for one in messages if isinstance(one, StreamedReply)]
    assert [(UNDIVIDED in one.failure.message, one.final) for one in replies] == [(True, True)] * (
        3 + others
    )


@pytest.mark.filterwarnings("ignore:output 'y' is")
@pytest.mark.parametrize(
    ("y", "batches"),
    [
        ("x + np.arange(3)[:, None]", [(1, 2, 3), (1, 1, 1), (1, 1, 2)]),
        ("np.arange(x.item())[:, None]", [(1, 2, 3), (3, 3, 3), (2, 2, 0)]),
        ("np.zeros((3, 1), np.int64)", [(1, 2, 3)]),
        ("np.arange(3)[:, None]", [(1,), (1, 2, 3)]),
    ],
    ids=["three each", "as many as it finds", "all alike", "a table"],
)
def test_an_output_may_have_rows_of_its_own(python_model, y, batches):
    with Model(python_model(BATCHED, f"def one(self, x): return answer(y={y})")) as model:
        for values in batches:
            expected = [eval(y, {"np": np, "x": np.array([[n]])}).tolist() for n in values]
            assert ys(model.infer_batch(batch(*values))) == expected


@pytest.mark.parametrize(("datatype", "value"), [("INT32", 1.5), ("INT8", 300), ("FP16", 70000)])
def test_a_test_cannot_give_a_value_that_its_input_would_change(python_model, datatype, value):
    config = SIGNATURE.replace("INT64", datatype)
    with Model(python_model(config, "def one(self, x): return answer(y=x)")) as model:
        assert model.infer({"x": [[100]]})["y"].item() == 100
        with pytest.raises(ShoalError, match=f"a value that {datatype} cannot hold"):
            model.infer({"x": [[value]]})
