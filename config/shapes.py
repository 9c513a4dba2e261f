"""Rules for shapes in which -1 stands for any size."""

from collections.abc import Sequence

from shoal.config.model import ANY_SIZE, Shape


def fits(shape: Sequence[int], dims: Sequence[int]) -> bool:
    """Whether the real `shape` is one of those that `dims` allows."""
    return len(shape) == len(dims) and all(
        wanted in (size, ANY_SIZE) for size, wanted in zip(shape, dims, strict=True)
    )


def rebatch(shape: Shape, dims: Shape, batched: bool) -> Shape:
    """Pass a tensor between a model that batches and one that does not, as an ensemble does.

    If that is all that keeps `shape` from the rank of `dims`, a batch dimension of 1 is added or
    dropped. `batched` is about the receiver, whose `dims` leave that dimension out.
    """
    if batched:
        return (1, *shape) if len(shape) == len(dims) else shape
    return shape[1:] if len(shape) == len(dims) + 1 and shape[0] == 1 else shape


def reshape(shape: Shape, source: Shape, target: Shape) -> Shape:
    """Turn `shape`, which ends in a fit of `source`, into one that ends in a fit of `target`.

    A leading batch dimension is kept, and variable dimensions carry over in order.
    """
    lead = len(shape) - len(source)
    variable = (size for size, dim in zip(shape[lead:], source, strict=True) if dim == ANY_SIZE)
    return (*shape[:lead], *[next(variable) if dim == ANY_SIZE else dim for dim in target])


def squeezed(dims: Shape) -> Shape:
    return tuple(dim for dim in dims if dim != 1)


def unsqueezed(shape: Shape, dims: Shape) -> Shape:
    """`shape` with the axes that `dims` fixes at 1, if they are all that it lacks."""
    if not fits(shape, squeezed(dims)):
        return shape
    sizes = iter(shape)
    return tuple(1 if dim == 1 else next(sizes) for dim in dims)
