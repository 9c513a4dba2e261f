"""Reads a request's id and parameters: those that Triton reserves, and those for the model."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Final

import msgspec

from shoal.errors import ShoalError, quote
from shoal.ipc.messages.inference import (
    MAX_DETAILS_BYTES,
    SEQUENCE_END,
    SEQUENCE_START,
    Parameter,
    RequestDetails,
)

Headers = Iterable[tuple[bytes, bytes]]

_SEQUENCE_FLAGS: Final = {"sequence_start": SEQUENCE_START, "sequence_end": SEQUENCE_END}
_RESERVED: Final = {"binary_data_output", "priority", "sequence_id", "timeout", *_SEQUENCE_FLAGS}
_RESERVED_PREFIX: Final = "triton_"


def read_details(
    request_id: str, parameters: Mapping[str, object], forwarded: Mapping[str, str]
) -> tuple[RequestDetails, int]:
    """Check a request's id and parameters. Return them, and their size in a message."""
    custom = {key: _custom(key, item) for key, item in parameters.items() if key not in _RESERVED}
    for name, value in forwarded.items():
        if name not in _RESERVED and not name.startswith(_RESERVED_PREFIX):
            custom[name] = value
    sequence_id = parameters.get("sequence_id")
    details = RequestDetails(
        request_id,
        custom or None,
        sequence_id if isinstance(sequence_id, str) else read_count(parameters, "sequence_id"),
        sum(bit for key, bit in _SEQUENCE_FLAGS.items() if read_flag(parameters, key)),
        read_count(parameters, "priority"),
        read_count(parameters, "timeout"),
    )
    try:
        size_bytes = len(msgspec.msgpack.encode(details))
    except UnicodeEncodeError:
        raise ShoalError("the request's id or a parameter is not valid Unicode") from None
    if size_bytes > MAX_DETAILS_BYTES:
        raise ShoalError(
            f"the request's id and parameters take {size_bytes} bytes, and the limit is "
            f"{MAX_DETAILS_BYTES}; send large values as input tensors"
        )
    return details, size_bytes


def forwarded_headers(
    headers: Headers, pattern: re.Pattern[str], secret: Container[str]
) -> dict[str, str]:
    """Return the headers that match the pattern, and so become parameters of the request.

    `secret` has the lower-case names of the headers that carry secrets, which are never forwarded.
    """
    forwarded: dict[str, str] = {}
    for raw_name, raw_value in headers:
        name = raw_name.decode("latin-1")
        if pattern.search(name) and name.lower() not in secret:
            value = _as_text(raw_value)
            forwarded[name] = f"{forwarded[name]}, {value}" if name in forwarded else value
    return forwarded


def _as_text(value: bytes) -> str:
    """Decode a header as UTF-8, or else as Latin-1, HTTP's older encoding, which cannot fail."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


def read_flag(
    parameters: Mapping[str, object], key: str, default: bool = False, of: str = ""
) -> bool:
    """Read a boolean parameter. `of` follows its name in an error, as in " of output 'y'"."""
    value = parameters.get(key, default)
    if not isinstance(value, bool):
        raise ShoalError(f"parameter {key!r}{of} must be true or false, not {quote(value)}")
    return value


def read_count(parameters: Mapping[str, object], key: str, of: str = "") -> int:
    """Read an unsigned integer parameter, which is 0 if absent. `of` is as for `read_flag`."""
    value = parameters.get(key, 0)
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise ShoalError(
            f"parameter {key!r}{of} must be an unsigned 64-bit integer, not {quote(value)}"
        )
    return value


def _custom(key: str, value: object) -> Parameter:
    if key.startswith(_RESERVED_PREFIX):
        raise ShoalError(f"parameter {quote(key)}: the prefix {_RESERVED_PREFIX!r} is reserved")
    if isinstance(value, str | float) or (isinstance(value, int) and -1 << 63 <= value < 1 << 64):
        return value
    raise ShoalError(
        f"parameter {quote(key)} must be a string, a boolean or a 64-bit number, not {quote(value)}"
    )
