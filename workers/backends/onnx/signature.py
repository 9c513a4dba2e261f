"""What an ONNX file says about its inputs and outputs."""

from typing import Any, Final

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import ANY_SIZE
from shoal.workers.backends.signature import ModelSignature, ModelTensor

_ELEMENT_TYPES: Final = {name: datatype.numpy_name for name, datatype in DATATYPES.items()} | {
    "FP32": "float",
    "FP64": "double",
    BYTES: "string",
}
_DATATYPES: Final = {
    form.format(element): datatype
    for datatype, element in _ELEMENT_TYPES.items()
    for form in ("tensor({})", "optional(tensor({}))")
}


def read_signature(session: Any) -> ModelSignature:
    """Describe an `onnxruntime.InferenceSession`."""
    inputs = [_describe(node) for node in session.get_inputs()]
    inputs += [_describe(node, True) for node in session.get_overridable_initializers()]
    outputs = [_describe(node) for node in session.get_outputs()]
    return ModelSignature(
        {each.name: each for each in inputs}, {each.name: each for each in outputs}
    )


def _describe(node: Any, is_initializer: bool = False) -> ModelTensor:
    # A variable size comes as a name or as None. A configuration can only write 0 as variable too.
    shape = tuple(size if isinstance(size, int) and size > 0 else ANY_SIZE for size in node.shape)
    optional = is_initializer or node.type.startswith("optional")
    datatype = _DATATYPES.get(node.type)
    return ModelTensor(node.name, datatype, shape, optional, is_initializer, node.type)
