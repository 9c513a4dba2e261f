"""Finds the shapes that AOTInductor's machine code assumes, and checks each batch against them.

Given another shape, that code reads and writes out of bounds. Its own checks are off unless
AOTI_RUNTIME_CHECK_INPUTS is set, and then they refuse a batch of one row. So the shapes are read
from the C++ source in the archive. Source that is not understood raises `ValueError`, and the model
does not load.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Final

from msgspec import Struct

from shoal.config.model import Shape
from shoal.errors import ShoalError

_INPUT_COUNT: Final = re.compile(r"AOTInductorModelBase\(\s*(\d+),")
_CHECK_FUNCTION: Final = re.compile(
    r"static void check_input_\d+\((.*?)^}", re.DOTALL | re.MULTILINE
)
_HANDLE: Final = re.compile(r"ConstantHandle (\w+) = ")
_DTYPE: Final = re.compile(r"_expected_dtype = aoti_torch_dtype_(\w+)\(\)")
_EQUAL: Final = re.compile(r"if \((\d+) != \w+_(size|stride)\[(\d+)\]\)")
_BOUND: Final = re.compile(r"if \(\w+_size\[(\d+)\] ([<>]) (\d+)\)")
_SYMBOL: Final = re.compile(r"int64_t (\w+) = (\w+)_size\[(\d+)\];")
_ASSERTED: Final = re.compile(r'assert_size_stride\((\w+), \{([^}]*)\}, \{([^}]*)\}, "input"')
_FACTOR: Final = re.compile(r"(-?\d+)L*|\((-\d+)L*\)|([su]\d+)")
_ASSUMED_LOW: Final = 2  # The compiler takes every variable size to be at least this.
_ALLOW_ONE: Final = "; compile it with aot_inductor.check_lowerbound off to allow 1"


class Polynomial(Struct, frozen=True):
    """A size or stride, as a sum of products of symbols.

    A symbol, such as s0, is a variable size.
    """

    terms: tuple[tuple[int, tuple[str, ...]], ...]  # Each term is a number times some symbols.

    @property
    def symbols(self) -> list[str]:
        return [symbol for _, symbols in self.terms for symbol in symbols]

    def value(self, sizes: Mapping[str, int]) -> int:
        return sum(math.prod(map(sizes.__getitem__, names), start=n) for n, names in self.terms)


class Axis(Struct, frozen=True):
    """The sizes that one axis may have: `scale * symbol + offset`, from `low` to `high`."""

    size: Polynomial
    low: int = 1
    high: int | None = None
    symbol: str = ""  # Empty for a fixed size, which is then `offset`.
    scale: int = 1
    offset: int = 0


class CompiledInput(Struct, frozen=True):
    """One input, as the machine code expects it."""

    dtype: str
    axes: tuple[Axis, ...]
    strides: tuple[Polynomial, ...] = ()  # Empty if the tensor is contiguous.


def read_inputs(source: str) -> list[CompiledInput]:
    """Read each input's datatype, shape and strides from the archive's C++ source."""
    checks = _CHECK_FUNCTION.findall(source)
    if not (count := _INPUT_COUNT.search(source)) or int(count[1]) != len(checks):
        raise ValueError("it does not describe each input")
    asserted = {name: (sizes, strides) for name, sizes, strides in _ASSERTED.findall(source)}
    symbols = {(name, int(axis)): symbol for symbol, name, axis in _SYMBOL.findall(source)}
    # The symbols met so far, by axis and bounds.
    seen: dict[tuple[int, int, int | None], set[str]] = {}
    body = source.partition("::run_impl")[2]
    inputs: list[CompiledInput] = []
    for check in checks:
        if not (handle := _HANDLE.search(check)) or not (dtype := _DTYPE.search(check)):
            raise ValueError("an input is not a tensor")
        name = handle[1]
        equal = {(what, int(axis)): int(n) for n, what, axis in _EQUAL.findall(check)}
        bounds = {(sign, int(axis)): int(n) for axis, sign, n in _BOUND.findall(check)}
        sizes, strides = map(_polynomials, asserted.get(name, ("", "")))
        rank = len(sizes) or max((axis + 1 for _, axis in equal | bounds), default=0)
        axes = []
        for axis in range(rank):
            low, high = max(bounds.get(("<", axis), 1), 1), bounds.get((">", axis))
            alike = seen.setdefault((axis, low, high), set())
            if sizes:
                size = sizes[axis]
            elif ("size", axis) in equal:
                size = _polynomial(str(equal["size", axis]))
            elif symbol := symbols.get((name, axis)):
                size = _polynomial(symbol)
            elif re.search(rf"\b{name}_size\[{axis}\]", body):
                raise ValueError(f"axis {axis} of input {len(inputs)} is derived from another size")
            # A source that asserts shapes does so for every input that it reads. So this input is
            # unused, and its size is free.
            elif asserted:
                size = Polynomial(((1, (f"{name}.{axis}",)),))
            elif len(alike) == 1:  # The axis has no symbol of its own, so it shares an earlier one.
                size = _polynomial(*alike)
            else:
                raise ValueError(f"nothing says what axis {axis} of input {len(inputs)} equals")
            alike.update(size.symbols)
            axes.append(_axis(size, low, high))
        if not strides:
            _require_contiguous(axes, equal)
        elif _is_contiguous(axes, strides):
            strides = ()
        inputs.append(CompiledInput(dtype[1], tuple(axes), strides))
    return inputs


def check_shapes(
    inputs: Sequence[CompiledInput], shapes: Sequence[Shape], names: Sequence[str], batched: bool
) -> dict[str, int]:
    """Raise `ShoalError` unless the code can take these shapes. Return each symbol's value."""
    sizes: dict[str, int] = {}
    for compiled, shape, name in zip(inputs, shapes, names, strict=True):
        if len(shape) != len(compiled.axes):
            raise _shape_error(name, shape, f"{len(compiled.axes)} axes")
        for index, (axis, size) in enumerate(zip(compiled.axes, shape, strict=True)):
            expected = axis.offset
            if axis.symbol:
                # A model that batches treats all rows alike, so it is safe with one row even though
                # the compiler assumed two.
                is_rows = batched and index == 0 and axis.low == _ASSUMED_LOW
                if size < (1 if is_rows else axis.low):
                    hint = _ALLOW_ONE if (size, axis.low) == (1, _ASSUMED_LOW) else ""
                    raise _shape_error(name, shape, f"at least {axis.low} on axis {index}{hint}")
                if axis.high is not None and size > axis.high:
                    raise _shape_error(name, shape, f"at most {axis.high} on axis {index}")
                value = sizes.setdefault(axis.symbol, (size - axis.offset) // axis.scale)
                expected += axis.scale * value
            if size != expected:
                beside = ", given the other sizes" if axis.symbol else ""
                raise _shape_error(name, shape, f"{expected} on axis {index}{beside}")
    return sizes


def _shape_error(name: str, shape: Shape, expected: str) -> ShoalError:
    problem = f"has the shape {list(shape)}, but the model was compiled for {expected}"
    return ShoalError(f"input {name!r} {problem}")


def _axis(size: Polynomial, low: int, high: int | None) -> Axis:
    if not size.symbols:
        return Axis(size, offset=size.value({}))
    symbol, *others = size.symbols
    if others or (scale := size.value({symbol: 1}) - size.value({symbol: 0})) < 1:
        raise ValueError("a size is not a multiple of one other, plus a number")
    return Axis(
        size, max(low, size.value({symbol: 1})), high, symbol, scale, size.value({symbol: 0})
    )


def _is_contiguous(axes: Sequence[Axis], strides: Sequence[Polynomial]) -> bool:
    """Return whether the strides are contiguous, tested with large and distinct sizes."""
    symbols = [symbol for one in (*strides, *(a.size for a in axes)) for symbol in one.symbols]
    point = {symbol: 1_000_003 + 1009 * index for index, symbol in enumerate(symbols)}
    shape = [axis.size.value(point) for axis in axes]
    return all(
        shape[axis] == 1 or stride.value(point) == math.prod(shape[axis + 1 :])
        for axis, stride in enumerate(strides)
    )


def _require_contiguous(axes: Sequence[Axis], equal: Mapping[tuple[str, int], int]) -> None:
    """Raise `ValueError` unless the constant strides, the only ones known, are contiguous."""
    for index, axis in enumerate(axes):
        later = axes[index + 1 :]
        stride = None if any(one.symbol for one in later) else math.prod(a.offset for a in later)
        if (axis.symbol or axis.offset > 1) and equal.get(("stride", index)) != stride:
            raise ValueError("an example input was not contiguous")


def _polynomials(text: str) -> tuple[Polynomial, ...]:
    return tuple(_polynomial(part) for part in text.split(",") if part.strip())


def _polynomial(text: str) -> Polynomial:
    terms = []
    for term in text.split("+"):
        number, symbols = 1, []
        for factor in term.split("*"):
            if not (match := _FACTOR.fullmatch(factor.strip())):
                raise ValueError(f"{text.strip()!r} is not a sum of products")
            if match[3]:
                symbols.append(match[3])
            else:
                number *= int(match[1] or match[2])
        terms.append((number, tuple(symbols)))
    return Polynomial(tuple(terms))
