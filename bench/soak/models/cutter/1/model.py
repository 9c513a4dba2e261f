"""Streams its input back in pieces, from a thread that outlives the batch."""

import threading

import triton_python_backend_utils as pb_utils

PIECE_BYTES = 4096


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=cut, args=(request,)).start()


def cut(request):
    sender = request.get_response_sender()
    data = pb_utils.get_input_tensor_by_name(request, "data").as_numpy()
    for start in range(0, data.size, PIECE_BYTES):
        piece = pb_utils.Tensor("piece", data[start : start + PIECE_BYTES])
        sender.send(pb_utils.InferenceResponse([piece]))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
