"""Returns the checksum of all that its sequence has sent, which the server keeps as its state."""

import zlib

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [respond(request) for request in requests]


def respond(request):
    data = pb_utils.get_input_tensor_by_name(request, "data").as_numpy()
    before = pb_utils.get_input_tensor_by_name(request, "before").as_numpy()
    after = np.array([[zlib.crc32(data, before.item())]], np.uint32)
    return pb_utils.InferenceResponse(
        [pb_utils.Tensor("checksum", after), pb_utils.Tensor("after", after)]
    )
