"""Answers with the marks in its own code, in a module that it imports late, and in a data file."""

import importlib
import sys
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

MARK = "000000"  # The soak writes the release's number here.
WORK_S = 0.01  # So that a switch often falls between this step of a request and the next.


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        time.sleep(WORK_S)
        sys.modules.pop("late_module", None)  # Every request imports it again.
        imported = importlib.import_module("late_module").MARK
        read = (Path(__file__).parents[1] / "mark.txt").read_text()
        marks = np.array([int(MARK), int(imported), int(read)], np.uint32)
        data = pb_utils.get_input_tensor_by_name(request, "data").as_numpy()
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("python_marks", marks), pb_utils.Tensor("same_data", data)]
        )
