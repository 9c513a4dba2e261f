"""Holds an output against its declaration, alike in a worker and under `shoal.testing`."""

from collections.abc import Callable

from shoal.config.model import ModelSpec, Shape, TensorSpec
from shoal.config.shapes import fits, reshape, squeezed


class OutputShapes:
    def __init__(self, spec: ModelSpec, on_mismatch: Callable[[str, str], None]) -> None:
        """`on_mismatch` gets the name of an output that is not as declared, and how it differs."""
        self._batched = spec.max_batch_size > 0
        self._squeezes = spec.squeezes_outputs
        self._on_mismatch = on_mismatch

    def for_client(self, declared: TensorSpec, datatype: str, shape: Shape, rows: int) -> Shape:
        """Undo any `reshape`. A shape that does not fit is left as it is."""
        dims = declared.dims if declared.reshape is None else declared.reshape
        if self._squeezes and declared.reshape is None:
            dims = squeezed(dims)
        expected = (rows, *dims) if self._batched else dims
        matches = fits(shape, expected)
        if not matches or datatype != declared.datatype:
            self._on_mismatch(
                declared.name,
                f"output {declared.name!r} is {datatype} {list(shape)}, "
                f"but the configuration declares {declared.datatype} {list(expected)}",
            )
        if matches and declared.reshape is not None:
            return reshape(shape, declared.reshape, declared.dims)
        return shape
