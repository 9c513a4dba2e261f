"""Checks a request's fields against what its engine honours, and lets no others through.

One engine serves all of a model's clients, and a value out of range can fail its whole batch.
"""

from typing import Annotated, Any, Final

import msgspec
from msgspec import Meta

from shoal.errors import ShoalError, did_you_mean, quote
from shoal.workers.backends.llm.engines.interface import EngineTraits
from shoal.workers.backends.llm.process.connection import Json

MAX_CHOICES: Final = 128
MAX_STOPS: Final = 64
MAX_STOP_CHARACTERS: Final = 1024
COMMON_FIELDS: Final = frozenset({"max_tokens", "seed", "stop", "temperature", "top_k", "top_p"})

_INT32: Final = 2**31 - 1
_Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
_FRACTION: Final = Annotated[float, Meta(ge=0, le=1)], "a number from 0 to 1"
_PENALTY: Final = Annotated[float, Meta(ge=-2, le=2)], "a number from -2 to 2"
_SWITCH: Final = bool, "true or false"
_FIELD_TYPES: Final[dict[str, tuple[Any, str]]] = {
    "echo": _SWITCH,
    "frequency_penalty": _PENALTY,
    "ignore_eos": _SWITCH,
    "lora_name": (str, "a name"),
    "max_tokens": (Annotated[int, Meta(ge=1, le=_INT32)], "a whole number from 1"),
    "messages": (Annotated[list[dict[str, Any]], Meta(min_length=1)], "a list of messages"),
    "min_p": _FRACTION,
    "min_tokens": (Annotated[int, Meta(ge=0, le=_INT32)], "a whole number from 0"),
    "n": (Annotated[int, Meta(ge=1, le=MAX_CHOICES)], f"a whole number from 1 to {MAX_CHOICES}"),
    "presence_penalty": _PENALTY,
    "repetition_penalty": (Annotated[float, Meta(gt=0, le=100)], "a number above 0, up to 100"),
    "seed": (Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)], "a signed 64-bit integer"),
    "stop": (
        _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)],
        f"up to {MAX_STOPS} strings of up to {MAX_STOP_CHARACTERS} characters",
    ),
    "temperature": (Annotated[float, Meta(ge=0, le=100)], "a number from 0 to 100"),
    "tools": (list[dict[str, Any]], "a list of objects"),
    "top_k": (Annotated[int, Meta(ge=-1, le=_INT32)], "a whole number from -1"),
    "top_p": _FRACTION,
}
# Many clients send every field, at its default. An engine that lacks one of these fields still does
# what was asked if it has this value, so the field is dropped and not refused.
_NEUTRAL: Final[Json] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_p": 0,
    "min_tokens": 0,
    "n": 1,
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "skip_special_tokens": True,
    "store": False,
    "tool_choice": "auto",
    "top_logprobs": 0,
}
_IGNORED_FIELDS: Final = (
    "metadata",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "user",
)
_MEDIA: Final = ("audio_url", "image_url", "video_url")


class _ToolFunction(msgspec.Struct):
    name: str
    arguments: str


class _ToolCall(msgspec.Struct):
    function: _ToolFunction


def validate_fields(fields: Json, engine: EngineTraits) -> Json:
    """Return the fields to send to the engine, or raise `ShoalError`.

    `fields` must have `prompt` or `messages`. Numbers may be in quotes, as Triton's clients send
    them.
    """
    chat = "messages" in fields
    honoured = COMMON_FIELDS | (engine.chat_fields if chat else engine.completion_fields)
    if fields.get("tool_choice") == "none" and "tool_choice" not in honoured:
        fields = {key: one for key, one in fields.items() if key not in ("tool_choice", "tools")}
    request = {}
    for key, value in fields.items():
        if key in _IGNORED_FIELDS or value is None or (key != "prompt" and value in ("", [], {})):
            continue
        value = _converted(key, value)
        if key in honoured or key == ("messages" if chat else "prompt"):
            request[key] = value
        elif not _is_neutral(key, value):
            hint = did_you_mean(key[:100], honoured) or f"it takes {', '.join(sorted(honoured))}"
            raise ShoalError(f"this model's engine does not honour {quote(key)}; {hint}")
    if "stop" in request:
        stops = request["stop"]
        request["stop"] = list(filter(None, [stops] if isinstance(stops, str) else stops))
    if chat:
        for message in _converted("messages", fields["messages"]):
            _check_message(message, engine)
    return request


def _is_neutral(key: str, value: object) -> bool:
    # `logprobs: 0` asks for the chosen tokens' log probabilities, and 0 == False in Python.
    return value is False if key == "logprobs" else _NEUTRAL.get(key) == value


def _converted(key: str, value: object) -> Any:
    kind, expected = _FIELD_TYPES.get(key, (Any, ""))
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise ShoalError(f"{key} must be {expected}, not {quote(value)}") from None


def _check_message(message: Json, engine: EngineTraits) -> None:
    """Check one chat message. Media must be inline, since an engine would fetch any URL or file."""
    content = message.get("content")
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list | None):
        raise ShoalError("each message needs a role, and text or a list of parts as its content")
    try:
        msgspec.convert(message.get("tool_calls"), list[_ToolCall] | None)
    except msgspec.ValidationError as error:
        raise ShoalError(f"a message's tool_calls are not valid: {error}") from None
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text" and isinstance(part.get("text"), str) and part.keys().isdisjoint(_MEDIA):
            continue
        if not engine.takes_media or kind not in _MEDIA:
            raise ShoalError(f"this model takes no message part like {quote(part)}")
        for source in (part[key] for key in _MEDIA if key in part):
            url = source.get("url") if isinstance(source, dict) else source
            if not isinstance(url, str) or not url.startswith("data:"):
                raise ShoalError(f"send each {kind} as a data: URL; the server fetches nothing")
