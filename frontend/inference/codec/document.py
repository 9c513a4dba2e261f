"""Parses a request's JSON, with the fastest parser that gives the exact result.

msgspec is fastest for a small body. simdjson turns a large array into numbers without making a
Python object of each. Neither accepts `NaN`, so whatever they refuse is parsed again by the
standard library, whose error message is then the one that the client gets.
"""

import codecs
import json
import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Final, NoReturn, TypeVar

import msgspec
import numpy as np
import simdjson
from msgspec import Struct

from shoal.errors import ShoalError, quote

MAX_DEPTH: Final = 100
# These two limits bound how many Python objects a body can create.
MAX_ARRAYS: Final = 1 << 22
MAX_FIELDS: Final = 1 << 16  # Objects and their keys, together.

_SMALL_BYTES: Final = 2048  # msgspec parses a body up to this size, and simdjson a larger one.
_SHALLOW_BYTES: Final = 2 * MAX_DEPTH  # Valid JSON this short cannot be nested too deeply.
# A simdjson parser keeps buffers several times the size of its largest document, so a larger body
# gets a parser of its own.
_KEPT_PARSER_BYTES: Final = 8 << 20
_FEW_FIELDS: Final = 1000
_SCANNED_BYTES: Final = (
    32 << 10
)  # A slice this size stays in the fastest cache while it is searched.
# Maps an opening bracket to +1 and a closing one to -1, as signed bytes.
_DEPTH_STEPS: Final = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_MARKS: Final = bytes(set(range(256)) - set(b'[{]}:"'))
_OPEN_ARRAY, _OPEN_OBJECT, _COLON = b"[{:"
_INPUT_KEYS: Final = ("name", "datatype", "shape", "parameters")
_TENSOR_PATH: Final = re.compile(r"\$\.(input|output)s\[(\d+)\]")
_DIGITS_AS_ZEROS: Final = bytes.maketrans(b"123456789E", b"000000000e")
_PADDING: Final = "\0 \t\r\n"  # A client in C may send its string's closing NUL.

Parameters = dict[str, Any] | tuple[()]  # PHP writes an empty map as `[]`.
_Form = TypeVar("_Form")


class HugeNumber:
    """A JSON number too large for a double. It is kept so that the error can name its tensor."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


class WireInput(Struct, gc=False):
    """An input as the client described it. The gRPC and OpenAI decoders also make these."""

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


def parse_request(text: bytes | memoryview) -> WireRequest:
    """Parse the JSON of an `/infer` request.

    An input's `data` may be a simdjson array that points into the shared parser's buffer. Drop it
    before parsing the next request.
    """
    try:
        if (size_bytes := len(text)) <= _SMALL_BYTES:
            if not isinstance(text, bytes):
                text = bytes(text)
            if size_bytes > _SHALLOW_BYTES and text.count(b"[") + text.count(b"{") > MAX_DEPTH:
                _check_structure(text)
            if not text.isascii():
                text.decode()  # msgspec does not check the UTF-8 of fields that it skips.
            return _decode_small(text)
        stripped = text if text[-1] else bytes(text).rstrip(b"\0")
        return msgspec.convert(_parse_all_but_data(stripped), WireRequest)
    except (msgspec.DecodeError, ShoalError, ValueError, RuntimeError, TypeError, KeyError):
        pass
    document = parse_json(bytes(text), HugeNumber)
    try:
        return msgspec.convert(document, WireRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ShoalError(f"{_subject(document, str(error))} is malformed: {error}") from None


def _refuse_huge(text: str) -> NoReturn:
    raise ShoalError(f"the request has the number {quote(text)}, which is too large for a double")


def parse_json(text: bytes, on_huge: Callable[[str], object] = _refuse_huge) -> Any:
    """Parse any JSON value, allowing `NaN` and `Infinity`, in UTF-8, UTF-16 or UTF-32.

    `on_huge` is given the text of each number that is too large for a double, and returns the value
    to use in its place.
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


def read_document(body: bytes, form: type[_Form]) -> _Form:
    """Parse the JSON body of a management request into `form`.

    A blank body counts as an empty object. So do `null` and `[]`, which is how Go and PHP write an
    empty map.
    """
    document = parse_json(body) if body.strip(_PADDING.encode()) else None
    try:
        return msgspec.convert({} if document in (None, []) else document, form)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ShoalError(f"the request is malformed: {error}") from None


def materialize(value: Any) -> Any:
    """Turn a value that simdjson has parsed into Python objects.

    simdjson's own `as_list` and `as_dict` overrun the heap on an array of more than 2**24 - 1
    elements, so the value is parsed again with msgspec.
    """
    if isinstance(value, simdjson.Array | simdjson.Object):
        return msgspec.json.decode(value.mini)
    return value


def _may_overflow(text: bytes) -> bool:
    """Return whether some number may exceed 1e308. Checking each one would triple the time."""
    digits = text.translate(_DIGITS_AS_ZEROS, b"+")
    return b"0e000" in digits or b"0" * 200 in digits


def _parse_all_but_data(text: bytes | memoryview) -> dict[str, Any]:
    """Parse a request with simdjson into Python objects, leaving each input's `data` as it is."""
    _check_structure(text)
    parser = _parsers[0] if len(text) <= _KEPT_PARSER_BYTES else simdjson.Parser()
    document: Any
    try:
        document = parser.parse(text)
    # Something, such as a traceback, still refers to the parser's last document.
    except RuntimeError:
        parser = _parsers[0] = simdjson.Parser()
        document = parser.parse(text)
    outline = _fields(document, ("outputs", "parameters", "id"), "inputs")
    if isinstance(outline.get("inputs"), simdjson.Array):
        outline["inputs"] = [_fields(one, _INPUT_KEYS, "data") for one in outline["inputs"]]
    return outline


def _fields(source: Any, keys: tuple[str, ...], unread: str) -> dict[str, Any]:
    """Return the values of `keys` as Python objects, and that of `unread` as a simdjson value."""
    if not isinstance(source, simdjson.Object):
        raise TypeError("not an object")
    present = set(source)
    if len(present) < len(source):
        # simdjson would take a repeated key's first value, and the other parsers take its last.
        raise ValueError("a key is repeated")
    fields = {key: materialize(source[key]) for key in keys if key in present}
    if unread in present:
        fields[unread] = source[unread]
    return fields


def _check_structure(text: bytes | memoryview) -> None:
    """Raise if the JSON is too deep, or has too many objects or arrays, without parsing it."""
    if _has_few_marks(text):
        return
    marks = _marks_outside_strings(bytes(text))
    # Eight bits are enough, because the depth passes the limit before it can wrap around.
    depths = np.frombuffer(marks.translate(_DEPTH_STEPS, b':"'), np.int8).cumsum(dtype=np.int8)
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
    """Return the JSON's brackets and colons, except those in strings. Some quotes remain."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    return marks[~np.logical_xor.accumulate(marks == ord('"'))].tobytes()


def _has_few_marks(text: bytes | memoryview) -> bool:
    """Return whether there are too few brackets and colons for any limit to be in question."""
    brackets = colons = 0
    for start in range(0, len(text), _SCANNED_BYTES):
        part = bytes(text[start : start + _SCANNED_BYTES])
        # `in` and `find` use memchr, and are twenty times faster than `count`.
        if _OPEN_ARRAY in part or _OPEN_OBJECT in part or _COLON in part:
            brackets += _count(part, _OPEN_ARRAY, MAX_DEPTH) + _count(part, _OPEN_OBJECT, MAX_DEPTH)
            colons += _count(part, _COLON, _FEW_FIELDS)
            if brackets > MAX_DEPTH or colons > _FEW_FIELDS:
                return False
    return True


def _count(text: bytes, character: int, limit: int) -> int:
    """Count a rare character, but only until the count is over the limit."""
    found, position = 0, -1
    while found <= limit and (position := text.find(character, position + 1)) >= 0:
        found += 1
    return found


def _subject(document: Any, message: str) -> str:
    """Name the tensor that a msgspec error is about, or else the whole request."""
    if match := _TENSOR_PATH.search(message):
        tensor = document[match[1] + "s"][int(match[2])]
        if isinstance(tensor, dict) and isinstance(tensor.get("name"), str):
            return f"{match[1]} {quote(tensor['name'])}"
    return "the request"
