"""What an ONNX file says about its inputs and outputs."""

import re
from pathlib import Path
from typing import Any, Final

from msgspec.structs import replace

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import ANY_SIZE, Config
from shoal.workers.backends.onnx.graph_file import GraphFile, Label, read_graph_file
from shoal.workers.backends.signatures.configured_shapes import shape_for_unknown_rank
from shoal.workers.backends.signatures.model_signature import ModelSignature, ModelTensor

_ELEMENT_TYPES: Final = {name: datatype.numpy_name for name, datatype in DATATYPES.items()} | {
    "FP32": "float",
    "FP64": "double",
    BYTES: "string",
}
_DATATYPES: Final = {f"tensor({element})": name for name, element in _ELEMENT_TYPES.items()}
_SEQUENCES: Final = {f"seq({kind})": name for kind, name in _DATATYPES.items() if name != "BF16"}
_ZIP_MAPS: Final = ("seq(map(int64,tensor(float)))", "seq(map(string,tensor(float)))")


def read_signature(session: Any, path: Path) -> tuple[ModelSignature, dict[str, list[Label]]]:
    """Describe an `onnxruntime.InferenceSession`, and give the labels of its ZipMap outputs."""
    ports = [*session.get_inputs(), *session.get_outputs()]
    file = None
    if not all(node.shape for node in ports):
        file = read_graph_file(path, any(_bare_type(node) in _ZIP_MAPS for node in ports))
    inputs = [_describe(node, file) for node in session.get_inputs()]
    inputs += [_describe(node, None, True) for node in session.get_overridable_initializers()]
    outputs = [_describe_output(node, file) for node in session.get_outputs()]
    signature = ModelSignature(
        {each.name: each for each in inputs}, {each.name: each for each in outputs}
    )
    return signature, file.labels if file else {}


def with_configured_ranks(signature: ModelSignature, config: Config) -> ModelSignature:
    """Give each input whose rank the file leaves unknown the rank that the configuration has."""
    listed = {entry["name"] for entry in config["input"]}
    inputs = dict(signature.inputs)
    for name, tensor in inputs.items():
        is_left_out = tensor.optional and listed and name not in listed
        if tensor.rank_is_unknown and not is_left_out:
            shape = shape_for_unknown_rank(config, "input", name)
            inputs[name] = replace(tensor, shape=shape, rank_is_unknown=False)
    return ModelSignature(inputs, signature.outputs)


def _describe(node: Any, file: GraphFile | None, is_initializer: bool = False) -> ModelTensor:
    # A variable size comes as a name or as None. A size of 0 counts as variable too, because a
    # configuration has no other way to write it.
    shape = tuple(size if isinstance(size, int) and size > 0 else ANY_SIZE for size in node.shape)
    optional = is_initializer or node.type.startswith("optional")
    datatype = _DATATYPES.get(_bare_type(node))
    is_unknown = bool(datatype and not shape and file and node.name not in file.shapes)
    return ModelTensor(node.name, datatype, shape, optional, is_initializer, node.type, is_unknown)


def _describe_output(node: Any, file: GraphFile | None) -> ModelTensor:
    tensor, kind = _describe(node, file), _bare_type(node)
    if kind in _ZIP_MAPS and file and node.name in file.labels:
        return replace(tensor, datatype="FP32", shape=(ANY_SIZE, len(file.labels[node.name])))
    if kind not in _SEQUENCES:
        return tensor
    tensor = replace(tensor, datatype=_SEQUENCES[kind], is_sequence=True)
    if file and node.name in file.shapes:
        return replace(tensor, shape=(ANY_SIZE, *file.shapes[node.name]))
    return replace(tensor, rank_is_unknown=True)


def _bare_type(node: Any) -> str:
    """Return the node's type without any `optional(...)` around it."""
    return re.sub(r"^optional\((.*)\)$", r"\1", node.type)
