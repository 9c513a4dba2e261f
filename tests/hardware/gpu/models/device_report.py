"""Reports which device it runs on. On request, it leaves a sticky error in its CUDA context."""

import ctypes
import json
import os
import uuid

import numpy as np
import triton_python_backend_utils as pb

from shoal.workers.cuda.driver import Driver

ILLEGAL_ADDRESS = 700


class TritonPythonModel:
    def initialize(self, args):
        self.args, self.driver, self.cuda = args, Driver.load(), ctypes.CDLL("libcuda.so.1")
        assert self.driver.computes_correctly()  # Its context stays current.
        self.is_fake = hasattr(self.cuda, "fakeFail")

    def execute(self, requests):
        (request,) = requests
        if pb.get_input_tensor_by_name(request, "fault").as_numpy()[0]:
            if self.is_fake:
                self.cuda.fakeFail(ILLEGAL_ADDRESS)
            else:
                self.driver._launch(ctypes.c_uint64(256))  # A kernel writes to no allocation.
        self.driver.call("cuCtxSynchronize")
        count = ctypes.c_int()
        self.driver.call("cuDeviceGetCount", ctypes.byref(count))
        report = {
            "pid": os.getpid(),
            "kind": self.args["model_instance_kind"],
            "device_id": self.args["model_instance_device_id"],
            "devices": count.value,
            "uuid": self.uuid(),
            "cores": sorted(os.sched_getaffinity(0)),
        }
        return [pb.InferenceResponse([pb.Tensor("report", np.array([json.dumps(report)], object))])]

    def uuid(self):
        given = os.environ["CUDA_VISIBLE_DEVICES"]
        if self.is_fake:
            return given
        raw = ctypes.create_string_buffer(16)
        self.driver.call("cuDeviceGetUuid_v2", raw, 0)  # A slice's own, under MIG.
        return f"{given[:4]}{uuid.UUID(bytes=raw.raw)}"
