"""Turns an error from protobuf's parser into a description of the author's mistake, with a hint.

Each function in `_RULES` recognises one kind of mistake from the place where the parser stopped.
The first that matches gives the error. If none does, the parser's own message is shown.
"""

import re
from collections.abc import Callable

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.text_format import ParseError
from msgspec import Struct

from shoal.config.datatypes import DATATYPES
from shoal.config.pbtxt.diagnostics import TextError
from shoal.config.pbtxt.outline import QUOTES, Field, Token, outline, tokens
from shoal.config.pbtxt.schema import ROOT, is_map, parent_paths
from shoal.errors import did_you_mean

_PLACEHOLDER = re.compile(
    r"""\b\w+_\#\w+ | (?:\b\w+)? (?:
        \$\{[^{}]*\} | \$\(?\w+\)? | \{\{[^{}]*\}\} | \{%[^{}]*%\} | \{\w+\} | <[\w .-]+> | @\w+@
    )""",
    re.VERBOSE,
)
_FILL_IN = "this file is a template: put a value in its place"

# What people write after using the HTTP API or NumPy.
_FIELD_ALIASES = {"shape": "dims", "dtype": "data_type", "type": "data_type"}
_DATATYPE_ALIASES = {
    alias.upper(): datatype.config_name
    for datatype in DATATYPES.values()
    for alias in (datatype.name, datatype.numpy_name)
} | {"FLOAT": "TYPE_FP32", "DOUBLE": "TYPE_FP64"}


class _ParserStop(Struct, frozen=True):
    """Where the parser stopped, and what it had read up to there."""

    parser_message: str
    text: str
    token: Token  # Empty at the end of the text.
    previous: Token
    parents: list[Field]  # The blocks around the token, outermost first.
    schema: Descriptor  # The schema of the innermost block.
    last: Field | None  # The last field that was read in the innermost block.

    @property
    def field(self) -> FieldDescriptor | None:
        """The field whose value the parser expected here, if it expected a value."""
        if self.last and self.last.wants_value:
            return self.schema.fields_by_name.get(self.last.name)
        return None

    def error(self, message: str, hint: str = "") -> TextError:
        return TextError(message, self.token.offset, hint)


def diagnose(error: ParseError, text: str) -> TextError:
    stop = _find_stop(error, text)
    for rule in _RULES:
        if mistake := rule(stop):
            return mistake
    return stop.error(stop.parser_message[:1].lower() + stop.parser_message[1:].removesuffix("."))


def _find_stop(error: ParseError, text: str) -> _ParserStop:
    lines = text.split("\n")
    row, column = (error.GetLine() or 1) - 1, (error.GetColumn() or 1) - 1
    offset = sum(len(line) + 1 for line in lines[:row]) + column
    parser_message = str(error).partition(" : ")[2]
    # The parser quotes the current line, which is empty at the end of the text.
    if parser_message.startswith("'': "):
        offset = len(text)
    parser_message = parser_message.removeprefix("'': ").removeprefix(f"'{lines[row]}': ")

    previous = Token("", 0)
    for token in tokens(text):
        if token.end > offset:
            break
        previous = token
    else:
        token = Token("", previous.end)

    before = outline(text[: token.offset])
    schema, block = ROOT, before.root
    for parent in before.unclosed:
        if (field := schema.fields_by_name.get(parent.name)) and field.message_type:
            schema, block = field.message_type, parent.values[-1]
    last = block.fields[-1] if block.fields else None
    return _ParserStop(parser_message, text, token, previous, before.unclosed, schema, last)


def _placeholder(stop: _ParserStop) -> TextError | None:
    offset = stop.token.offset
    # Only the neighbourhood is searched, which keeps a very long line from taking very long.
    start = max(stop.text.rfind("\n", 0, offset) + 1, offset - 200)
    for match in _PLACEHOLDER.finditer(stop.text[start : offset + 200].partition("\n")[0]):
        if match.start() <= offset - start < match.end():
            return _unfilled(match[0], start + match.start())

    if stop.field is None or stop.field.message_type:
        return None
    # In `dims: [#SIZE]` the placeholder starts a comment, and the parser stops on a later line.
    if hidden := re.match(r" *(#\w+)", stop.text[stop.previous.end : offset]):
        return _unfilled(hidden[1], stop.previous.end + hidden.start(1))
    if "parse integer" in stop.parser_message and re.fullmatch(r"[A-Z][A-Z\d_]+", stop.token.text):
        return _unfilled(stop.token.text, offset)
    return None


def _unfilled(placeholder: str, offset: int) -> TextError:
    return TextError(f"the placeholder {placeholder} was not filled in", offset, _FILL_IN)


def _foreign_syntax(stop: _ParserStop) -> TextError | None:
    token = stop.token.text
    if token == "/":
        return stop.error("unexpected '/'", "start a comment with #, and put a path in quotes")
    if token == "=":
        return stop.error("unexpected '='", "put ':' between a field and its value")
    if token and token in "\u2018\u2019\u201c\u201d":
        return stop.error(f"{token} is a typographic quote", 'use the plain "')
    if token == "{" and not stop.previous.text:
        hint = "this is protobuf's text format, not JSON: drop the outer braces and unquote names"
        return stop.error("the file starts with '{'", hint)
    return None


def _unbalanced(stop: _ParserStop) -> TextError | None:
    if stop.parser_message in ('Expected "}".', 'Expected ">".'):
        # The parser points at the last token, which may itself open or close a block.
        block = (outline(stop.text).unclosed or stop.parents)[-1]
        hint = "add the missing '}'"
        return TextError(f"this {block.name!r} block is not closed", block.values[-1].offset, hint)
    if stop.token.text == "]" and stop.parents and stop.parents[-1].in_list and not stop.field:
        return stop.error(f"a block of {stop.parents[-1].name!r} is not closed", "add '}' here")
    if stop.token.text in ("}", "]") and stop.parser_message.startswith("Expected identifier"):
        return stop.error(f"this {stop.token.text!r} closes nothing", "remove it")
    if stop.parser_message.startswith("String missing ending quote"):
        return stop.error("this string is not closed", "add the closing quote on the same line")
    return None


def _list_punctuation(stop: _ParserStop) -> TextError | None:
    if stop.last is None:
        return None
    name = stop.last.name
    if not stop.last.in_list:
        if stop.previous.text == "," and re.fullmatch(r"\{|-?\d+", stop.token.text):
            hint = f"put a list in brackets: {name}: [..., ...]"
            return stop.error(f"{name!r} has a second value", hint)
        return None
    if stop.token.text == "]" and stop.previous.text == ",":
        return TextError(f"a comma ends the list {name!r}", stop.previous.offset, "remove it")
    if stop.parser_message == 'Expected ",".':
        hint = "put ',' between the items, and ']' after the last"
        return TextError(f"expected ',' or ']' in the list {name!r}", stop.previous.end, hint)
    return None


def _map_entry(stop: _ParserStop) -> TextError | None:
    if not stop.schema.GetOptions().map_entry:
        return None
    name = stop.parents[-1].name
    value = _example(stop.schema.fields_by_name["value"])
    if "should not have multiple" in stop.parser_message:
        field = _duplicate_field(stop)
        hint = f'give each pair a block of its own: {name} {{ key: "..." {value} }}'
        return TextError(f"one entry of {name!r} has a second {field.text!r}", field.offset, hint)
    misspelt = did_you_mean(stop.token.text, ("key", "value"), cutoff=0.8)
    if not misspelt and re.search("has no field named|^Expected identifier", stop.parser_message):
        key = "..." if stop.token.text == "string_value" else stop.token.text.strip("'\"")
        hint = f'write {name} {{ key: "{key}" {value} }}'
        return stop.error(f"an entry of {name!r} is a 'key' and a 'value'", hint)
    return None


def _repetition(stop: _ParserStop) -> TextError | None:
    if "should not have multiple" in stop.parser_message:
        field = _duplicate_field(stop)
        return TextError(f"{field.text!r} is given twice", field.offset, "keep one of them")
    if conflict := re.match(
        r'Field "(\w+)" is specified along with field "(\w+)"', stop.parser_message
    ):
        return stop.error(
            f"{conflict[1]!r} cannot be used with {conflict[2]!r}", "keep one of them"
        )
    return None


def _duplicate_field(stop: _ParserStop) -> Token:
    """The name of a field that is given twice. The parser stops later, at its value."""
    return Token(stop.last.name, stop.last.offset) if stop.last else stop.token


def _unknown_field(stop: _ParserStop) -> TextError | None:
    if "has no field named" not in stop.parser_message:
        return None
    name, here = stop.token.text, tuple(parent.name for parent in stop.parents)
    message = f"unknown field {name!r}" + (f" in {here[-1]!r}" if here else "")
    fields = list(stop.schema.fields_by_name)
    if _FIELD_ALIASES.get(name) in fields:
        return stop.error(message, f"did you mean {_FIELD_ALIASES[name]!r}?")
    hint = (
        did_you_mean(name, fields, cutoff=0.85)
        or _misplaced(name, here)
        or did_you_mean(name, fields)
        or f"the fields here are {', '.join(fields)}"
    )
    return stop.error(message, hint)


def _misplaced(name: str, here: tuple[str, ...]) -> str:
    """A hint that says which block has a field called `name`. Empty if none has.

    A block within the current one is preferred, and after that the least deeply nested.
    """
    if name not in parent_paths():
        return ""
    best = min(parent_paths()[name], key=lambda path: (path[: len(here)] != here, len(path)))
    if not best:
        return f"{name!r} belongs at the top level; is a '}}' missing before it?"
    return f"{name!r} belongs inside {' { '.join(best)} {{ ... {' '.join('}' * len(best))}"


def _wrong_value(stop: _ParserStop) -> TextError | None:
    if (field := stop.field) is None:
        return None
    token = stop.token.text
    found = token if token.startswith(QUOTES) else repr(token) if token else "the end of the file"
    if token == "{" and not field.message_type:
        message = f"{field.name!r} takes {_expected_value(field)}, not a block"
        return stop.error(message, f"write it like this: {_example(field)}")
    if stop.parser_message == 'Expected ":".':
        return stop.error(f"expected ':' after {field.name!r}", "add it")
    if field.enum_type and re.match(r"[\w'\"]", token):
        hint = _enum_hint(token, list(field.enum_type.values_by_name))
        return stop.error(f"{found} is not a value of {field.name!r}", hint)
    if "out of range" in stop.parser_message.lower():
        return stop.error(f"{token} is out of range for {field.name!r}")
    if field.type == field.TYPE_STRING and token.startswith(QUOTES):
        return stop.error("this string has an invalid escape", r"write a backslash as \\")
    message = f"{field.name!r} takes {_expected_value(field)}, not {found}"
    if field.name in ("dims", "shape") and token in ("None", "null", "?", "*"):
        return stop.error(message, "write -1 for a dimension of any size")
    if field.type == field.TYPE_STRING and re.match(r"[\w.-]", token):
        return stop.error(message, f'put it in quotes: {field.name}: "{token}"')
    return stop.error(message, f"write it like this: {_example(field)}")


def _enum_hint(word: str, names: list[str]) -> str:
    bare = word.strip("'\"")
    if bare in names:
        return f"write it without quotes: {bare}"
    stem = bare.upper().removeprefix("TYPE_")
    meant = [n for n in names if n == _DATATYPE_ALIASES.get(stem) or n.endswith(f"_{stem}")]
    return (
        did_you_mean(meant[0] if meant else bare, names, cutoff=0.8)
        or f"use one of {', '.join(name for name in names if name != 'TYPE_INVALID')}"
    )


def _expected_value(field: FieldDescriptor) -> str:
    if field.message_type:
        return "a block in braces"
    if field.enum_type:
        return "a name"
    kinds = {
        field.TYPE_STRING: "a quoted string",
        field.TYPE_BOOL: "true or false",
        field.TYPE_FLOAT: "a number",
        field.TYPE_DOUBLE: "a number",
    }
    kind = kinds.get(field.type, "a whole number")
    return f"{kind} or a list of them" if field.is_repeated else kind


def _example(field: FieldDescriptor) -> str:
    """An example of how `field` is written, for a hint."""
    if field.message_type:
        inner = field.message_type.fields
        shown = map(_example, inner) if len(inner) == 1 or is_map(field) else ["..."]
        return f"{field.name} {{ {' '.join(shown)} }}"
    if field.enum_type:
        value = field.enum_type.values[-1].name
    else:
        value = {field.TYPE_STRING: '"..."', field.TYPE_BOOL: "true"}.get(field.type, "1")
    return f"{field.name}: [{value}]" if field.is_repeated else f"{field.name}: {value}"


_RULES: tuple[Callable[[_ParserStop], TextError | None], ...] = (
    _placeholder,
    _foreign_syntax,
    _unbalanced,
    _list_punctuation,
    _map_entry,
    _repetition,
    _unknown_field,
    _wrong_value,
)
