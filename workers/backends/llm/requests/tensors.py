"""A language model's tensors: those of Triton's vLLM backend, and a pair for the OpenAI routes."""

from collections.abc import Iterator, Sequence
from typing import Any, Final, Protocol

import numpy as np

from shoal.config.datatypes import DATATYPES
from shoal.config.model import Config, ModelSpec, TensorSpec
from shoal.errors import ConfigError, ShoalError
from shoal.ipc.shm.tensors import Array
from shoal.workers.backends.joining import Tensors
from shoal.workers.backends.llm.process.connection import Json
from shoal.workers.backends.llm.requests.engine_request import EngineRequest

_INPUTS: Final = {  # Each has its datatype and its one dimension.
    "text_input": ("BYTES", 1),
    "image": ("BYTES", -1),
    "stream": ("BOOL", 1),
    "sampling_parameters": ("BYTES", 1),
    "exclude_input_in_output": ("BOOL", 1),
    "return_finish_reason": ("BOOL", 1),
    "return_cumulative_logprob": ("BOOL", 1),
    "return_logprobs": ("BOOL", 1),
    "return_num_input_tokens": ("BOOL", 1),
    "return_num_output_tokens": ("BOOL", 1),
    "openai_request": ("BYTES", 1),
}
_OUTPUTS: Final = {
    "text_output": ("BYTES", -1),
    "finish_reason": ("BYTES", -1),
    "cumulative_logprob": ("FP32", -1),
    "logprobs": ("BYTES", -1),
    "num_input_tokens": ("UINT32", 1),
    "num_output_tokens": ("UINT32", -1),
    "openai_response": ("BYTES", 1),
}


class RequestFormat(Protocol):
    """Reads a request from its input tensors, and writes its responses as output tensors.

    It outlives the request's batch, so it must keep no view of the inputs.
    """

    fields: Json  # The fields of an OpenAI request, not yet validated.
    streamed: bool

    def responses(self, engine_request: EngineRequest) -> Iterator[tuple[Tensors | None, bool]]:
        """Run the request, and yield each response's outputs and whether it is the last."""


def with_tensors(config: Config) -> Config:
    """Return `config` with the tensors that it leaves out. The model is decoupled by default."""
    added: Config = {}
    for field, known in (("input", _INPUTS), ("output", _OUTPUTS)):
        written = {tensor["name"] for tensor in config[field]}
        added[field] = config[field] + [
            {"name": name, "data_type": DATATYPES[datatype].config_name, "dims": [size]}
            | ({"optional": True} if field == "input" else {})
            for name, (datatype, size) in known.items()
            if name not in written
        ]
    return {"model_transaction_policy": {"decoupled": True}} | config | added


def verify_tensors(spec: ModelSpec) -> None:
    """Raise `ConfigError` for a tensor that an engine cannot take or give.

    An unknown input is allowed. It is a sampling parameter, and is checked in each request.
    """
    for index, tensor in enumerate(spec.inputs):
        if tensor.name == "input_ids":
            raise ConfigError(
                "an engine takes text and gives text, not token ids",
                ("input", index, "name"),
                "remove the inputs and outputs, and the steps that tokenize and detokenize; "
                "then send text_input, and read text_output",
            )
    _verify("input", spec.inputs, _INPUTS)
    _verify("output", spec.outputs, _OUTPUTS)
    for index, tensor in enumerate(spec.outputs):
        if tensor.name not in _OUTPUTS:
            message, hint = f"an engine has no output {tensor.name!r}", "remove it"
            raise ConfigError(message, ("output", index, "name"), hint)
    if not any(tensor.name == "text_output" for tensor in spec.outputs):
        hint = "declare it and text_input, or leave out --disable-auto-complete-config"
        raise ConfigError("the output text_output is not declared", ("output",), hint)


def elements(name: str, array: Array) -> list[Any]:
    """Copy an input's elements into a list of Python values, with bytes decoded as UTF-8."""
    try:
        return [one.decode() if isinstance(one, bytes) else one for one in array.ravel().tolist()]
    except UnicodeDecodeError as error:
        raise ShoalError(f"input {name!r} is not UTF-8: {error.reason}") from None


def strings(values: Sequence[str | bytes]) -> Array:
    return np.array([one.encode() if isinstance(one, str) else one for one in values], object)


def _verify(field: str, tensors: Sequence[TensorSpec], known: dict[str, tuple[str, int]]) -> None:
    for index, tensor in enumerate(tensors):
        datatype, _ = known.get(tensor.name, (tensor.datatype, 0))
        if tensor.datatype != datatype:
            hint = f"write data_type: {DATATYPES[datatype].config_name}"
            raise ConfigError(f"{tensor.name} is {datatype}", (field, index, "data_type"), hint)
