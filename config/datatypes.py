"""The tensor datatypes, with their names in the inference protocol, config.pbtxt and NumPy."""

from array import array
from typing import Final

from msgspec import Struct


class Datatype(Struct, frozen=True):
    name: str  # The name in requests and replies, which is also used everywhere inside Shoal.
    config_name: str  # The name in config.pbtxt.
    numpy_name: str
    size_bytes: int  # The size of one element, or 0 for BYTES, whose elements differ in size.


BYTES: Final = "BYTES"

DATATYPES: Final = {
    datatype.name: datatype
    for datatype in (
        Datatype("BOOL", "TYPE_BOOL", "bool", 1),
        Datatype("UINT8", "TYPE_UINT8", "uint8", 1),
        Datatype("UINT16", "TYPE_UINT16", "uint16", 2),
        Datatype("UINT32", "TYPE_UINT32", "uint32", 4),
        Datatype("UINT64", "TYPE_UINT64", "uint64", 8),
        Datatype("INT8", "TYPE_INT8", "int8", 1),
        Datatype("INT16", "TYPE_INT16", "int16", 2),
        Datatype("INT32", "TYPE_INT32", "int32", 4),
        Datatype("INT64", "TYPE_INT64", "int64", 8),
        Datatype("FP16", "TYPE_FP16", "float16", 2),
        Datatype("FP32", "TYPE_FP32", "float32", 4),
        Datatype("FP64", "TYPE_FP64", "float64", 8),
        Datatype(BYTES, "TYPE_STRING", "object", 0),
        Datatype("BF16", "TYPE_BF16", "bfloat16", 2),
    )
}
BY_CONFIG_NAME: Final = {datatype.config_name: datatype for datatype in DATATYPES.values()}


def float32(number: float) -> float:
    """The nearest value that FP32 can hold."""
    return array("f", [number])[0]
