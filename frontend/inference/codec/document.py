"""Parses a request's JSON, with the fastest parser that gives the exact result.

msgspec is quickest for a small body. simdjson turns a large array into numbers without making a
Python object of each. Neither takes `NaN`, so whatever they refuse goes to the standard library,
which also words the error.
"""

import codecs
import json
import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Final, NoReturn

import msgspec
import numpy as np
import simdjson
from msgspec import Struct

from shoal.errors import ShoalError, quote

MAX_DEPTH: Final = 100
# Each of these may become a Python object while the event loop waits.
MAX_ARRAYS: Final = 1 << 22
MAX_FIELDS: Final = 1 << 16  # Objects and their keys, together.

_SMALL_BYTES: Final = 2048
_SHALLOW_BYTES: Final = 2 * MAX_DEPTH  # Too short to be valid and too deep.
_KEPT_PARSER_BYTES: Final = 8 << 20  # A parser keeps several times its largest document.
_FEW_FIELDS: Final = 1000
_STEPS: Final = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_MARKS: Final = bytes(set(range(256)) - set(b'[{]}:"'))
_INPUT_KEYS: Final = ("name", "datatype", "shape", "parameters")
_TENSOR_PATH: Final = re.compile(r"\$\.(input|output)s\[(\d+)\]")
_DIGITS_AS_ZEROS: Final = bytes.maketrans(b"123456789E", b"000000000e")
_PADDING: Final = "\0 \t\r\n"  # A client in C may send its string's closing NUL.

Parameters = dict[str, Any] | tuple[()]  # PHP writes an empty map as `[]`.


class HugeNumber:
    """A number in JSON that no double can hold. It is kept so that an error can name its tensor."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


class WireInput(Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)], ...]
    data: Any = None
    parameters: Parameters | None = None


class WireOutput(Struct, gc=False):
    name: str
    parameters: Parameters | None = None


class WireRequest(Struct, gc=False):
    inputs: list[WireInput]
    outputs: list[WireOutput] | None = None
    parameters: Parameters | None = None
    id: str | None = None


_decode_small: Final = msgspec.json.Decoder(WireRequest).decode
_parsers: Final = [simdjson.Parser()]


def parse_request(text: bytes) -> WireRequest:
    """An input's `data` may be a simdjson array. Drop it before parsing the next request."""
    try:
        if (size_bytes := len(text)) <= _SMALL_BYTES:
            if size_bytes > _SHALLOW_BYTES and text.count(b"[") + text.count(b"{") > MAX_DEPTH:
                _check_structure(text)
            if not text.isascii():
                text.decode()  # msgspec does not check the fields that it passes over.
            return _decode_small(text)
        return msgspec.convert(_outline(text.rstrip(b"\0")), WireRequest)
    except (msgspec.DecodeError, ShoalError, ValueError, RuntimeError, TypeError, KeyError):
        pass
    document = parse_json(text, HugeNumber)
    try:
        return msgspec.convert(document, WireRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ShoalError(f"{_subject(document, str(error))} is malformed: {error}") from None


def _refuse_huge(text: str) -> NoReturn:
    raise ShoalError(f"the request has the number {quote(text)}, which is too large for a double")


def parse_json(text: bytes, on_huge: Callable[[str], object] = _refuse_huge) -> Any:
    """Any JSON value, with `NaN` and `Infinity`, in any encoding that JSON is saved in.

    `on_huge` is given the text of each number that no double can hold, and returns its stand-in.
    """

    def read_float(number: str) -> object:
        return on_huge(number) if math.isinf(value := float(number)) else value

    try:
        decoded = codecs.decode(text, json.detect_encoding(text)).rstrip(_PADDING)
        text = decoded.encode()
        _check_structure(text)
        return json.loads(decoded, parse_float=read_float if _may_overflow(text) else None)
    except ValueError as error:
        raise ShoalError(f"the request's body is not valid JSON: {error}") from None


def materialize(value: Any) -> Any:
    """Turn what simdjson has parsed into Python objects.

    Its own `as_list` and `as_dict` overrun the heap on an array of more than 2**24 - 1 elements.
    """
    if isinstance(value, simdjson.Array | simdjson.Object):
        return msgspec.json.decode(value.mini)
    return value


def _may_overflow(text: bytes) -> bool:
    """Whether a number may pass 1e308. Checking each in Python would triple the time to parse."""
    digits = text.translate(_DIGITS_AS_ZEROS, b"+")
    return b"0e000" in digits or b"0" * 200 in digits


def _outline(text: bytes) -> dict[str, Any]:
    """The request as Python objects, but for each input's `data`."""
    _check_structure(text)
    parser = _parsers[0] if len(text) <= _KEPT_PARSER_BYTES else simdjson.Parser()
    document: Any
    try:
        document = parser.parse(text)
    except RuntimeError:  # Something, such as a traceback, still refers to its last document.
        parser = _parsers[0] = simdjson.Parser()
        document = parser.parse(text)
    outline = _fields(document, ("outputs", "parameters", "id"), "inputs")
    if isinstance(outline.get("inputs"), simdjson.Array):
        outline["inputs"] = [_fields(one, _INPUT_KEYS, "data") for one in outline["inputs"]]
    return outline


def _fields(source: Any, keys: tuple[str, ...], unread: str) -> dict[str, Any]:
    """The values of `keys` as Python objects, and that of `unread` as simdjson has it."""
    if not isinstance(source, simdjson.Object):
        raise TypeError("not an object")
    present = set(source)
    if len(present) < len(source):
        raise ValueError("of a repeated key, simdjson takes the first and the others the last")
    fields = {key: materialize(source[key]) for key in keys if key in present}
    if unread in present:
        fields[unread] = source[unread]
    return fields


def _check_structure(text: bytes) -> None:
    if _has_few(text, b"[{", MAX_DEPTH) and _has_few(text, b":", _FEW_FIELDS):
        return
    marks = _marks_outside_strings(text)
    # Eight bits will do: the sum passes the limit before it can wrap.
    depths = np.frombuffer(marks.translate(_STEPS, b':"'), np.int8).cumsum(dtype=np.int8)
    if depths.max(initial=0) > MAX_DEPTH:
        raise ShoalError(f"the request's JSON is nested more than {MAX_DEPTH} deep")
    if marks.count(b"{") + marks.count(b":") > MAX_FIELDS:
        raise ShoalError(f"the request's JSON has more than {MAX_FIELDS} objects and keys")
    if marks.count(b"[") > MAX_ARRAYS:
        raise ShoalError(
            f"the request's JSON has more than {MAX_ARRAYS} arrays; "
            "send a tensor's 'data' flat, or as binary"
        )


def _marks_outside_strings(text: bytes) -> bytes:
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    return marks[~np.logical_xor.accumulate(marks == ord('"'))].tobytes()


def _has_few(text: bytes, characters: bytes, limit: int) -> bool:
    found = 0
    for character in characters:  # `find` uses memchr, and is twenty times faster than `count`.
        position = -1
        while (position := text.find(character, position + 1)) >= 0:
            found += 1
            if found > limit:
                return False
    return True


def _subject(document: Any, complaint: str) -> str:
    if match := _TENSOR_PATH.search(complaint):
        tensor = document[match[1] + "s"][int(match[2])]
        if isinstance(tensor, dict) and isinstance(tensor.get("name"), str):
            return f"{match[1]} {quote(tensor['name'])}"
    return "the request"
