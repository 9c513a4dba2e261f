"""What a model's file says about its inputs and outputs, whichever library read it.

`completion.complete_config` fills a configuration from a `ModelSignature`, and
`verification.verify_spec` holds one against it.
"""

from msgspec import Struct

from shoal.config.model import ANY_SIZE, Shape
from shoal.errors import ConfigError


class ModelTensor(Struct, frozen=True):
    name: str
    # None for what a client cannot be sent: a map, a sparse tensor or a rare element type.
    datatype: str | None
    shape: Shape  # Whole. Empty for a scalar, and also where the file leaves the rank open.
    optional: bool = False
    is_initializer: bool = False  # A weight that a request may override.
    native_type: str = ""  # The library's word for its type, for when it has no `datatype`.
    rank_is_open: bool = False  # Its empty `shape` is known not to mean a scalar.
    is_sequence: bool = False  # Its first axis counts the tensors of a sequence, and not rows.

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
    inputs: dict[str, ModelTensor]
    outputs: dict[str, ModelTensor]


Signature = ModelSignature  # Backends of other packages may import it by this name.
