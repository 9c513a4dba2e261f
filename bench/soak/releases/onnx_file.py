"""An ONNX model that looks up one of its external weights for each byte of its input.

The protobuf is encoded here because the soak runs without the `onnx` package. The numbers are
those of the fields in `onnx.proto`.
"""

import numpy as np

WEIGHTS_FILE = "weights.bin"
_STRIDE = 2048  # Between the weights of two byte values.
_WEIGHTS = 256 * _STRIDE  # 2 MiB. The release store treats files over 1 MiB differently.
_UINT8, _INT64, _UINT32 = 2, 7, 12
_INT_ATTRIBUTE, _EXTERNAL = 2, 1

_Field = tuple[int, int | str | bytes]


def weights(mark: int) -> bytes:
    return np.full(_WEIGHTS, mark, "<u4").tobytes()


def model() -> bytes:
    """`onnx_marks = weights[data * stride]`, so each request reads the weights again."""
    to_int64 = _message((1, "to"), (3, _INT64), (20, _INT_ATTRIBUTE))
    stride = _message((2, _INT64), (8, "stride"), (9, _STRIDE.to_bytes(8, "little")))
    location = _message((1, "location"), (2, WEIGHTS_FILE))
    table = _message((1, _WEIGHTS), (2, _UINT32), (8, "weights"), (13, location), (14, _EXTERNAL))
    graph = _message(
        (1, _message((1, "data"), (2, "values"), (4, "Cast"), (5, to_int64))),
        (1, _message((1, "values"), (1, "stride"), (2, "indices"), (4, "Mul"))),
        (1, _message((1, "weights"), (1, "indices"), (2, "onnx_marks"), (4, "Gather"))),
        (2, "lookup"),
        (5, stride),
        (5, table),
        (11, _row("data", _UINT8)),
        (12, _row("onnx_marks", _UINT32)),
    )
    ir_version, opset = 8, _message((2, 17))
    return _message((1, ir_version), (7, graph), (8, opset))


def _row(name: str, element_type: int) -> bytes:
    """Describes a tensor of shape [1, n]."""
    shape = _message((1, _message((1, 1))), (1, _message((2, "n"))))
    return _message((1, name), (2, _message((1, _message((1, element_type), (2, shape))))))


def _message(*fields: _Field) -> bytes:
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            content = value.encode() if isinstance(value, str) else value
            encoded += _varint(number << 3 | 2) + _varint(len(content)) + content
    return encoded


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
