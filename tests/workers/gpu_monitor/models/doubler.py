"""Doubles X on the test libcuda, says where it ran, and fails in the way that it is told to."""

import ctypes
import json
import os

import numpy as np
import triton_python_backend_utils as pb_utils

ILLEGAL_ADDRESS = 700
WORDS = "CUDA error: an illegal memory access was encountered"


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
        self.cuda = None
        self.place = {
            "uuid": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "device_id": args["model_instance_device_id"],
            "kind": args["model_instance_kind"],
            "cores": sorted(os.sched_getaffinity(0)),
            "pid": os.getpid(),
        }
        if "without_cuda" not in config["parameters"]:
            self.cuda, self.context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
            self.call("cuInit", 0)
            device = int(args["model_instance_device_id"])
            self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), device)

    def call(self, function, *arguments):
        if code := getattr(self.cuda, function)(*arguments):
            raise RuntimeError(f"{function} gave {code}")

    def execute(self, requests):
        responses = [self.answer(request) for request in requests]
        if not self.decoupled:
            return responses
        for request, response in zip(requests, responses, strict=True):
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(response, final)
        return None

    def answer(self, request):
        order = json.loads(request.parameters()).get("order", "")
        if self.cuda:  # The context is current only while it is in use, as on a pool's thread.
            self.call("cuCtxPushCurrent_v2", self.context)
            if "sticky" in order:
                self.cuda.fakeFail(ILLEGAL_ADDRESS)
            code = self.cuda.cuMemsetD32_v2(ctypes.c_uint64(), 0, ctypes.c_size_t())
            self.call("cuCtxPopCurrent_v2", None)
            if code and "return" not in order:
                raise RuntimeError(f"the kernel gave {code}")
        if "return" in order:
            error = pb_utils.TritonError(WORDS if "words" in order else "it went wrong")
            return pb_utils.InferenceResponse(error=error)
        x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
        place = np.array([json.dumps(self.place)], object)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("Y", 2 * x), pb_utils.Tensor("PLACE", place)]
        )
