"""Reads what a SavedModel or a GraphDef says about its tensors, without running any of it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Final

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import ANY_SIZE, Config
from shoal.errors import Code, ConfigError, ShoalError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.signatures.configured_shapes import Side, shape_for_unknown_rank
from shoal.workers.backends.signatures.model_signature import ModelSignature, ModelTensor
from shoal.workers.backends.signatures.supplied import supplied_inputs
from shoal.workers.backends.tensorflow.library import cause_of, import_tensorflow
from shoal.workers.backends.tensorflow.options import TensorFlowOptions

_DATATYPES: Final = {each.numpy_name: name for name, each in DATATYPES.items()} | {"string": BYTES}
_DEFAULT_SIGNATURE: Final = "serving_default"
_KERAS_SUFFIXES: Final = (".keras", ".h5")


class TensorFlowModel(ABC):
    """A model's file, read but not yet run. A subclass describes its tensors by calling `_add`."""

    def __init__(self, config: Config) -> None:
        self._tf = import_tensorflow()
        self._config = config
        self.signature = ModelSignature({}, {})
        # These map a tensor's name in the configuration to its name in the graph.
        self.feeds: dict[str, str] = {}
        self.fetches: dict[str, str] = {}

    @abstractmethod
    def restore(self, session: Any) -> None:
        """Load the model into the session's graph, which must be the default graph."""

    def _add(self, side: Side, name: str, info: Any) -> None:
        """Add the tensor that `info`, a `TensorInfo`, describes to the signature."""
        tensors = self.signature.inputs if side == "input" else self.signature.outputs
        if info.WhichOneof("encoding") != "name":
            tensors[name] = ModelTensor(name, None, (), native_type="sparse or ragged tensor")
            return
        (self.feeds if side == "input" else self.fetches)[name] = info.name
        element = self._tf.as_dtype(info.dtype).base_dtype.name
        shape = tuple(each.size if each.size > 0 else ANY_SIZE for each in info.tensor_shape.dim)
        if info.tensor_shape.unknown_rank:
            shape = shape_for_unknown_rank(self._config, side, name)
        native = f"tensor of {element}"
        tensors[name] = ModelTensor(name, _DATATYPES.get(element), shape, native_type=native)


class SavedModel(TensorFlowModel):
    """One signature of one graph in a SavedModel, as the model's parameters choose them."""

    def __init__(self, path: Path, config: Config, options: TensorFlowOptions) -> None:
        super().__init__(config)
        self._tags = options.tags
        # TensorFlow's public loaders, which wrap this one, cannot read a model without running it.
        from tensorflow.python.saved_model.loader_impl import SavedModelLoader

        self._loader = SavedModelLoader(str(path))
        stored = self._loader.saved_model.meta_graphs
        graphs = {frozenset(graph.meta_info_def.tags): graph for graph in stored}
        if options.tags not in graphs:
            tagged = ", ".join(repr(",".join(sorted(tags))) for tags in graphs) or "nothing"
            message = f"the model has no graph with the tag {','.join(sorted(options.tags))!r}"
            hint = f"set the parameter TF_GRAPH_TAG; its graphs are tagged {tagged}"
            raise ConfigError(message, ("parameters", "TF_GRAPH_TAG"), hint)
        signature = _choose_signature(graphs[options.tags].signature_def, options.signature)
        for name in sorted(signature.inputs):
            self._add("input", name, signature.inputs[name])
        for name in sorted(signature.outputs):
            self._add("output", name, signature.outputs[name])

    def restore(self, session: Any) -> None:
        self._loader.load(session, list(self._tags), clear_devices=True)
        del self._loader  # This frees a second copy of the graph's constants.


class GraphDef(TensorFlowModel):
    """A bare graph. It has no signature, so the configuration must name its inputs and outputs."""

    def __init__(self, path: Path, config: Config) -> None:
        super().__init__(config)
        if not (config["input"] and config["output"]):
            message = "a GraphDef does not say which tensors are its inputs and outputs"
            raise ConfigError(message, hint="list both in config.pbtxt")
        self._definition = self._tf.compat.v1.GraphDef.FromString(path.read_bytes())
        for node in self._definition.node:
            node.device = ""
        with self._tf.Graph().as_default() as graph:
            self._tf.import_graph_def(self._definition, name="")
            states = config.get("sequence_batching", {}).get("state", ())
            for name in [each["name"] for each in config["input"]] + list(supplied_inputs(config)):
                self._add("input", name, self._describe(graph, "input", name))
            kept = [state["output_name"] for state in states]
            for name in [each["name"] for each in config["output"]] + kept:
                self._add("output", name, self._describe(graph, "output", name))

    def _describe(self, graph: Any, side: Side, name: str) -> Any:
        try:
            tensor = graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
        except (KeyError, ValueError):
            hint = "give the name of a node, or NODE:INDEX"
            raise ConfigError(f"{side} {name!r} is not in the model", (side,), hint) from None
        dtype, shape = tensor.dtype.as_datatype_enum, tensor.shape.as_proto()
        return self._tf.compat.v1.TensorInfo(name=tensor.name, dtype=dtype, tensor_shape=shape)

    def restore(self, session: Any) -> None:
        self._tf.import_graph_def(self._definition, name="")
        del self._definition  # This frees a second copy of the weights.


def read_model(context: Context, config: Config, options: TensorFlowOptions) -> TensorFlowModel:
    relative_path = f"{context.version}/{config['default_model_filename']}"
    path = context.directory / relative_path
    is_graphdef = config["platform"] == "tensorflow_graphdef"
    needed = [""] if is_graphdef else ["/saved_model.pb", "/saved_model.pbtxt"]
    if not any(Path(f"{path}{name}").is_file() for name in needed):
        message = f"the model's folder has no file {relative_path}{needed[0]}"
        if (context.version_directory / "saved_model.pb").is_file():
            message += f"; move the SavedModel's files into the folder {relative_path}"
        elif not is_graphdef and _has_keras_file(context.version_directory):
            export = f'model.export(".../{relative_path}")'
            message += f"; Keras files are not served, so write it with {export}"
        raise ShoalError(message, Code.NOT_FOUND)
    try:
        return GraphDef(path, config) if is_graphdef else SavedModel(path, config, options)
    except ShoalError:
        raise
    except Exception as error:  # TensorFlow's and protobuf's errors have no other common base.
        cause = cause_of(error).replace(f"{context.directory}/", "")
        raise ShoalError(f"cannot load {relative_path}{needed[0]}: {cause}") from None


def _has_keras_file(folder: Path) -> bool:
    return any(path.suffix in _KERAS_SUFFIXES for path in folder.glob("*"))


def _choose_signature(signatures: Any, wanted: str | None) -> Any:
    names = sorted(name for name in signatures if not name.startswith("__saved_model_"))
    name = wanted or (names[0] if len(names) == 1 else _DEFAULT_SIGNATURE)
    if name in names:
        return signatures[name]
    hint = "save it with one: tf.saved_model.save(model, path, signatures=...)"
    if names:
        hint = f"set the parameter TF_SIGNATURE_DEF to one of {', '.join(map(repr, names))}"
    message = f"the model has no signature {name!r}"
    raise ConfigError(message, ("parameters", "TF_SIGNATURE_DEF"), hint)
