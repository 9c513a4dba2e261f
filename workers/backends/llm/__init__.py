"""The backends for language models: `vllm`, `tensorrtllm` and `transformers`.

Shoal does not run these models itself. Each instance starts an *engine*, which is the
OpenAI-compatible server that the library ships, as a child of its worker. The engine does the
batching, and the worker streams requests through it on a private Unix socket.

- `engines` knows what differs between the three: the command line, and the fields each honours.
- `process` starts an engine, watches its health, and speaks HTTP to it.
- `requests` carries one request from Shoal's tensors to the engine, and its tokens back.
- `backend` joins these behind the `Backend` interface.
"""

from shoal.workers.backends.llm.backend import TensorRtLlmBackend, TransformersBackend, VllmBackend

__all__ = ["TensorRtLlmBackend", "TransformersBackend", "VllmBackend"]
