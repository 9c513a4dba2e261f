"""Rules for shapes in which -1 stands for any size."""

from collections.abc import Sequence

from shoal.config.model import ANY_SIZE, Shape


def fits(shape: Sequence[int], dims: Sequence[int]) -> bool:
    """Whether the real `shape` is one of those that `dims` allows."""
    return len(shape) == len(dims) and all(
        wanted in (size, ANY_SIZE) for size, wanted in zip(shape, dims, strict=True)
    )


def rebatch(shape: Shape, dims: Shape, batched: bool) -> Shape:
    """Adapt a shape that an ensemble passes between a model that batches and one that does not.

    `dims` are the receiver's, without a batch dimension, and `batched` says whether the receiver
    has one. A batch dimension of 1 is added or dropped if that gives the rank that it expects.
    """
    if batched:
        return (1, *shape) if len(shape) == len(dims) else shape
    return shape[1:] if len(shape) == len(dims) + 1 and shape[0] == 1 else shape


def reshape(shape: Shape, source: Shape, target: Shape) -> Shape:
    """Apply a configuration's `reshape` to a real `shape`, from the dims `source` to `target`.

    A leading batch dimension is kept. Each -1 of `target` gets the size of the next -1 of `source`.
    """
    lead = len(shape) - len(source)
    variable = (size for size, dim in zip(shape[lead:], source, strict=True) if dim == ANY_SIZE)
    return (*shape[:lead], *[next(variable) if dim == ANY_SIZE else dim for dim in target])


def squeezed(dims: Shape) -> Shape:
    return tuple(dim for dim in dims if dim != 1)


def unsqueezed(shape: Shape, dims: Shape) -> Shape:
    """Put back the axes that `dims` fixes at 1, if `shape` lacks those and fits otherwise."""
    if not fits(shape, squeezed(dims)):
        return shape
    sizes = iter(shape)
    return tuple(1 if dim == 1 else next(sizes) for dim in dims)
