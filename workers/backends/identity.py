"""The `identity` backend, which returns each INPUTn as OUTPUTn. It measures the server alone."""

import time
from collections.abc import Sequence

import numpy as np

from shoal.config.datatypes import BYTES
from shoal.config.model import ANY_SIZE, Config, ModelSpec, TensorSpec
from shoal.errors import ConfigError
from shoal.ipc.shm.tensors import DTYPES, Array
from shoal.workers.backends.interface import Backend, Context, Request, Response
from shoal.workers.backends.joining import model_dims

_INPUT, _OUTPUT = "INPUT", "OUTPUT"


class IdentityBackend(Backend):
    inspectable = True

    def __init__(self, context: Context, config: Config) -> None:
        super().__init__(context, config)
        place = int(context.instance.name.rpartition("_")[2])  # In its instance group.
        factor = max(_number(config, "instance_wise_delay_multiplier") * place, 1)
        self._delay_s = _number(config, "execute_delay_ms") * factor / 1000
        self._creation_delay_s = _number(config, "creation_delay_sec")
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
    """Each input, by the name of the output that copies it."""
    inputs = (tensor for tensor in spec.inputs if tensor.name.startswith(_INPUT))
    return {_OUTPUT + tensor.name.removeprefix(_INPUT): tensor for tensor in inputs}


def _number(config: Config, key: str) -> int:
    text = config["parameters"].get(key, {}).get("string_value", "").strip() or "0"
    if not (text.isdecimal() and len(text) < 10):
        field = ("parameters", key, "string_value")
        raise ConfigError(f"{key} cannot be {text!r}", field, 'give a whole number, such as "10"')
    return int(text)
