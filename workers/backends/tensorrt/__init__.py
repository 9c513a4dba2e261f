"""The `tensorrt` backend, which runs a *plan*: a TensorRT engine that was built beforehand.

At load, `options` reads the settings, `library` finds TensorRT and deserialises the engine, and
`plan` describes its tensors and optimisation `profiles`. `configuration` completes and checks
config.pbtxt against them, and `graph_specs` lists the CUDA graphs to capture.

For each batch, `backend` groups the requests that can run together. `runner` runs each group by a
CUDA graph if one has its shapes, and otherwise in the `execution` context of the best profile. The
copies to and from the GPU go through `shoal.workers.cuda`.
"""

from shoal.workers.backends.tensorrt.backend import TensorRtBackend

__all__ = ["TensorRtBackend"]
