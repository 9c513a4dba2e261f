"""What a worker says about the tensors that it writes, and about those that it has read."""

import hmac

import numpy as np
from msgspec.structs import replace

from shoal.ipc.messages.batches import BatchDone, RunBatch
from shoal.ipc.messages.inference import ModelCall, Reply, TensorPiece, TensorRef
from shoal.ipc.messages.workers import HashSettings
from shoal.ipc.shm.pieces import blocks_of

CONFIG = """input { name: "x" data_type: TYPE_INT32 dims: [1] }
output { name: "y" data_type: TYPE_INT32 dims: [1] }
output { name: "z" data_type: TYPE_INT32 dims: [1] }
"""
ECHO = "def one(self, x): return answer(y=x, z=x + 1)"
CALLER = """
    def one(self, x):
        for name in ("cached", "plain"):
            pb.InferenceRequest(
                model_name=name, inputs=[pb.Tensor("x", x)], requested_output_names=[]).exec()
        return answer()
"""
X = {"x": np.int32([3])}


def digest(secret, value):
    return hmac.digest(secret, np.int32(value).tobytes(), "sha256")


def test_outputs_have_their_blocks_size_and_digests_by_the_latest_secret(
    python_model, start_worker
):
    worker = start_worker(python_model(CONFIG, ECHO), HashSettings(b"old", frozenset()))

    def outputs(**fields):
        (done,) = worker.run(worker.infer(X, **fields))
        return [(tensor.block_bytes, tensor.digest) for tensor in done.replies[0].outputs]

    assert outputs() == [(68, b""), (68, b"")]
    assert outputs(hashes_outputs=True) == [(68, digest(b"old", 3)), (68, digest(b"old", 4))]
    worker.send(HashSettings(b"new", frozenset()))
    assert outputs(hashes_outputs=True)[0] == (68, digest(b"new", 3))


def test_a_calls_inputs_have_digests_if_its_model_needs_them(python_model, start_worker):
    worker = start_worker(python_model(CONFIG, CALLER), HashSettings(b"key", frozenset(["cached"])))
    worker.send(RunBatch([worker.infer(X)]))
    answer = worker.write(y=np.int32([1]))
    for expected in (digest(b"key", 3), b""):
        call = worker.receive()
        assert isinstance(call, ModelCall)
        assert (call.inputs[0].block_bytes, call.inputs[0].digest) == (4, expected)
        worker.send(Reply(call.id, answer))
    assert isinstance(worker.receive(), BatchDone)
    assert worker.released == [answer[0].block] * 2


def test_a_tensor_in_pieces_is_released_by_the_block_of_each():
    whole = TensorRef("y", "INT32", (2,), 5, 0, 8)
    pieced = replace(whole, pieces=[TensorPiece(block, 0, 4, 4, 1) for block in (7, 7, 9)])
    assert blocks_of([whole, pieced, whole]) == [5, 7, 7, 9, 5]
