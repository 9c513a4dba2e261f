"""Rules for shapes in which -1 stands for any size."""

from collections.abc import Sequence

from shoal.config.model import ANY_SIZE, Shape


def fits(shape: Sequence[int], dims: Sequence[int]) -> bool:
    """Whether the real `shape` is one of those that `dims` allows."""
    return len(shape) == len(dims) and all(
        wanted in (size, ANY_SIZE) for size, wanted in zip(shape, dims, strict=True)
    )


def reshape(shape: Shape, source: Shape, target: Shape) -> Shape:
    """Turn `shape`, which ends in a fit of `source`, into one that ends in a fit of `target`.

    A leading batch dimension is kept, and variable dimensions carry over in order.
    """
    lead = len(shape) - len(source)
    variable = (size for size, dim in zip(shape[lead:], source, strict=True) if dim == ANY_SIZE)
    return (*shape[:lead], *[next(variable) if dim == ANY_SIZE else dim for dim in target])
