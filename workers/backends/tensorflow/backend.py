"""Runs each batch as one step of a session."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from shoal.config.model import Config, ModelSpec
from shoal.errors import Code, ShoalError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.joined import JoinedBackend
from shoal.workers.backends.joining import Tensors
from shoal.workers.backends.signatures.completion import complete_config
from shoal.workers.backends.signatures.verification import verify_spec
from shoal.workers.backends.tensorflow.formats import TensorFlowModel, read_model
from shoal.workers.backends.tensorflow.library import cause_of, import_tensorflow
from shoal.workers.backends.tensorflow.options import read_options
from shoal.workers.backends.tensorflow.session import load_op_libraries, open_session


class TensorFlowBackend(JoinedBackend):
    """Serves a SavedModel or a GraphDef."""

    # None of the model's code runs before `initialize`. The backend is not `repeatable`, because a
    # run may change the model's variables.
    inspectable = True

    def __init__(self, context: Context, config: Config) -> None:
        super().__init__(context, config)
        self._config = config
        self._options = read_options(context, config)
        self._errors = import_tensorflow().errors
        # A GraphDef cannot be read until its operator libraries are loaded, which `initialize`
        # does.
        is_graphdef = config["platform"] == "tensorflow_graphdef"
        self._is_readable = not (is_graphdef and self._options.op_libraries)

    @cached_property
    def _model(self) -> TensorFlowModel:
        return read_model(self.context, self._config, self._options)

    def complete(self, config: Config) -> Config:
        if not self._is_readable:
            return config
        signature = self._model.signature
        return complete_config(config, signature, self._options.default_max_batch_size)

    def verify(self, spec: ModelSpec) -> None:
        if self._is_readable:
            verify_spec(spec, self._model.signature)

    def initialize(self, spec: ModelSpec) -> None:
        super().initialize(spec)
        load_op_libraries(self.context, self._options.op_libraries)
        verify_spec(spec, self._model.signature)
        self._session = open_session(self.context, self._model, self._options)
        find = self._session.graph.get_tensor_by_name
        self._feeds = {name: find(each) for name, each in self._model.feeds.items()}
        self._fetches = {name: find(each) for name, each in self._model.fetches.items()}
        inputs = self._model.signature.inputs
        for name, tensor in self._feeds.items():
            # A session casts what it is fed to the graph's type without checking the values, so a
            # wrong signature would give wrong answers.
            actual = f"tensor of {tensor.dtype.base_dtype.name}"
            if actual != inputs[name].native_type:
                problem = f"is a {inputs[name].native_type} in the signature, but a {actual}"
                raise ShoalError(f"input {name!r} {problem} in the graph; save the model again")
        self._scalars = {name for name, each in inputs.items() if not each.shape}

    def run(self, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        feeds = {}
        for name, tensor in self._feeds.items():
            array = inputs[name].reshape(()) if name in self._scalars else inputs[name]
            # TensorFlow borrows an array's memory, and a variable may keep it for good.
            feeds[tensor] = array if array.flags.owndata else array.copy()
        try:
            values = self._session.run([self._fetches[name] for name in wanted], feeds)
        except self._errors.OpError as error:
            is_invalid = isinstance(error, self._errors.InvalidArgumentError)
            code = Code.INVALID_ARG if is_invalid else Code.INTERNAL
            raise ShoalError(cause_of(error), code) from None
        return {
            name: np.asarray(value, object if isinstance(value, bytes) else None)
            for name, value in zip(wanted, values, strict=True)
        }

    def finalize(self) -> None:
        self._session.close()
