"""Turns each row of logits into the likeliest label and its probability."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        labels = Path(__file__).with_name("labels.txt").read_text().splitlines()
        self.labels = np.array(labels, object)

    def execute(self, requests):
        return [self.label(request) for request in requests]

    def label(self, request):
        logits = pb_utils.get_input_tensor_by_name(request, "logits").as_numpy()
        label = self.labels[logits.argmax(axis=1, keepdims=True)]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))  # Against the likeliest label.
        score = 1 / odds.sum(axis=1, keepdims=True)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("label", label), pb_utils.Tensor("score", score)]
        )
