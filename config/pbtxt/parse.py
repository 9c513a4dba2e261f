"""Parses config.pbtxt, or its JSON form, into a `Config`. Protobuf does the parsing."""

import json
import re
import warnings
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

from google.protobuf import json_format, text_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from shoal.config.datatypes import float32
from shoal.config.files import read_text
from shoal.config.model import Config
from shoal.config.pbtxt.diagnostics import TextError
from shoal.config.pbtxt.mistakes import diagnose
from shoal.config.pbtxt.outline import QUOTES, Value, outline, tokens
from shoal.config.pbtxt.schema import ROOT, is_map, parent_paths
from shoal.errors import ConfigError, FieldPath, did_you_mean

MAX_CONFIG_BYTES = 2**20

_ModelConfig = GetMessageClass(ROOT)

# This matches less than the pattern in mistakes.py, because strings may hold prompts, with tokens
# such as <s> and fields in braces.
_QUOTED_PLACEHOLDER = re.compile(
    r"""\$\{[\w.:-]+\} | \{\{\ *[\w.]+\ *\}\}
    | (?<=^['"]) <(?!(?:unk|pad|mask|[bes]os)>) \w[\w -]{2,}> (?=.$)""",
    re.VERBOSE,
)


def read_config_text(path: Path) -> str:
    try:
        return read_text(path, MAX_CONFIG_BYTES)
    except OSError as error:
        raise ConfigError(f"cannot read the configuration: {error.strerror}") from None


def parse_text(text: str) -> Config:
    message = _ModelConfig()
    try:
        with warnings.catch_warnings():
            # Protobuf hands an unknown escape, as in "C:\data", to a codec that warns of it.
            warnings.simplefilter("ignore", DeprecationWarning)
            text_format.Parse(_attach_minus_signs(text), message)
    except text_format.ParseError as error:
        raise diagnose(error, text) from None
    # Raised for an enum that is given as a number that is out of range.
    except ValueError as error:
        raise ConfigError(str(error)) from None
    return _to_config(message, ())


def parse_json(text: str) -> Config:
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(f"the configuration is over the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the configuration is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError("the configuration must be a JSON object")
    try:
        return _to_config(json_format.Parse(text, _ModelConfig()), ())
    except json_format.ParseError as error:
        # The lines after the first list every field. Text from the request may not be Unicode.
        reason = str(error).partition("\n")[0].encode(errors="replace").decode()
        if unknown := re.search(r'has no field named "(.*?)"', reason):
            hint = (
                ""
                if unknown[1] in parent_paths()
                else did_you_mean(unknown[1], parent_paths(), cutoff=0.75)
            )
            raise ConfigError(reason, hint=hint) from None
        raise ConfigError(reason) from None


def text_warnings(text: str) -> Iterator[ConfigError]:
    """Yield likely mistakes in a text that parses: unfilled placeholders and lost map entries."""
    for token in tokens(text):
        if token.text.startswith(QUOTES) and (match := _QUOTED_PLACEHOLDER.search(token.text)):
            message = f"{match[0]} looks like a placeholder that was not filled in"
            yield TextError(message, token.offset + match.start())
    yield from _lost_entries(outline(text).root, ROOT)


def _lost_entries(block: Value, schema: Descriptor) -> Iterator[ConfigError]:
    """Warn of map entries without a key, or with a repeated one. Protobuf accepts both silently."""
    for field in schema.fields:
        if field.message_type is None:
            continue
        keys = set()
        for value in block.values_of(field.name):
            yield from _lost_entries(value, field.message_type)
            if not is_map(field):
                continue
            if value.key is None:
                if value.fields:
                    yield TextError(f"this entry of {field.name!r} has no key", value.offset)
            elif value.key.text in keys:
                message = f"{field.name!r} has the key {value.key.text!r} twice"
                yield TextError(message, value.key.offset, "only the last value counts")
            else:
                keys.add(value.key.text)


def _attach_minus_signs(text: str) -> str:
    """Turn `- 1`, which only Triton's C++ parser accepts, into ` -1`. Other offsets are kept."""
    characters = list(text)
    for sign, number in pairwise(tokens(text)):
        if sign.text == "-" and text[number.offset - 1] in " \t":
            characters[sign.offset], characters[number.offset - 1] = " ", "-"
    return "".join(characters)


def _to_config(message: Message, path: FieldPath) -> Config:
    """Like protobuf's JSON form with defaults, except that 64-bit integers stay numbers."""
    config: Config = {}
    for field in cast(Descriptor, message.DESCRIPTOR).fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value, here = getattr(message, field.name), (*path, field.name)
        if field.message_type and is_map(field):
            inner = field.message_type.fields_by_name["value"]
            config[field.name] = {
                str(key): _to_value(value[key], inner, (*here, key)) for key in sorted(value)
            }
        elif field.is_repeated:
            config[field.name] = [
                _to_value(item, field, (*here, index)) for index, item in enumerate(value)
            ]
        else:
            config[field.name] = _to_value(value, field, here)
    return config


def _to_value(value: Any, field: FieldDescriptor, path: FieldPath) -> Any:
    if field.message_type:
        return _to_config(value, path)
    if field.enum_type:
        if value not in field.enum_type.values_by_number:
            hint = f"use one of {', '.join(field.enum_type.values_by_name)}"
            raise ConfigError(f"{value} is not a value of {field.name!r}", path, hint)
        return field.enum_type.values_by_number[value].name
    return _as_written(value) if field.type == FieldDescriptor.TYPE_FLOAT else value


def _as_written(value: float) -> float:
    """The shortest number with the same 32 bits: 0.3, and not 0.30000001192092896."""
    if value.is_integer() and abs(value) <= 2**24:  # Triton shows these without a fraction.
        return int(value)
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((number for number in shorter if float32(number) == value), value)
