"""Compiles a model for its device, and runs each batch as one request."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Final

from shoal.config.model import Config, ModelSpec
from shoal.config.pbtxt.defaults import BATCHING_IS_OFF
from shoal.errors import Code, ConfigError, ShoalError
from shoal.ipc.messages.inference import SEQUENCE_START
from shoal.ipc.shm.tensors import DTYPES, Array
from shoal.workers.backends.casts import checked_cast
from shoal.workers.backends.interface import Context, Request, Response
from shoal.workers.backends.joined import JoinedBackend
from shoal.workers.backends.joining import Tensors
from shoal.workers.backends.openvino.graph import PreparedModel, declares_batch
from shoal.workers.backends.openvino.library import cause_of, import_openvino
from shoal.workers.backends.openvino.options import read_options
from shoal.workers.backends.openvino.wide_types import IntegerChecks, check_input, is_only_returned
from shoal.workers.backends.signatures.completion import complete_config
from shoal.workers.backends.signatures.verification import verify_spec

_log: Final = logging.getLogger(__name__)

_EXTENSION: Final = ("parameters", "CPU_EXTENSION_PATH")


class OpenVinoBackend(JoinedBackend):
    """Serves any model that OpenVINO can read, on the device that TARGET_DEVICE names."""

    # Loading an extension runs its code, so a model that has one is not opened until `initialize`.
    inspectable = True

    def __init__(self, context: Context, config: Config) -> None:
        super().__init__(context, config)
        self._config = config
        self._options = read_options(context, config)
        self._relative_path = f"{context.version}/{config['default_model_filename']}"
        if not (context.directory / self._relative_path).exists():
            message = f"the model's folder has no file {self._relative_path}"
            folder = context.version_directory
            if others := sorted(folder.glob("*.xml")) or sorted(folder.glob("*.onnx")):
                message += f'; write default_model_filename: "{others[0].name}"'
            raise ShoalError(message, Code.NOT_FOUND)
        if context.instance.devices:
            _log.warning("OpenVINO leaves this NVIDIA GPU idle; use kind: KIND_CPU")
        self._openvino = import_openvino()
        self._core = self._openvino.Core()
        # If the weights were mapped, overwriting the file would change the running model.
        self._core.set_property({"ENABLE_MMAP": False})

    @cached_property
    def _model(self) -> Any:
        if extension := self._options.extension:
            try:
                self._core.add_extension(extension)
            except RuntimeError as error:
                raise ConfigError(cause_of(error), _EXTENSION) from None
        path = self.context.directory / self._relative_path
        try:
            return self._core.read_model(str(path))
        except RuntimeError as error:
            cause = cause_of(error)
            if path.suffix == ".xml" and not (weights := path.with_suffix(".bin")).exists():
                cause = f"there is no {weights.name} beside it. {cause}"
            raise ShoalError(f"cannot load {self._relative_path}: {cause}") from None

    @cached_property
    def _graph(self) -> PreparedModel:
        return PreparedModel(self._model, self._config, self._options)

    def complete(self, config: Config) -> Config:
        if self._options.extension:
            if config["input"] and config["output"]:
                return config
            message = "the configuration of a model with an extension is not auto-completed"
            raise ConfigError(message, _EXTENSION, "list the model's inputs and outputs")
        # As in Triton, a variable first axis is a batch only if the model's layouts say so.
        batching_is_unset = not (
            config["max_batch_size"] or config["input"] or BATCHING_IS_OFF in config
        )
        if batching_is_unset and declares_batch(self._model):
            self._config = config | {"max_batch_size": self._options.default_max_batch_size}
            return complete_config(self._config, self._graph.signature, 0)
        return complete_config(config, self._graph.signature, 0)

    def verify(self, spec: ModelSpec) -> None:
        if not self._options.extension:
            verify_spec(spec, self._graph.signature)

    def initialize(self, spec: ModelSpec) -> None:
        super().initialize(spec)
        graph, options = self._graph, self._options
        verify_spec(spec, graph.signature)
        ports = zip(graph.signature.inputs, graph.model.inputs, strict=True)
        # The inputs that OpenVINO may convert to a narrower type, and so must be checked.
        self._narrowed = {name for name, port in ports if not is_only_returned(port)}
        self._integers = IntegerChecks(graph.model)
        try:
            compiled = self._core.compile_model(graph.model, options.device, options.properties)
        except RuntimeError as error:
            devices = ", ".join(self._core.available_devices)
            problem = (
                f"cannot compile {self._relative_path} for {options.device} (there is {devices})"
            )
            raise ShoalError(f"{problem}: {cause_of(error)}") from None
        self._request = compiled.create_infer_request()
        # A model's variables would carry one client's data to the next, so they are reset before
        # each run, unless they are the state of a sequence.
        has_variables = bool(self._request.query_state())
        self._resets_state = has_variables and not spec.sequences
        # A model that is told when each sequence starts manages its variables itself.
        sequences = spec.sequences if has_variables else None
        self._resets_at_start = sequences is not None and not sequences.controls
        if self._resets_at_start and sequences is not None and sequences.slots > 1:
            raise ConfigError(
                f"{sequences.slots} sequences would share the model's one set of variables",
                ("sequence_batching",),
                "give each instance one slot, with max_batch_size or max_candidate_sequences",
            )
        self._fixed_rows = graph.fixed_rows
        # The signature lists the tensors in the order of the model's ports.
        self._inputs = {
            name: (index, DTYPES[own])
            for index, name in enumerate(graph.signature.inputs)
            if (own := graph.input_datatypes[index])
        }
        self._scalars = {name for name, each in graph.signature.inputs.items() if not each.shape}
        self._outputs = {
            each.name: (index, DTYPES[own], DTYPES[each.datatype])
            for index, each in enumerate(graph.signature.outputs.values())
            if each.datatype and (own := graph.output_datatypes[index])
        }
        del self._graph, self._model  # The compiled model has weights of its own.

    def execute(self, requests: Sequence[Request]) -> Sequence[Response]:
        if self._resets_at_start and requests[0].flags & SEQUENCE_START:
            self._request.reset_state()
        return super().execute(requests)

    def run(self, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        try:
            for name, (index, own) in self._inputs.items():
                array = inputs[name].reshape(()) if name in self._scalars else inputs[name]
                array = checked_cast(array, own, f"input {name!r}", Code.INVALID_ARG)
                if name in self._narrowed:
                    check_input(name, array)
                self._write(self._request.get_input_tensor(index), array)
            if self._resets_state:
                self._request.reset_state()
            self._request.infer(share_outputs=True)
            self._integers.check(self._request)
        except RuntimeError as error:
            raise ShoalError(cause_of(error), Code.INTERNAL) from None
        outputs = {}
        for name in wanted:
            index, own, served = self._outputs[name]
            # OpenVINO presents BF16 data as FP16, so the view restores the true type.
            array = self._request.get_output_tensor(index).data.view(own)
            if self._fixed_rows and array.shape[:1] == (self._fixed_rows,):
                array = array[: len(inputs[next(iter(self._inputs))])]
            outputs[name] = checked_cast(array, served, f"output {name!r}", Code.INTERNAL).copy()
        return outputs

    def _write(self, tensor: Any, array: Array) -> None:
        """Copy an input into OpenVINO's own tensor, and pad it to any fixed batch size.

        The array is not shared, because OpenVINO would keep a reference to it after the run.
        """
        shape = (self._fixed_rows, *array.shape[1:]) if self._fixed_rows else array.shape
        tensor.shape = self._openvino.Shape(shape)
        target = tensor.data.view(array.dtype)
        if self._fixed_rows:
            # The padding repeats a real row, because a row of zeros may not be valid for the model.
            target[len(array) :] = array[:1] if len(array) else 0
            target = target[: len(array)]
        target[...] = array
