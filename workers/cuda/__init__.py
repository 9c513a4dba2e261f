"""A worker's use of its GPU. Importing any of this loads no CUDA library.

The ONNX and TensorRT backends move each batch with `transfers.Transfers`. It makes its calls
through `runtime.CudaRuntime`, and uses `pinning.PinnedMemory` so that the GPU reads the inputs
straight from shared memory. The PyTorch backend uses only `pinning`, with torch's own calls.

The other two modules call CUDA's driver through ctypes, because a Python model's own environment
may lack cuda-bindings. `reading` copies a tensor that such a model returns from the GPU. `driver`
checks whether a worker's context is lost, and runs the GPU monitor's test kernel.
"""
