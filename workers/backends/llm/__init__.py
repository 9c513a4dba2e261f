"""Language models, each run by an engine's own OpenAI server as a child of the worker."""

from shoal.workers.backends.llm.backend import EngineBackend
from shoal.workers.backends.llm.tensorrtllm import TensorRtLlm
from shoal.workers.backends.llm.transformers import Transformers
from shoal.workers.backends.llm.vllm import Vllm


class TensorRtLlmBackend(EngineBackend):
    describe = TensorRtLlm


class TransformersBackend(EngineBackend):
    describe = Transformers


class VllmBackend(EngineBackend):
    describe = Vllm
