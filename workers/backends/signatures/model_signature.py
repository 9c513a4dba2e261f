"""What a model's file says about its inputs and outputs, whichever library read it."""

from msgspec import Struct

from shoal.config.model import ANY_SIZE, Shape
from shoal.errors import ConfigError


class ModelTensor(Struct, frozen=True):
    """One input or output, as the model's file describes it."""

    name: str
    # None if the protocol has no datatype for it, as for a map, a sparse tensor or FP8.
    datatype: str | None
    # The whole shape, with any batch dimension. It is empty for a scalar, and also if the file does
    # not give the rank.
    shape: Shape
    optional: bool = False
    is_initializer: bool = False  # A weight that a request may override.
    native_type: str = ""  # The library's name for the type, to show when `datatype` is None.
    rank_is_unknown: bool = False  # True if `shape` is empty because the rank is unknown.
    is_sequence: bool = False  # True for a list of tensors, whose axis 0 counts tensors, not rows.

    def require_datatype(self) -> str:
        if not self.datatype:
            raise ConfigError(
                f"the model's {self.name!r} is a {self.native_type}, which Shoal cannot serve",
                hint="export the model with a plain tensor there",
            )
        return self.datatype

    @property
    def can_batch(self) -> bool:
        return self.shape[:1] == (ANY_SIZE,)


class ModelSignature(Struct, frozen=True):
    """A model's inputs and outputs by name, in the model's own order."""

    inputs: dict[str, ModelTensor]
    outputs: dict[str, ModelTensor]
