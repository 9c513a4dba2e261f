"""Reads a request's JSON, and checks the fields that OpenAI defines.

Any other field is passed on: only the model knows whether it can honour it.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import Meta, Struct

from shoal.errors import ShoalError, quote
from shoal.frontend.inference.codec.document import parse_json
from shoal.frontend.offload.jobs import shortened
from shoal.frontend.statuses import FieldError

MAX_TEXTS: Final = 2048  # In one call for embeddings. OpenAI has the same limit.
MAX_STOPS: Final = 64

Fields = dict[str, Any]


class KeptFields(Struct):
    """What a helper sends back of a large request: the fields that shape the response."""

    fields: Fields

    @classmethod
    def of(cls, fields: Fields) -> "KeptFields":
        """`fields` must have passed their checks, which make those that are kept small."""
        kept = {"model": shortened(fields["model"]), "stream": fields.get("stream", False)}
        if fields.get("stream_options", {}).get("include_usage"):
            kept["stream_options"] = {"include_usage": True}
        return cls(kept)


class _FieldRule(Struct, frozen=True):
    """What one field may hold."""

    kind: Any  # A type, which msgspec checks the value against.
    description: str  # The same in words, for errors.
    required: bool = False


class _ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role not in ("assistant", "function"):
            raise ValueError(f"a message from the {self.role} needs 'content'")


class _StreamOptions(Struct):
    include_usage: bool | None = None


def _number(least: int, most: int) -> _FieldRule:
    return _FieldRule(Annotated[float, Meta(ge=least, le=most)], f"a number from {least} to {most}")


def _integer(least: int, most: int = 2**31 - 1) -> _FieldRule:
    return _FieldRule(Annotated[int, Meta(ge=least, le=most)], f"an integer from {least} to {most}")


_Text = Annotated[str, Meta(min_length=1)]
_FLAG: Final = _FieldRule(bool, "true or false")
_STRING: Final = _FieldRule(str, "a string")
_ANY_REQUEST: Final = {"model": _FieldRule(_Text, "a model's name", required=True), "user": _STRING}
_GENERATION: Final = _ANY_REQUEST | {
    "frequency_penalty": _number(-2, 2),
    "logit_bias": _FieldRule(dict[str, float], "an object that maps token ids to numbers"),
    "max_tokens": _integer(1),
    "n": _integer(1, 128),
    "presence_penalty": _number(-2, 2),
    "seed": _integer(-(2**63), 2**63 - 1),
    "stop": _FieldRule(
        _Text | Annotated[list[_Text], Meta(max_length=MAX_STOPS)],
        f"a string or a list of up to {MAX_STOPS}, none of them empty",
    ),
    "stream": _FLAG,
    "stream_options": _FieldRule(_StreamOptions, 'an object such as {"include_usage": true}'),
    "temperature": _number(0, 2),
    "top_p": _number(0, 1),
}
_COMPLETION: Final = _GENERATION | {
    "best_of": _integer(1, 128),
    "echo": _FLAG,
    "logprobs": _integer(0, 20),
    "prompt": _FieldRule(
        str | Annotated[list[str | int | list[int]], Meta(min_length=1)],
        "a string, or a list of strings or of token ids",
        required=True,
    ),
    "suffix": _STRING,
}
_CHAT: Final = _GENERATION | {
    "logprobs": _FLAG,
    "max_completion_tokens": _integer(1),
    "messages": _FieldRule(
        Annotated[list[_ChatMessage], Meta(min_length=1)],
        "a list of one or more messages, each with a 'role' and its 'content'",
        required=True,
    ),
    "top_logprobs": _integer(0, 20),
}
_EMBEDDING: Final = _ANY_REQUEST | {
    "dimensions": _integer(1),
    "encoding_format": _FieldRule(Literal["float", "base64"], "'float' or 'base64'"),
    "input": _FieldRule(
        _Text | Annotated[list[_Text], Meta(min_length=1, max_length=MAX_TEXTS)],
        f"a string or a list of 1 to {MAX_TEXTS}, none of them empty, and not token ids",
        required=True,
    ),
}


def read_completion(body: bytes) -> Fields:
    fields = _read_generation(body, _COMPLETION, "messages", "/v1/chat/completions")
    match fields["prompt"]:
        case [str(only)]:  # As LangChain sends it. Not every engine takes a list.
            fields["prompt"] = only
    return fields


def read_chat(body: bytes) -> Fields:
    return _read_generation(body, _CHAT, "prompt", "/v1/completions")


def read_embedding(body: bytes) -> Fields:
    fields = _check(_parse(body), _EMBEDDING)
    for name in fields:
        if name not in _EMBEDDING:
            raise FieldError(name, f"/v1/embeddings has no field {quote(name)}; leave it out")
    if isinstance(fields["input"], str):
        fields["input"] = [fields["input"]]
    return fields


def _read_generation(
    body: bytes, rules: Mapping[str, _FieldRule], wrong_field: str, other_route: str
) -> Fields:
    """`wrong_field` shows that the client meant to call `other_route`."""
    fields = _parse(body)
    if wrong_field in fields:
        raise FieldError(wrong_field, f"a request with {wrong_field!r} belongs on {other_route}")
    _check(fields, rules)
    if "stream_options" in fields and not fields.get("stream"):
        raise FieldError("stream_options", "'stream_options' needs 'stream' to be true")
    if fields.get("stop") == []:
        del fields["stop"]
    return fields


def _parse(body: bytes) -> Fields:
    """Parse the body, and drop the fields that are null, since null asks for the default."""
    document = parse_json(body)
    if not isinstance(document, dict):
        raise ShoalError("the request must be a JSON object")
    try:
        json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise ShoalError("the request has a string that is not valid Unicode") from None
    except ValueError:
        raise ShoalError("the request has a number that is not finite") from None
    return {name: value for name, value in document.items() if value is not None}


def _check(fields: Fields, rules: Mapping[str, _FieldRule]) -> Fields:
    for name, rule in rules.items():
        if name in fields:
            try:
                msgspec.convert(fields[name], rule.kind)
            except msgspec.ValidationError as error:
                raise FieldError(name, _explain(name, fields[name], rule, error)) from None
        elif rule.required:
            raise FieldError(name, f"the request needs {name!r}: {rule.description}")
    return fields


def _explain(name: str, value: object, rule: _FieldRule, error: msgspec.ValidationError) -> str:
    cause, is_nested, path = str(error).rpartition(" - at `$")
    if is_nested:  # msgspec's message may quote the client's value, however long.
        return f"{name!r} must be {rule.description}; see {name}{path[:-1]}: {cause[:200]}"
    return f"{name!r} must be {rule.description}, not {quote(value)}"
