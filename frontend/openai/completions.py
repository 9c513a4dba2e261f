"""Serves /v1/completions and /v1/chat/completions."""

from collections import deque
from collections.abc import Sequence
from typing import Final

import msgspec

from shoal.errors import Code, ShoalError
from shoal.frontend.client_shm.regions import Regions
from shoal.frontend.inference.bodies import RequestBody, inflated
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import DecodedRequest
from shoal.frontend.inference.codec_jobs import DecodeJob, EncodeJob
from shoal.frontend.inference.service import Decode
from shoal.frontend.inference.streams import StreamFormat
from shoal.frontend.offload.jobs import Buffer, HelperJob
from shoal.frontend.openai import capabilities
from shoal.frontend.openai.capabilities import (
    OPENAI_REQUEST,
    OPENAI_RESPONSE,
    TEXT_INPUT,
    TEXT_OUTPUT,
)
from shoal.frontend.openai.fields import Fields, KeptFields, read_chat, read_completion
from shoal.frontend.openai.model_requests import ModelRequests, flat_request, read_text
from shoal.frontend.openai.plain_text import PlainTextCompletion, plain_text_request
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.segment_calls import TensorReader
from shoal.frontend.scheduler_client.session import SchedulerSession
from shoal.frontend.statuses import FieldError
from shoal.ipc.messages.inference import Reply

_DONE: Final = b"[DONE]"


async def read_completion_fields(body: RequestBody, is_chat: bool) -> Fields:
    """Parse and check a body. Of a large one, return only the fields that the frontend reads."""
    if not body.text_cost.needs_helper:
        return _read(await body.read_inline(), is_chat)
    return (await body.read_in_helper(_CheckCompletion(is_chat, body.inflate_bytes))).result.fields


async def start_completion(
    requests: ModelRequests, fields: Fields, body: RequestBody, is_chat: bool
) -> "Completion":
    """Submit the request. A large body is parsed again, now that its model is known."""
    if not body.text_cost.needs_helper:
        return Completion(requests, fields, lambda target, _: completion_request(target, fields))
    return await requests.prepare(
        _DecodeCompletion(is_chat, body.inflate_bytes),
        body.upload,
        body.text_cost,
        lambda ready: Completion(requests, fields, ready.decode),
    )


def completion_request(target: TargetVersion, fields: Fields) -> DecodedRequest:
    spec = target.spec
    if capabilities.speaks_openai(spec):
        inputs = {OPENAI_REQUEST: msgspec.json.encode(fields).decode()}
        if (text := target.checker.inputs.get(TEXT_INPUT)) and not text.optional:
            inputs[TEXT_INPUT] = ""  # The model requires it, though the prompt is in the JSON.
        return flat_request(target, inputs, OPENAI_RESPONSE)
    if not capabilities.continues_text(spec):
        message = (
            f"model {spec.name!r} does not generate text: "
            f"that takes a string input {TEXT_INPUT!r} and a string output {TEXT_OUTPUT!r}"
        )
        raise FieldError("model", message)
    if "messages" in fields:
        message = f"model {spec.name!r} cannot chat; send it a 'prompt' on /v1/completions"
        raise FieldError("model", message)
    return plain_text_request(target, fields)


class Completion:
    """One completion, which its route reads by calling `take` until that returns None.

    `take` gives the whole response once or, for a stream, each chunk and then `[DONE]`. If it gives
    an error, nothing follows.
    """

    def __init__(self, requests: ModelRequests, fields: Fields, decode: Decode) -> None:
        self._streams = fields.get("stream")
        self._pacer = requests.offloader.pacer
        self._format: _JsonPassThrough | PlainTextCompletion = _JsonPassThrough()
        # The parts of each document that is left to give, once the model is done.
        self._ending: deque[Sequence[Buffer]] | None = None

        def translate(
            target: TargetVersion, session: SchedulerSession
        ) -> tuple[DecodedRequest, StreamFormat]:
            request = decode(target, session)
            if not capabilities.speaks_openai(target.spec):
                self._format = PlainTextCompletion(target.spec, fields)
            return request, self._format

        self._responses = requests.start(translate)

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
                self._ending = deque(self._format.finish())
                if self._streams:
                    self._ending.append([_DONE])
        return await self._pacer.join(self._ending.popleft()) if self._ending else None

    def cancel(self) -> None:
        self._ending = deque()
        self._responses.cancel()


class _JsonPassThrough(EncodeJob[None]):
    """The `StreamFormat` for a model that writes OpenAI's JSON itself, as an engine does."""

    def next_job(self) -> EncodeJob[None]:
        return self

    def encode(
        self, reply: Reply, plan: ReplyPlan, read: TensorReader
    ) -> tuple[None, Sequence[Buffer]]:
        text = read_text(reply, read, OPENAI_RESPONSE)
        try:  # An event must be one line.
            return None, [text and msgspec.json.format(text, indent=-1)]
        except msgspec.DecodeError as error:
            message = f"output {OPENAI_RESPONSE!r} is not JSON: {error}"
            raise ShoalError(message, Code.INTERNAL) from None

    def absorb(self, result: None, data: bytes) -> Sequence[Buffer]:
        return [data]

    def finish(self) -> list[Sequence[Buffer]]:
        return []


class _CheckCompletion(HelperJob[KeptFields]):
    is_chat: bool
    inflate_bytes: int

    def run(self, inputs: Sequence[Buffer]) -> tuple[KeptFields, Sequence[Buffer]]:
        return KeptFields.of(_read(inflated(inputs[0], self.inflate_bytes), self.is_chat)), []


class _DecodeCompletion(DecodeJob):
    is_chat: bool
    inflate_bytes: int

    def decode(self, body: Buffer, target: TargetVersion, regions: Regions) -> DecodedRequest:
        return completion_request(target, _read(inflated(body, self.inflate_bytes), self.is_chat))


def _read(body: Buffer, is_chat: bool) -> Fields:
    return (read_chat if is_chat else read_completion)(bytes(body))
