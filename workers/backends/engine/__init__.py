"""Language models, each run by an engine's own OpenAI server as a child of the worker."""

from shoal.workers.backends.engine.backend import EngineBackend
from shoal.workers.backends.engine.tensorrtllm import TensorRtLlm
from shoal.workers.backends.engine.transformers import Transformers
from shoal.workers.backends.engine.vllm import Vllm


class TensorRtLlmBackend(EngineBackend):
    describe = TensorRtLlm


class TransformersBackend(EngineBackend):
    describe = Transformers


class VllmBackend(EngineBackend):
    describe = Vllm
