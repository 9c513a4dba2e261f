"""What an async model waits for, and how its batches and its calls overlap."""

import asyncio
import textwrap
from concurrent.futures import Future
from itertools import chain

import numpy as np
import pytest

from shoal.ipc.messages.batches import BatchDone, BatchFailedLate, RunBatch, StreamedReply
from shoal.testing import Model, ShoalError
from shoal.workers.backends.interface import Response
from shoal.workers.backends.python import pb_utils as pb
from shoal.workers.backends.python.pb_utils import calls
from tests.support.backends import write_model

SIGNATURE = """max_batch_size: 4 input { name: "x" data_type: TYPE_INT64 dims: 1 }
output { name: "y" data_type: TYPE_INT64 dims: 1 }
"""


def concurrent(count):
    return (
        f'parameters {{ key: "shoal.max_concurrent_batches" value {{ string_value: "{count}" }} }}'
    )


GATED = """
async def execute(self, requests):
    import asyncio, os
    x = given(requests[0])["x"].item()
    while not os.path.exists(f"{GATES}/{x}"):
        await asyncio.sleep(0.005)
    assert x != 13, "unlucky"
    return [answer(y=given(request)["x"] * 2) for request in requests]
"""


@pytest.fixture
def gated(python_model, tmp_path):
    return lambda config: python_model(config, GATED.replace("{GATES}", str(tmp_path)))


def test_batches_overlap_up_to_the_limit(gated, start_worker, tmp_path):
    rig = start_worker(gated(SIGNATURE + concurrent(3)))
    first, beside, unlucky, last = (rig.infer({"x": [[x]]}) for x in (1, 2, 13, 3))
    assert [one.replies for one in rig.run(first, beside)] == [[None, None]]
    assert [one.replies for one in rig.run(unlucky)] == [[None]]
    # This is the third batch at once. Its `BatchDone` would invite a fourth, so it is held back.
    rig.send(RunBatch([last]))
    (tmp_path / "3").touch()
    streamed, done = rig.receive(), rig.receive()
    assert (type(streamed), type(done)) == (StreamedReply, BatchDone)
    assert (streamed.ticket, rig.read(streamed.reply.outputs)) == (last.ticket, {"y": [[6]]})
    (tmp_path / "13").touch()
    notice, streamed = rig.receive(), rig.receive()
    assert notice == BatchFailedLate(1)
    assert (streamed.ticket, streamed.reply.final) == (unlucky.ticket, True)
    assert streamed.reply.failure.message == "AssertionError: unlucky"
    (tmp_path / "1").touch()
    replies = [rig.receive().reply for _ in range(2)]
    assert [(rig.read(one.outputs)["y"], one.final) for one in replies] == [
        ([[2]], True),
        ([[4]], True),
    ]


def test_a_model_whose_batches_overlap_runs_under_shoal_testing(gated, tmp_path):
    (tmp_path / "4").touch()
    with Model(gated(SIGNATURE + concurrent(2))) as model:
        assert model.infer({"x": [[4]]})["y"].item() == 8


@pytest.mark.parametrize(
    ("config", "body", "message"),
    [
        (concurrent(0), GATED, "from 1 to 1024"),
        (concurrent("many"), GATED, "from 1 to 1024"),
        (concurrent(2) + "sequence_batching {}", GATED, "sequence_batching cannot overlap"),
        (concurrent(2), "pass", "only if the model's execute is async"),
    ],
)
def test_a_model_whose_batches_cannot_overlap_does_not_load(python_model, config, body, message):
    with pytest.raises(ShoalError, match=message):
        Model(python_model(SIGNATURE + config, body))


def test_only_a_python_model_may_have_concurrent_batches(tmp_path):
    config = 'backend: "identity"' + SIGNATURE + concurrent(2)
    with pytest.raises(ShoalError, match="only a Python model's batches can overlap"):
        Model(write_model(tmp_path / "m", config, {"1/empty": ""}))


@pytest.mark.parametrize("more", ["", concurrent(2)])
@pytest.mark.parametrize("where", ["await leave()", "await asyncio.create_task(leave())"])
def test_sys_exit_in_a_coroutine_spares_the_loop(python_model, start_worker, where, more):
    body = f"""
    async def execute(self, requests):
        import asyncio, sys
        async def leave(): sys.exit("bad input")
        if (x := given(requests[0])["x"]) < 0: {where}
        return [answer(y=x)]
    """
    rig = start_worker(python_model(SIGNATURE + more, textwrap.dedent(body)))

    def reply(x):
        *sent, done = rig.run(rig.infer({"x": [[x]]}))
        messages = chain(sent, iter(rig.receive, None))
        return done.replies[0] or next(one for one in messages if one != BatchFailedLate(1)).reply

    assert "SystemExit('bad input')" in reply(-1).failure.message
    assert rig.read(reply(5).outputs) == {"y": [[5]]}


class FakeCall:
    """A stream of these numbers. With `held`, the first comes only when the test gives it."""

    def __init__(self, *numbers, held=False):
        self.results = [Response({"y": np.array([number])}) for number in numbers]
        self.held = [Future()] if held else []
        self.first = next(iter(self.held), None)
        self.cancelled = False

    def next(self):
        if self.held:
            self.first.set_running_or_notify_cancel()
            return self.held.pop()
        future = Future()
        future.set_result(self.results.pop(0) if self.results else None)
        return future

    def cancel(self):
        self.cancelled = True

    def abandon(self):
        pass


def numbers(responses):
    return [one.output_tensors()[0].as_numpy().item() for one in responses]


def test_a_stream_starts_again_only_after_its_end():
    stream = pb.ResponseIterator(FakeCall(1, 2, 3))
    assert numbers([next(iter(stream))]) == [1]
    assert [numbers(stream) for _ in range(3)] == [[2, 3], [1, 2, 3], [1, 2, 3]]
    assert next(stream, "end") == "end"


def test_a_loop_that_stops_at_the_last_response_has_reached_the_end():
    stream = pb.ResponseIterator(FakeCall(1, 2))
    assert any(numbers([one]) == [2] for one in stream)
    assert numbers(stream) == [1, 2]


def test_a_long_stream_is_not_kept_and_says_so(monkeypatch):
    monkeypatch.setattr(calls, "MAX_KEPT_BYTES", 2000)
    stream = pb.ResponseIterator(FakeCall(*range(9)))
    assert numbers(stream) == list(range(9))
    with pytest.raises(pb.TritonModelException, match="can be read only once"):
        iter(stream)


def test_awaiting_a_stream_lasts_until_its_first_response_and_blocks_nothing(monkeypatch):
    wanted, unwanted = made = [FakeCall(2, held=True), FakeCall(held=True)]
    monkeypatch.setattr(pb.InferenceRequest, "_call", lambda *_: made.pop(0))
    request = pb.InferenceRequest(model_name="m", inputs=[], requested_output_names=[])

    async def main():
        first, second = request.async_exec(decoupled=True), request.async_exec(decoupled=True)
        await asyncio.sleep(0)
        assert not (first.done() or second.done())
        second.cancel()
        wanted.first.set_result(Response({"y": np.array([1])}))
        return numbers(await first)

    assert asyncio.run(main()) == [1, 2]
    assert (wanted.cancelled, unwanted.cancelled) == (False, True)
