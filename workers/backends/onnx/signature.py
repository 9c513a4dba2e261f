"""What an ONNX file says about its inputs and outputs."""

from typing import Any, Final

from msgspec import Struct

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.errors import ConfigError
from shoal.config.model import ANY_SIZE, Shape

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


class ModelTensor(Struct, frozen=True):
    name: str
    onnx_type: str  # Such as "tensor(float)".
    shape: Shape  # Empty for a scalar, and also where the file leaves the rank open.
    optional: bool = False
    is_initializer: bool = False  # A weight that a request may override.

    @property
    def datatype(self) -> str | None:
        """None for what a client cannot be sent: a sequence, a map or a rare element type."""
        return _DATATYPES.get(self.onnx_type)

    def require_datatype(self) -> str:
        if not self.datatype:
            raise ConfigError(
                f"the model's {self.name!r} is a {self.onnx_type}, which Shoal cannot serve",
                mend="export the model with a plain tensor there",
            )
        return self.datatype

    @property
    def can_batch(self) -> bool:
        return self.shape[:1] == (ANY_SIZE,)


class Signature(Struct, frozen=True):
    inputs: dict[str, ModelTensor]
    outputs: dict[str, ModelTensor]


def read_signature(session: Any) -> Signature:
    """Describe an `onnxruntime.InferenceSession`."""
    inputs = [_describe(node) for node in session.get_inputs()]
    inputs += [_describe(node, True) for node in session.get_overridable_initializers()]
    outputs = [_describe(node) for node in session.get_outputs()]
    return Signature({each.name: each for each in inputs}, {each.name: each for each in outputs})


def _describe(node: Any, is_initializer: bool = False) -> ModelTensor:
    # A variable size comes as a name or as None. A configuration can only write 0 as variable too.
    shape = tuple(size if isinstance(size, int) and size > 0 else ANY_SIZE for size in node.shape)
    optional = is_initializer or node.type.startswith("optional")
    return ModelTensor(node.name, node.type, shape, optional, is_initializer)
