"""Converts a tensor's values between JSON and their binary form."""

import array
import json
import math
from typing import Any, Final

import ml_dtypes
import msgspec
import numpy as np
import orjson
import simdjson

from shoal.config.datatypes import BYTES
from shoal.config.model import Shape
from shoal.errors import ShoalError, quote
from shoal.frontend.inference.codec.document import HugeNumber, WireInput, materialize
from shoal.ipc.shm.tensors import DTYPES, Array, join_bytes, split_bytes

Values = list[Any] | msgspec.Raw

_FLOATS: Final = ("FP16", "BF16", "FP32", "FP64")
_INTEGERS: Final = tuple(name for name, dtype in DTYPES.items() if dtype.kind in "iu")
# For each datatype, the Python types that its values may have, and how an error describes them.
_ACCEPTED: Final[dict[str, tuple[set[type], str]]] = {
    "BOOL": ({bool}, "true or false"),
    BYTES: ({str}, "strings"),
    **dict.fromkeys(_INTEGERS, ({int}, "integers")),
    **dict.fromkeys(_FLOATS, ({int, float}, "numbers")),
}
_BARE_NAMES: Final = np.array([b"NaN", b"Infinity", b"-Infinity"], object)
# For a short list, the `array` module is several times faster than NumPy.
_SHORT_BYTES: Final = 512
_TYPECODES: Final[dict[str, Any]] = {
    name: DTYPES[name].char for name in (*_INTEGERS, "FP32", "FP64")
}
_FP32_INF, _FP32_MINUS_INF = b"\0\0\x80\x7f", b"\0\0\x80\xff"
# For each datatype, simdjson's letter for the 64-bit type that it is read as, and that type.
_SIMDJSON_TYPES: Final[dict[str, tuple[Any, type]]] = {
    **dict.fromkeys(_INTEGERS, ("i", np.int64)),
    **dict.fromkeys(_FLOATS, ("d", np.float64)),
    "UINT64": ("u", np.uint64),
}


def from_json(tensor: WireInput) -> bytes | memoryview:
    """Return the binary form of the tensor's `data`, which may be nested in any way.

    A float is rounded to the nearest that the datatype has. A number beyond its range is an error.
    """
    values, datatype = tensor.data, tensor.datatype
    if type(values) is not list:
        if not isinstance(values, simdjson.Array):
            raise ShoalError(f"input {tensor.name!r} needs 'data', as an array")
        if (numbers := _read_numbers(values, datatype)) is not None:
            if len(numbers) != math.prod(tensor.shape):
                raise _wrong_count(tensor, len(numbers))
            return _narrow(numbers, tensor)
        values = materialize(values)
    accepted, description = _ACCEPTED[datatype]
    if not accepted.issuperset(map(type, values)):
        values = flatten(values, [])
        if not accepted.issuperset(map(type, values)):
            wrong = next(value for value in values if type(value) not in accepted)
            if type(wrong) is HugeNumber:
                raise _out_of_range(tensor, wrong)
            raise ShoalError(
                f"input {tensor.name!r} is {datatype} and takes {description}, not {quote(wrong)}"
            )
    if len(values) != math.prod(tensor.shape):
        raise _wrong_count(tensor, len(values))
    try:
        if typecode := _TYPECODES.get(datatype):
            data = array.array(typecode, values).tobytes()
            # `array` silently turns a float that is too large into infinity. If there is any
            # infinity, NumPy converts the values below, and checks whether it was an overflow.
            if typecode != "f" or data.find(_FP32_INF) == data.find(_FP32_MINUS_INF) == -1:
                return data
        if datatype == BYTES:
            return join_bytes(values)
        return _narrow(np.array(values, np.float64), tensor)
    except OverflowError:
        least, most = _limits(datatype)
        wrong = next(one for one in values if type(one) is int and not least <= one <= most)
        if datatype in _FLOATS:
            message = f"input {tensor.name!r} has an integer too large for {datatype}"
            raise ShoalError(f"{message}: {quote(wrong)}") from None
        raise _out_of_range(tensor, wrong) from None
    except UnicodeEncodeError:
        raise ShoalError(f"input {tensor.name!r} has a string that is not valid Unicode") from None


def to_json(name: str, datatype: str, shape: Shape, data: bytes | memoryview) -> Values:
    """Return a tensor's values as a flat JSON array, in a form that msgspec can write.

    As in Triton, every float is written as the double that equals it, and NaN and the infinities by
    their bare names. The fast encoders would write those as `null`.
    """
    if datatype == BYTES:
        try:
            return [element.decode() for element in split_bytes(data, math.prod(shape))]
        except UnicodeDecodeError:
            raise ShoalError(
                f"output {name!r} is not UTF-8, so JSON cannot hold it; "
                "ask for it with the parameter 'binary_data': true"
            ) from None
    if len(data) <= _SHORT_BYTES and (typecode := _TYPECODES.get(datatype)):
        values: list[Any] = memoryview(data).cast(typecode).tolist()
        return values if math.isfinite(sum(values)) else json_with_nan(values)
    numbers = np.frombuffer(data, DTYPES[datatype])
    if datatype == "BOOL":
        numbers = numbers.view(np.uint8) != 0
    elif datatype in _FLOATS:
        with np.errstate(invalid="ignore"):  # Converting a signalling NaN would warn.
            numbers = numbers.astype(np.float64, copy=False)
        if not np.isfinite(numbers).all():
            return _with_bare_names(numbers)
    return msgspec.Raw(orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY))


def json_with_nan(value: object) -> msgspec.Raw:
    """Encode with the standard library, which is slow but keeps NaN and the infinities."""
    return msgspec.Raw(json.dumps(value, separators=(",", ":")))


def _with_bare_names(numbers: Array) -> msgspec.Raw:
    """Encode with orjson, and then replace each `null` with the name of its NaN or infinity.

    This keeps a large tensor fast when only a few values, such as masked logits, are not finite.
    """
    special = numbers[~np.isfinite(numbers)]
    names = _BARE_NAMES[(special > 0) + 2 * (special < 0)]
    text = orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)
    return msgspec.Raw(text.replace(b"null", b"%b") % tuple(names.tolist()))


def flatten(values: list[Any], flat: list[Any]) -> list[Any]:
    """Append the values of nested lists to `flat`, and return that."""
    for value in values:
        if type(value) is list:
            flatten(value, flat)
        else:
            flat.append(value)
    return flat


def _read_numbers(values: simdjson.Array, datatype: str) -> Array | None:
    """Read a simdjson array as 64-bit numbers, without making a Python object of each.

    Returns None unless all are numbers that suit the datatype. The slow path then finds the error.
    """
    if datatype not in _SIMDJSON_TYPES:
        return None
    letter, wide = _SIMDJSON_TYPES[datatype]
    try:
        numbers: Array = np.frombuffer(values.as_buffer(of_type=letter), wide)
    except (TypeError, ValueError):
        return None
    if letter == "i" and len(numbers):
        limits = np.iinfo(DTYPES[datatype])
        if numbers.min() < limits.min or numbers.max() > limits.max:
            return None
    return numbers


def _narrow(numbers: Array, tensor: WireInput) -> memoryview:
    """Convert 64-bit numbers to the tensor's datatype. Raises if a float overflows."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = numbers.astype(DTYPES[tensor.datatype], copy=False)
        if tensor.datatype in _FLOATS and (infinite := np.isinf(narrowed)).any():
            overflowed = infinite & np.isfinite(numbers)
            if overflowed.any():
                raise _out_of_range(tensor, float(numbers[overflowed.argmax()]))
    return narrowed.view(np.uint8).data


def _wrong_count(tensor: WireInput, count: int) -> ShoalError:
    return ShoalError(
        f"input {tensor.name!r} has {count} values, "
        f"but its shape {list(tensor.shape)} needs {math.prod(tensor.shape)}"
    )


def _limits(datatype: str) -> tuple[float, float]:
    if datatype in _FLOATS:
        # NumPy's own `finfo` does not know BF16.
        largest = float(ml_dtypes.finfo(DTYPES[datatype]).max)  # type: ignore[no-untyped-call]
        return -largest, largest
    limits = np.iinfo(DTYPES[datatype])
    return limits.min, limits.max


def _out_of_range(tensor: WireInput, value: object) -> ShoalError:
    least, most = _limits(tensor.datatype)
    return ShoalError(
        f"input {tensor.name!r} has the value {quote(value)}, "
        f"but {tensor.datatype} holds {least} to {most}"
    )
