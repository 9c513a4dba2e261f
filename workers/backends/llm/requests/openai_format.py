"""Requests as the OpenAI routes send them: JSON in `openai_request` and `openai_response`."""

import secrets
import time
from collections.abc import Iterator
from typing import Final

import msgspec

from shoal.errors import ShoalError
from shoal.workers.backends.joining import Tensors
from shoal.workers.backends.llm.process.connection import Json
from shoal.workers.backends.llm.requests.engine_request import EngineRequest
from shoal.workers.backends.llm.requests.tensors import strings

# The values of these keys come whole. Any other text, and every list, comes in pieces to be joined.
_UNSPLIT_KEYS: Final = ("finish_reason", "id", "name", "role", "stop_reason", "type")


class _StreamFields(msgspec.Struct):
    stream: bool | None = None
    stream_options: Json | None = None


class OpenAiFormat:
    """A `RequestFormat` for the body of a completion or a chat completion."""

    def __init__(self, body: str, model: str) -> None:
        try:
            fields = msgspec.json.decode(body, type=Json)
            delivery = msgspec.convert(fields, _StreamFields)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ShoalError(f"openai_request is not valid: {error}") from None
        if fields.get("messages") is None and fields.get("prompt") is None:
            raise ShoalError("openai_request needs 'prompt' or 'messages'")
        if (limit := fields.pop("max_completion_tokens", None)) is not None:
            fields["max_tokens"] = limit
        prompt = fields.get("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
            fields["prompt"] = prompt[0]
        own = ("model", "stream", "stream_options")
        self.fields = {
            key: one for key, one in fields.items() if key not in own and one is not None
        }
        self.streamed = bool(delivery.stream)
        self._sends_usage = bool((delivery.stream_options or {}).get("include_usage"))
        self._model = model

    def responses(self, engine_request: EngineRequest) -> Iterator[tuple[Tensors | None, bool]]:
        prefix, kind = "cmpl", "text_completion"
        if engine_request.chat:
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * self.streamed
        head = {"id": f"{prefix}-{secrets.token_hex(16)}", "object": kind}
        envelope: Json = head | {"created": int(time.time()), "model": self._model}
        whole: dict[int, Json] = {}
        for choice in engine_request.choices():
            if self.streamed:
                yield _outputs(envelope | {"choices": [choice]}), False
            else:
                _merge_chunk(whole.setdefault(choice["index"], {}), choice)
        if self.streamed and not self._sends_usage:
            yield None, True
            return
        engine_request.count_input()
        choices = [_finished(whole[index]) for index in sorted(whole)]
        yield _outputs(envelope | {"choices": choices, "usage": engine_request.usage}), True


def _outputs(document: Json) -> Tensors:
    return {"openai_response": strings([msgspec.json.encode(document)])}


def _merge_chunk(whole: Json, piece: Json) -> None:
    """Add one chunk of a choice to what has been collected of it."""
    for key, value in piece.items():
        if key == "tool_calls":
            calls = whole.setdefault(key, {})
            for call in value or ():
                _merge_chunk(calls.setdefault(call.pop("index", 0), {}), call)
        elif isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            _merge_chunk(whole[key], value)
        elif isinstance(value, str | list) and whole.get(key) and key not in _UNSPLIT_KEYS:
            whole[key] += value
        elif value is not None or key not in whole:
            whole[key] = value


def _finished(choice: Json) -> Json:
    """Turn the merged chunks of a choice into the choice of an unstreamed reply."""
    if (message := choice.pop("delta", None)) is not None:
        calls = list(message.pop("tool_calls", {}).values())
        message |= {
            "role": "assistant",
            "content": message.get("content") or (None if calls else ""),
        }
        choice["message"] = message | ({"tool_calls": calls} if calls else {})
    return choice
