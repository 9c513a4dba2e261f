"""An embedding model, whose vectors show how the request was split.

A text's vector is its length, a quarter of its first byte, and the number of texts in its request.
"""

import numpy as np
import triton_python_backend_utils as pb_utils


def measure(request):
    texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy().ravel()
    if b"fail" in texts.tolist():
        return pb_utils.InferenceResponse(error=pb_utils.TritonError("no such luck"))
    vectors = np.array([[len(text), text[0] / 4, len(texts)] for text in texts], np.float16)
    tokens = np.array([[len(text.split())] for text in texts], np.int32)
    return pb_utils.InferenceResponse(
        [pb_utils.Tensor("vector", vectors), pb_utils.Tensor("num_input_tokens", tokens)]
    )


class TritonPythonModel:
    def execute(self, requests):
        return [measure(request) for request in requests]
