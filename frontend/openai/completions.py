"""Serves /v1/completions and /v1/chat/completions."""

from collections import deque
from typing import Final

import msgspec

from shoal.errors import Code, ShoalError
from shoal.frontend.openai import capabilities
from shoal.frontend.openai.capabilities import (
    OPENAI_REQUEST,
    OPENAI_RESPONSE,
    TEXT_INPUT,
    TEXT_OUTPUT,
)
from shoal.frontend.openai.fields import Fields
from shoal.frontend.openai.model_requests import ModelRequests, flat_request, read_text
from shoal.frontend.openai.plain_text import PlainTextCompletion
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.segment_calls import TensorReader
from shoal.frontend.statuses import FieldError
from shoal.ipc.messages.inference import Reply

_DONE: Final = b"[DONE]"


class Completion:
    """One completion, which its route reads by calling `take` until that returns None.

    `take` gives the whole response once or, for a stream, each chunk and then `[DONE]`. If it gives
    an error, nothing follows.
    """

    def __init__(self, requests: ModelRequests, fields: Fields) -> None:
        self._streams = fields.get("stream")
        self._translation: _JsonPassThrough | PlainTextCompletion
        self._ending: deque[bytes] | None = None  # What is left to give, once the model is done.
        self._responses = requests.start(lambda target: self._translate(target, fields))

    @property
    def has_more_now(self) -> bool:
        return self._responses.has_more_now or bool(self._ending)

    async def take(self) -> bytes | Exception | None:
        while self._ending is None:
            result = await self._responses.take()
            if isinstance(result, Exception):
                self.cancel()
            if result:
                return result
            if result is None and self._ending is None:
                self._ending = deque(self._translation.finish())
                if self._streams:
                    self._ending.append(_DONE)
        return self._ending.popleft() if self._ending else None

    def cancel(self) -> None:
        self._ending = deque()
        self._responses.cancel()

    def _translate(
        self, target: TargetVersion, fields: Fields
    ) -> "_JsonPassThrough | PlainTextCompletion":
        spec = target.spec
        if capabilities.speaks_openai(spec):
            self._translation = _JsonPassThrough(target, fields)
        elif not capabilities.continues_text(spec):
            message = (
                f"model {spec.name!r} does not generate text: "
                f"that takes a string input {TEXT_INPUT!r} and a string output {TEXT_OUTPUT!r}"
            )
            raise FieldError("model", message)
        elif "messages" in fields:
            message = f"model {spec.name!r} cannot chat; send it a 'prompt' on /v1/completions"
            raise FieldError("model", message)
        else:
            self._translation = PlainTextCompletion(target, fields)
        return self._translation


class _JsonPassThrough:
    """The `Translation` for a model that reads and writes OpenAI's JSON, as an engine does."""

    def __init__(self, target: TargetVersion, fields: Fields) -> None:
        inputs = {OPENAI_REQUEST: msgspec.json.encode(fields).decode()}
        if (text := target.checker.inputs.get(TEXT_INPUT)) and not text.optional:
            inputs[TEXT_INPUT] = ""  # The model requires it, though the prompt is in the JSON.
        self.request = flat_request(target, inputs, OPENAI_RESPONSE)

    def encode(self, reply: Reply, read: TensorReader) -> bytes:
        text = read_text(reply, read, OPENAI_RESPONSE)
        try:
            return text and msgspec.json.format(text, indent=-1)  # An event must be one line.
        except msgspec.DecodeError as error:
            message = f"output {OPENAI_RESPONSE!r} is not JSON: {error}"
            raise ShoalError(message, Code.INTERNAL) from None

    def finish(self) -> list[bytes]:
        return []
