"""Parses a request's JSON, with the fastest parser that gives the exact result.

msgspec is quickest for a small body. simdjson turns a large array into numbers without making a
Python object of each. Neither takes `NaN`, so whatever they refuse goes to the standard library,
which also words the error.
"""

import codecs
import json
import re
from typing import Annotated, Any, Final

import msgspec
import numpy as np
import simdjson
from msgspec import Struct

from shoal.config.errors import ShoalError
from shoal.config.logs import quote

MAX_DEPTH: Final = 100

_SMALL_BYTES: Final = 2048
_KEPT_PARSER_BYTES: Final = 8 << 20  # A parser keeps several times its largest document.
_STRING: Final = re.compile(rb'"[^"]*"')
_STEPS: Final = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS: Final = bytes(set(range(256)) - set(b"[{]}"))
_TENSOR_PATH: Final = re.compile(r"\$\.(input|output)s\[(\d+)\]")

Parameters = dict[str, Any]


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
        if len(text) <= _SMALL_BYTES:
            if text.count(b"[") + text.count(b"{") > MAX_DEPTH:
                _check_depth(text)
            return _decode_small(text)
        return msgspec.convert(_outline(text), WireRequest)
    except (msgspec.DecodeError, ShoalError, ValueError, RuntimeError, TypeError, AttributeError):
        pass
    document = parse_json(text)
    try:
        return msgspec.convert(document, WireRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ShoalError(f"{_subject(document, str(error))} is malformed: {error}") from None


def parse_json(text: bytes) -> Any:
    """Any JSON value, with `NaN` and `Infinity`, in any encoding that JSON is saved in."""
    try:
        decoded = codecs.decode(text, json.detect_encoding(text))
        _check_depth(decoded.encode())
        return json.loads(decoded)
    except ValueError as error:
        raise ShoalError(f"the request's body is not valid JSON: {error}") from None


def _outline(text: bytes) -> dict[str, Any]:
    """The request as Python objects, but for each input's `data`."""
    _check_depth(text)
    parser = _parsers[0] if len(text) <= _KEPT_PARSER_BYTES else simdjson.Parser()
    document: Any
    try:
        document = parser.parse(text)
    except RuntimeError:  # Something, such as a traceback, still refers to its last document.
        parser = _parsers[0] = simdjson.Parser()
        document = parser.parse(text)
    outline = _fields(document, ("outputs", "parameters", "id"))
    inputs = document.get("inputs")
    if isinstance(inputs, simdjson.Array):
        tensors: Any = inputs
        keys = ("name", "datatype", "shape", "parameters")
        outline["inputs"] = [_fields(one, keys) | {"data": one.get("data")} for one in tensors]
    return outline


def _fields(source: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key in keys:
        value = source.get(key)
        if isinstance(value, simdjson.Object):
            fields[key] = value.as_dict()
        elif value is not None:
            fields[key] = value.as_list() if isinstance(value, simdjson.Array) else value
    return fields


def _check_depth(text: bytes) -> None:
    if _few_brackets(text):
        return
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = _STRING.sub(b"", unescaped).translate(_STEPS, _NOT_BRACKETS)
    if steps and np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max() > MAX_DEPTH:
        raise ShoalError(f"the request's JSON is nested more than {MAX_DEPTH} deep")


def _few_brackets(text: bytes) -> bool:
    """Whether there are too few to be nested too deeply."""
    found = 0
    for bracket in b"[{":  # `find` uses memchr, and is twenty times faster than `count`.
        position = -1
        while (position := text.find(bracket, position + 1)) >= 0:
            found += 1
            if found > MAX_DEPTH:
                return False
    return True


def _subject(document: Any, complaint: str) -> str:
    if match := _TENSOR_PATH.search(complaint):
        tensor = document[match[1] + "s"][int(match[2])]
        if isinstance(tensor, dict) and isinstance(tensor.get("name"), str):
            return f"{match[1]} {quote(tensor['name'])}"
    return "the request"
