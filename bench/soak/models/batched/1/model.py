"""Returns its input plus its version, with the checksums of what it read."""

import zlib

import numpy as np
import triton_python_backend_utils as pb_utils

READ_ONLY_REQUESTS = 100  # Until it keeps one, large inputs are not copied for it.


class TritonPythonModel:
    def initialize(self, args):
        self.addend = np.uint8(int(args["model_version"]) % 256)
        self.requests = 0
        self.kept = np.zeros(0, np.uint8)
        self.kept_checksum = zlib.crc32(self.kept)

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        data = pb_utils.get_input_tensor_by_name(request, "data").as_numpy()
        # The last input is kept: it must not change when its block goes to another request.
        damage = zlib.crc32(self.kept) ^ self.kept_checksum
        checksum = zlib.crc32(data)
        self.requests += 1
        if self.requests > READ_ONLY_REQUESTS:
            self.kept, self.kept_checksum = data, checksum
        checks = np.array([[checksum, damage]], np.uint32)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("sum", data + self.addend), pb_utils.Tensor("checks", checks)]
        )
