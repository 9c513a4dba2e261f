"""Calls one model of the tied pair and then the other, and answers with the marks of both."""

import triton_python_backend_utils as pb_utils

CALLS = {"marked_python": "python_marks", "marked_onnx": "onnx_marks"}


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        outputs = []
        for model, output in CALLS.items():
            response = pb_utils.InferenceRequest(
                model_name=model, inputs=request.inputs(), requested_output_names=[output]
            ).exec()
            if response.has_error():
                return pb_utils.InferenceResponse(error=response.error())
            outputs.append(pb_utils.get_output_tensor_by_name(response, output))
        return pb_utils.InferenceResponse(outputs)
