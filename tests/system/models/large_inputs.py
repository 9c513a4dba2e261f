"""Keeps or changes its large input in the way that its model's name says.

It reports the values in every input that it has kept, and in the present one. The first request is
only read, so that the behaviour begins on an input that is mapped and not copied.
"""

import pickle  # noqa: TID251 (models use it)
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import triton_python_backend_utils as pb_utils


def write(tensor):
    tensor.as_numpy()[::1000] = 0


def keep_base(tensor):
    array = tensor.as_numpy()
    owner = array if array.base is None else array.base
    return lambda: np.frombuffer(owner, np.uint8)


def keep_traceback(tensor):
    def fail(array):
        raise ValueError

    try:
        fail(tensor.as_numpy())
    except ValueError as error:
        frame = error.__traceback__.tb_next.tb_frame
    return lambda: frame.f_locals["array"]


def keep_buffers(tensor):
    buffers = []
    pickled = pickle.dumps(tensor, protocol=5, buffer_callback=buffers.append)
    return lambda: pickle.loads(pickled, buffers=buffers).as_numpy()


def call(tensor):
    request = pb_utils.InferenceRequest("", 0, [tensor], ["same"], "read")
    return request.exec().output_tensors()[0].as_numpy


def torch_write(tensor):
    import_module("torch").from_numpy(tensor.as_numpy())[::1000] = 0


def torch_keep(tensor):
    return import_module("torch").from_numpy(tensor.as_numpy())[1:].numpy


def torch_keep_capsule(tensor):
    return import_module("torch").from_dlpack(tensor.to_dlpack())[1:].numpy


BEHAVIOURS = {
    "read": lambda tensor: None,
    "write": write,
    "keep": lambda tensor: tensor.as_numpy()[1:].view,
    "keep_base": keep_base,
    "keep_traceback": keep_traceback,
    "keep_buffers": keep_buffers,
    "keep_capsule": lambda tensor: pb_utils.Tensor.from_dlpack("x", tensor.to_dlpack()).as_numpy,
    "call": call,
    "stream": lambda tensor: tensor.as_numpy().view,
    "torch_write": torch_write,
    "torch_keep": torch_keep,
    "torch_keep_capsule": torch_keep_capsule,
}


class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]
        self.behaviour = BEHAVIOURS["read"]
        self.kept = []
        self.thread = ThreadPoolExecutor(1)

    def execute(self, requests):
        (request,) = requests
        if self.name != "stream":
            return [self.answer(request)]
        sender, final = request.get_response_sender(), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        self.thread.submit(lambda: sender.send(self.answer(request), final))
        return None

    def answer(self, request):
        (tensor,) = request.inputs()
        arrays = [*(kept() for kept in self.kept), tensor.as_numpy()]
        seen = np.concatenate([np.unique(array) for array in arrays])
        if kept := self.behaviour(tensor):
            self.kept.append(kept)
        self.behaviour = BEHAVIOURS[self.name]
        outputs = [pb_utils.Tensor("seen", seen), pb_utils.Tensor("same", tensor.as_numpy())]
        return pb_utils.InferenceResponse(outputs)
