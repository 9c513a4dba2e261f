"""Joins a batch's inputs, runs the model once, and splits its outputs."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Final

import numpy as np

from shoal.config.datatypes import BYTES
from shoal.config.errors import Code, ConfigError, ShoalError
from shoal.config.model import Config, ModelSpec
from shoal.ipc.tensors import Array
from shoal.workers.backends.interface import Backend, Context, Request, Response
from shoal.workers.backends.onnx.completion import complete_config
from shoal.workers.backends.onnx.options import read_options
from shoal.workers.backends.onnx.session import Session
from shoal.workers.backends.onnx.verification import model_dims, verify_spec

_MODEL_FILENAME: Final = "model.onnx"

_Tensors = dict[str, Array]


class OnnxBackend(Backend):
    # Opening a model that has an operator library runs that library's code. For such a model,
    # `complete` and `verify` leave it closed, and `initialize` does the checking.
    inspectable = True

    def __init__(self, context: Context, config: Config) -> None:
        super().__init__(context, config)
        self._options = read_options(context, config)
        self._path = _find_model(context, config.get("default_model_filename") or _MODEL_FILENAME)

    @cached_property
    def _session(self) -> Session:
        return Session(self.context, self._path, self._options)

    def complete(self, config: Config) -> Config:
        if not self._options.op_libraries:
            signature = self._session.signature
            return complete_config(config, signature, self._options.default_max_batch_size)
        if not (config.get("input") and config.get("output")):
            raise ConfigError(
                "the configuration of a model with an operator library is not auto-completed",
                ("model_operations",),
                "list the model's inputs and outputs",
            )
        return config

    def verify(self, spec: ModelSpec) -> None:
        if not self._options.op_libraries:
            verify_spec(spec, self._session.signature)

    def initialize(self, spec: ModelSpec) -> None:
        signature = self._session.signature
        verify_spec(spec, signature)
        self._batches = spec.max_batch_size > 0
        self._string_inputs = [each.name for each in spec.inputs if each.datatype == BYTES]
        # A configuration cannot describe a scalar, so clients see one with dims such as [1].
        self._scalar_inputs = {name for name, each in signature.inputs.items() if not each.shape}
        self._scalar_output_dims = {
            each.name: dims for each in spec.outputs if set(dims := model_dims(each)) == {1}
        }

    def execute(self, requests: Sequence[Request]) -> Sequence[Response | ShoalError]:
        if not self._string_inputs:
            return self._run(requests, [request.inputs for request in requests])
        refusals: dict[int, ShoalError] = {}
        valid, inputs = [], []
        for index, request in enumerate(requests):
            try:
                inputs.append(_decode(request.inputs, self._string_inputs))
                valid.append(request)
            except ShoalError as error:
                refusals[index] = error
        responses = iter(self._run(valid, inputs))
        return [refusals.get(index) or next(responses) for index in range(len(requests))]

    def _run(self, requests: Sequence[Request], inputs: list[_Tensors]) -> list[Response]:
        if not (self._batches and requests):
            return [self._run_unbatched(*pair) for pair in zip(requests, inputs, strict=True)]
        wanted = list(dict.fromkeys(name for request in requests for name in request.outputs))
        outputs = self._session.run(wanted, _join(inputs))
        _check_rows(outputs, sum(request.rows for request in requests))
        responses = []
        end = 0
        for request in requests:
            start, end = end, end + request.rows
            responses.append(Response({name: outputs[name][start:end] for name in request.outputs}))
        return responses

    def _run_unbatched(self, request: Request, inputs: _Tensors) -> Response:
        inputs = _join([inputs])
        for name in self._scalar_inputs.intersection(inputs):
            inputs[name] = inputs[name].reshape(())
        outputs = self._session.run(request.outputs, inputs)
        for name, array in outputs.items():
            if array.ndim == 0:
                outputs[name] = array.reshape(self._scalar_output_dims.get(name, ()))
        return Response(outputs)


def _find_model(context: Context, filename: str) -> Path:
    path = Path(str(context.version), filename)
    if (context.directory / path).is_dir():
        path /= _MODEL_FILENAME
    if not (context.directory / path).is_file():
        raise ShoalError(f"the model's folder has no file {path}", Code.NOT_FOUND)
    return context.directory / path


def _decode(inputs: _Tensors, string_names: list[str]) -> _Tensors:
    """ONNX Runtime would take `b"ab"` for the text "b'ab'", so it is given only `str`."""
    decoded = dict(inputs)
    for name in filter(inputs.__contains__, string_names):
        decoded[name] = text = np.empty(inputs[name].shape, object)
        for index, element in enumerate(inputs[name].flat):
            try:
                text.flat[index] = element.decode()
            except UnicodeDecodeError:
                problem = f"element {index} is not UTF-8, which an ONNX string must be"
                raise ShoalError(f"input {name!r}: {problem}", Code.INVALID_ARG) from None
    return decoded


def _join(inputs: list[_Tensors]) -> _Tensors:
    """Stack the requests' rows. A lone request's inputs are read where they lie, if aligned."""
    if len(inputs) == 1:
        return {
            name: array if array.flags.aligned else array.copy()
            for name, array in inputs[0].items()
        }
    return {name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]}


def _check_rows(outputs: _Tensors, rows: int) -> None:
    for name, array in outputs.items():
        if array.shape[:1] != (rows,):
            raise ShoalError(
                f"output {name!r} has {_describe_rows(array)}, but the batch had {rows}; "
                "a model that does not give one row for each input row needs max_batch_size: 0",
                Code.INTERNAL,
            )


def _describe_rows(array: Array) -> str:
    if array.ndim == 0:
        return "no batch dimension"
    return "1 row" if len(array) == 1 else f"{len(array)} rows"
