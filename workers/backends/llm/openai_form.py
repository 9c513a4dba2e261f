"""`openai_request` and `openai_response`, which the OpenAI routes use."""

import secrets
import time
from collections.abc import Iterator
from typing import Final

import msgspec

from shoal.errors import ShoalError
from shoal.workers.backends.llm.description import Json
from shoal.workers.backends.llm.generation import Generation
from shoal.workers.backends.llm.tensors import Outputs, strings

# These come whole. Other text, and every list, comes in pieces.
_WHOLE: Final = ("finish_reason", "id", "name", "role", "stop_reason", "type")


class _Delivery(msgspec.Struct):
    stream: bool | None = None
    stream_options: Json | None = None


class OpenAiForm:
    def __init__(self, body: str, model: str) -> None:
        try:
            fields = msgspec.json.decode(body, type=Json)
            delivery = msgspec.convert(fields, _Delivery)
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

    def responses(self, generation: Generation) -> Iterator[tuple[Outputs | None, bool]]:
        prefix, kind = "cmpl", "text_completion"
        if generation.chat:
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * self.streamed
        head = {"id": f"{prefix}-{secrets.token_hex(16)}", "object": kind}
        envelope: Json = head | {"created": int(time.time()), "model": self._model}
        whole: dict[int, Json] = {}
        for choice in generation.choices():
            if self.streamed:
                yield _outputs(envelope | {"choices": [choice]}), False
            else:
                _extend(whole.setdefault(choice["index"], {}), choice)
        if self.streamed and not self._sends_usage:
            yield None, True
            return
        generation.count_input()
        choices = [_finished(whole[index]) for index in sorted(whole)]
        yield _outputs(envelope | {"choices": choices, "usage": generation.usage}), True


def _outputs(document: Json) -> Outputs:
    return {"openai_response": strings([msgspec.json.encode(document)])}


def _extend(whole: Json, piece: Json) -> None:
    for key, value in piece.items():
        if key == "tool_calls":
            calls = whole.setdefault(key, {})
            for call in value or ():
                _extend(calls.setdefault(call.pop("index", 0), {}), call)
        elif isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            _extend(whole[key], value)
        elif isinstance(value, str | list) and whole.get(key) and key not in _WHOLE:
            whole[key] += value
        elif value is not None or key not in whole:
            whole[key] = value


def _finished(choice: Json) -> Json:
    if (message := choice.pop("delta", None)) is not None:
        calls = list(message.pop("tool_calls", {}).values())
        message |= {
            "role": "assistant",
            "content": message.get("content") or (None if calls else ""),
        }
        choice["message"] = message | ({"tool_calls": calls} if calls else {})
    return choice
