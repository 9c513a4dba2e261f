"""A language model with the tensors of Triton's vLLM backend.

It streams its prompt back a byte at a time, or its other inputs as JSON if the prompt is "inputs".
"""

import json

import numpy as np
import triton_python_backend_utils as pb_utils


def write(request):
    inputs = {one.name(): one.as_numpy().ravel().tolist() for one in request.inputs()}
    (prompt,) = inputs.pop("text_input")
    text = json.dumps(inputs, default=bytes.decode).encode() if prompt == b"inputs" else prompt
    limit = json.loads(inputs["sampling_parameters"][0]).get("max_tokens", len(text))
    sender = request.get_response_sender()
    for count, byte in enumerate(text[:limit], 1):
        outputs = {
            "text_output": np.array([bytes([byte])], object),
            "finish_reason": np.array(["length" if count == limit < len(text) else "None"], object),
            "num_input_tokens": np.array([len(prompt)], np.uint32),
            "num_output_tokens": np.array([1], np.uint32),
        }
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor(*one) for one in outputs.items()]))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            write(request)
