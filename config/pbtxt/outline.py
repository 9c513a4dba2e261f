"""Finds the position of each field in the text of a config.pbtxt.

Protobuf's parser keeps no positions, so this reads the text a second time, only to point at errors.
It knows no schema and accepts anything, because it must also work on text that does not parse.
"""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

QUOTES = ("'", '"')

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|[\w.+-]+|\S""")


class Token(Struct, frozen=True):
    text: str
    offset: int

    @property
    def end(self) -> int:
        return self.offset + len(self.text)


class Value(Struct):
    """A scalar, or a block with its fields."""

    offset: int
    text: str = ""  # A scalar's text, without quotes.
    fields: list["Field"] = []

    def named(self, name: str | int) -> list["Field"]:
        return [field for field in self.fields if field.name == name]

    def values_of(self, name: str | int) -> list["Value"]:
        return [value for field in self.named(name) for value in field.values]

    @property
    def key(self) -> "Value | None":
        """The key of a map's entry."""
        return next(iter(self.values_of("key")), None)


class Field(Struct):
    """One mention of a field in the text, with the value or the list of values that follows it."""

    name: str
    offset: int
    values: list[Value] = []
    in_list: bool = False  # Whether its `[` has been read and its `]` has not.
    wants_value: bool = True  # Whether the next token is a value of this field.


class Outline(Struct, frozen=True):
    root: Value
    unclosed: list[Field]  # The fields whose blocks are open where the text ends, outermost first.


def tokens(text: str) -> Iterator[Token]:
    """The words, strings and signs of `text`, without its comments."""
    for match in _TOKEN.finditer(text):
        if not match[0].startswith("#"):
            yield Token(match[0], match.start())


def outline(text: str) -> Outline:
    root = Value(0)
    unclosed: list[Field] = []
    for token in tokens(text):
        block = unclosed[-1].values[-1] if unclosed else root
        field = block.fields[-1] if block.fields else None
        if token.text in ("}", ">"):
            del unclosed[-1:]
        elif token.text in (":", ",", ";", "-"):
            continue
        elif field and token.text in ("[", "]"):
            field.in_list = field.wants_value = token.text == "["
        elif field and field.wants_value:
            field.values.append(Value(token.offset, token.text.strip("'\"")))
            field.wants_value = field.in_list
            if token.text in ("{", "<"):
                unclosed.append(field)
        elif field and field.values and token.text.startswith(QUOTES):
            field.values[-1].text += token.text.strip("'\"")  # Adjacent strings are one string.
        else:
            block.fields.append(Field(token.text, token.offset))
    return Outline(root, unclosed)


def locate(block: Value, path: Sequence[str | int]) -> int | None:
    """The offset of the field at `path`, or else of the nearest field that would enclose it."""
    if not path or not (fields := block.named(path[0])):
        return None
    values = block.values_of(path[0])
    if len(path) == 1 or not values:
        return fields[0].offset

    step = path[1]
    keyed = {value.key.text: value for value in values if value.key}
    if entry := keyed.get(str(step)):
        inner = locate(entry, ("value", *path[2:])) if path[2:] else None
        return inner or entry.values_of("key")[0].offset
    if isinstance(step, str):
        return locate(values[0], path[1:]) or fields[0].offset
    if 0 <= step < len(values):
        return locate(values[step], path[2:]) or values[step].offset
    return fields[0].offset
