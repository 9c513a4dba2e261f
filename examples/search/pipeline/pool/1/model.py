"""A text's embedding is the mean of its tokens' vectors, scaled to a length of 1."""

import numpy as np
import triton_python_backend_utils as pb_utils


def pool(request):
    vectors = pb_utils.get_input_tensor_by_name(request, "vectors").as_numpy()
    mask = pb_utils.get_input_tensor_by_name(request, "attention_mask").as_numpy()
    mean = vectors.mean(axis=1, where=mask[..., np.newaxis] == 1)
    embedding = mean / np.linalg.norm(mean, axis=1, keepdims=True)
    tokens = mask.sum(axis=1, keepdims=True)
    return pb_utils.InferenceResponse(
        [pb_utils.Tensor("embedding", embedding), pb_utils.Tensor("tokens", tokens)]
    )


class TritonPythonModel:
    def execute(self, requests):
        return [pool(request) for request in requests]
