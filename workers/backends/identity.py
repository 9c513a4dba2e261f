"""The `identity` backend, which returns each INPUTn as OUTPUTn.

It has no model, so it shows what the server itself costs. Its parameters, which are those of
Triton's identity backend, add delays that stand in for a model's work.
"""

import time
from collections.abc import Sequence

import numpy as np

from shoal.config.datatypes import BYTES
from shoal.config.model import ANY_SIZE, Config, ModelSpec, TensorSpec
from shoal.errors import ConfigError
from shoal.ipc.shm.tensors import DTYPES, Array
from shoal.workers.backends.interface import Backend, Context, Request, Response
from shoal.workers.backends.joining import model_dims
from shoal.workers.backends.options import OptionReader, integer

_INPUT, _OUTPUT = "INPUT", "OUTPUT"
_MAX_DELAY = 999_999_999


class IdentityBackend(Backend):
    inspectable = True

    def __init__(self, context: Context, config: Config) -> None:
        super().__init__(context, config)
        reader = OptionReader(context, config)
        index_in_group = int(context.instance.name.rpartition("_")[2])
        multiplier = reader.parameter("instance_wise_delay_multiplier", _delay) or 0
        delay_ms = reader.parameter("execute_delay_ms", _delay) or 0
        self._delay_s = delay_ms * max(multiplier * index_in_group, 1) / 1000
        self._creation_delay_s = reader.parameter("creation_delay_sec", _delay) or 0
        reader.ignore_unread()
        self._sources: dict[str, TensorSpec] = {}
        self._batched = False

    def verify(self, spec: ModelSpec) -> None:
        sources = _sources(spec)
        for index, output in enumerate(spec.outputs):
            if (source := sources.get(output.name)) is None:
                hint = "the identity backend returns INPUT0 as OUTPUT0, and so on"
                message = f"the output {output.name!r} has no input to copy"
                raise ConfigError(message, ("output", index, "name"), hint)
            if (source.datatype, model_dims(source)) != (output.datatype, model_dims(output)):
                raise ConfigError(
                    f"{output.name!r} is {output.datatype} {list(model_dims(output))}, "
                    f"and {source.name!r} is {source.datatype} {list(model_dims(source))}",
                    ("output", index),
                    "give both the same data_type and dims",
                )

    def initialize(self, spec: ModelSpec) -> None:
        self._sources = _sources(spec)
        self._batched = spec.max_batch_size > 0
        time.sleep(self._creation_delay_s)

    def execute(self, requests: Sequence[Request]) -> list[Response]:
        if self._delay_s:
            time.sleep(self._delay_s)
        return [
            Response({name: self._output(request, name) for name in request.outputs})
            for request in requests
        ]

    def _output(self, request: Request, name: str) -> Array:
        source = self._sources[name]
        if (array := request.inputs.get(source.name)) is not None:
            return array
        # An optional input that was left out gives zeros.
        shape = [request.rows] if self._batched else []
        shape += (1 if size == ANY_SIZE else size for size in model_dims(source))
        return np.full(shape, b"" if source.datatype == BYTES else 0, DTYPES[source.datatype])


def _sources(spec: ModelSpec) -> dict[str, TensorSpec]:
    """Map each OUTPUTn to the input that it copies."""
    inputs = (tensor for tensor in spec.inputs if tensor.name.startswith(_INPUT))
    return {_OUTPUT + tensor.name.removeprefix(_INPUT): tensor for tensor in inputs}


def _delay(text: str) -> int:
    if not 0 <= (value := integer(text)) <= _MAX_DELAY:
        raise ValueError(f"write a whole number from 0 to {_MAX_DELAY}")
    return value
