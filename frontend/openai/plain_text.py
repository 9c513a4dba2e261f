"""Completions from a model that knows nothing of OpenAI, and has `text_input` and `text_output`.

Its other tensors, if it has any, are named as in Triton's vLLM and TensorRT-LLM backends.
"""

import codecs
import secrets
import time
from collections.abc import Sequence
from typing import Final

import msgspec
from msgspec import Struct

from shoal.config.model import ModelSpec
from shoal.errors import Code, ShoalError, quote
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import Buffer, DecodedRequest
from shoal.frontend.inference.codec_jobs import EncodeJob
from shoal.frontend.openai.capabilities import (
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    TEXT_INPUT,
    TEXT_OUTPUT,
    counts_tokens,
)
from shoal.frontend.openai.fields import Fields
from shoal.frontend.openai.model_requests import flat_request, read_count, read_text
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.segment_calls import TensorReader
from shoal.frontend.statuses import FieldError
from shoal.ipc.messages.inference import Reply

MAX_WHOLE_BYTES: Final = 16 << 20  # The limit on a completion that is not streamed.

_FINISH_REASON: Final = "finish_reason"
_SAMPLING: Final = "sampling_parameters"
_DEFAULT_MAX_TOKENS: Final = 16  # OpenAI's default, used if the model requires the input.
_NOT_SETTINGS: Final = ("model", "prompt", "stream", "stream_options", "user")
_OTHER_NAMES: Final = {"seed": "random_seed", "stop": "stop_words"}  # As TensorRT-LLM has them.
# Boolean inputs that are always set to true, if the model has them.
_SWITCHES: Final = (
    "exclude_input_in_output",
    *(f"return_{output}" for output in (_FINISH_REASON, INPUT_TOKENS, OUTPUT_TOKENS)),
)
# The defaults, which many clients always send. They are accepted even if the model lacks the input.
_NEUTRAL_SAMPLING: Final = {
    "frequency_penalty": 0,
    "logit_bias": {},
    "presence_penalty": 0,
    "temperature": 1,
    "top_p": 1,
}
# Any other value of these fields asks for more than one plain text, and is refused.
_NEUTRAL_SHAPE: Final = {"best_of": 1, "echo": False, "logprobs": None, "n": 1, "suffix": ""}


def plain_text_request(target: TargetVersion, fields: Fields) -> DecodedRequest:
    spec = target.spec
    if _streams_usage(fields) and not _counts(spec):
        message = (
            f"model {spec.name!r} cannot report usage, for want of the outputs "
            f"{INPUT_TOKENS!r} and {OUTPUT_TOKENS!r}; leave out 'include_usage'"
        )
        raise FieldError("stream_options", message)
    outputs = [one.name for one in spec.outputs if one.name in (TEXT_OUTPUT, _FINISH_REASON)]
    outputs += [INPUT_TOKENS, OUTPUT_TOKENS] if _counts(spec) else []
    return flat_request(target, _inputs(target, fields), *outputs)


class _TextProgress(Struct):
    """What one response says, besides its text."""

    size_bytes: int  # Of its text, as the model gave it.
    undecoded: bytes  # The start of a character whose rest is in the next response.
    hit_length: bool
    input_tokens: int
    output_tokens: int


class _EscapeText(EncodeJob[_TextProgress]):
    """Gives a response's text as the inside of a JSON string."""

    undecoded: bytes

    def encode(
        self, reply: Reply, plan: ReplyPlan, read: TensorReader
    ) -> tuple[_TextProgress, Sequence[Buffer]]:
        hit_length = read_text(reply, read, _FINISH_REASON) == b"length"
        tokens = read_count(reply, read, INPUT_TOKENS), read_count(reply, read, OUTPUT_TOKENS)
        new = read_text(reply, read, TEXT_OUTPUT)
        data = self.undecoded + new
        text, used = codecs.utf_8_decode(data, "replace", False)
        return _TextProgress(len(new), data[used:], hit_length, *tokens), [_escaped(text)]


class PlainTextCompletion:
    """The `StreamFormat` that wraps a model's text in OpenAI's JSON."""

    def __init__(self, spec: ModelSpec, fields: Fields) -> None:
        self._streams = fields.get("stream", False)
        self._streams_usage = _streams_usage(fields)
        self._counts = _counts(spec)
        self._head = {
            "id": f"cmpl-{secrets.token_hex(16)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": spec.name,
        }
        self._undecoded = b""
        self._kept = bytearray()  # The escaped text so far, if the completion is not streamed.
        self._kept_bytes = 0  # Its size before it was escaped.
        self._finish_reason = "stop"
        self._input_tokens = self._output_tokens = 0

    def next_job(self) -> EncodeJob[_TextProgress]:
        return _EscapeText(self._undecoded)

    def absorb(self, result: _TextProgress, data: bytes) -> Sequence[Buffer]:
        """Take in one response, which has only new text. Return a chunk if there is one to send."""
        if result.hit_length:
            self._finish_reason = "length"
        self._input_tokens = result.input_tokens or self._input_tokens
        self._output_tokens += result.output_tokens
        self._undecoded = result.undecoded
        if self._streams:
            return self._with_text([data], None) if data else []
        if self._kept_bytes + result.size_bytes > MAX_WHOLE_BYTES:
            message = f"the completion is over {MAX_WHOLE_BYTES} bytes long; set 'stream' to true"
            raise ShoalError(message, Code.INVALID_ARG)
        self._kept_bytes += result.size_bytes
        self._kept += data
        return []

    def finish(self) -> list[Sequence[Buffer]]:
        """Return the parts of the whole response, or else of each chunk that ends the stream."""
        text = [memoryview(self._kept), _escaped(self._undecoded.decode(errors="replace"))]
        with_usage = self._counts and not self._streams
        last = self._with_text(text, self._finish_reason, with_usage)
        return [last, [self._document([], with_usage=True)]] if self._streams_usage else [last]

    def _with_text(
        self, text: Sequence[Buffer], finish_reason: str | None, with_usage: bool = False
    ) -> Sequence[Buffer]:
        """Return a document with one choice, in parts, so that a long text is not copied here."""
        choice = {"index": 0, "text": "", "logprobs": None, "finish_reason": finish_reason}
        before, key, after = self._document([choice], with_usage).rpartition(b'"text":"')
        return [before + key, *text, after]

    def _document(self, choices: Sequence[object], with_usage: bool) -> bytes:
        document = self._head | {"choices": choices}
        if with_usage:
            document["usage"] = {
                "prompt_tokens": self._input_tokens,
                "completion_tokens": self._output_tokens,
                "total_tokens": self._input_tokens + self._output_tokens,
            }
        return msgspec.json.encode(document)


def _escaped(text: str) -> Buffer:
    return memoryview(msgspec.json.encode(text))[1:-1]


def _streams_usage(fields: Fields) -> bool:
    return bool(fields.get("stream_options", {}).get("include_usage"))


def _counts(spec: ModelSpec) -> bool:
    return counts_tokens(spec, INPUT_TOKENS) and counts_tokens(spec, OUTPUT_TOKENS)


def _inputs(target: TargetVersion, fields: Fields) -> dict[str, object]:
    """Return the inputs. A setting goes to the input of its name, or to `sampling_parameters`."""
    declared, model = target.checker.inputs, f"model {target.spec.name!r}"
    if not isinstance(fields["prompt"], str):
        raise FieldError("prompt", f"{model} takes one prompt at a time, as a string")
    inputs: dict[str, object] = {}
    if "max_tokens" in declared and not declared["max_tokens"].optional:
        inputs["max_tokens"] = _DEFAULT_MAX_TOKENS
    sampling = {}
    for name, value in fields.items():
        if name in _NOT_SETTINGS:
            continue
        if name in _NEUTRAL_SHAPE:
            if value != _NEUTRAL_SHAPE[name]:
                raise FieldError(name, f"{model} gives one plain text; leave out {name!r}")
        elif matches := [one for one in (name, _OTHER_NAMES.get(name)) if one in declared]:
            inputs[matches[0]] = value
        elif _SAMPLING in declared:
            sampling[name] = value
        elif value != _NEUTRAL_SAMPLING.get(name):
            message = f"{model} has no input {quote(name)}, and no {_SAMPLING!r}; leave it out"
            raise FieldError(name, message)
    if _SAMPLING in declared:
        inputs[_SAMPLING] = msgspec.json.encode(sampling).decode()
    if "stream" in declared:  # A model that is not decoupled can answer only once.
        inputs["stream"] = fields.get("stream", False) and target.spec.decoupled
    switches = {name: True for name in _SWITCHES if name in declared}
    return inputs | switches | {TEXT_INPUT: fields["prompt"]}
