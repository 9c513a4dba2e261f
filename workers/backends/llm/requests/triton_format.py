"""Requests as Triton's vLLM backend takes them: `text_input` in, and `text_output` out."""

from collections.abc import Iterator, Sequence
from typing import Any, Final

import msgspec
import numpy as np

from shoal.errors import ShoalError
from shoal.workers.backends.interface import Request
from shoal.workers.backends.joining import Tensors
from shoal.workers.backends.llm.process.connection import Json
from shoal.workers.backends.llm.requests.engine_request import EngineRequest
from shoal.workers.backends.llm.requests.tensors import elements, strings

_EXTRAS: Final = ("finish_reason", "cumulative_logprob", "num_input_tokens", "num_output_tokens")
# Triton's TensorRT-LLM models have other names for these fields.
_ALIASES: Final = {"stop_words": "stop", "random_seed": "seed", "min_length": "min_tokens"}
_LISTS: Final = ("stop", "stop_words", "bad_words", "stop_token_ids", "allowed_token_ids")
_NO_EQUIVALENT: Final = {
    "image": "send it in a chat completion, as a data: URL",
    "return_logprobs": "ask /v1/completions for logprobs",
}


class TritonFormat:
    """A `RequestFormat` for a prompt in `text_input`.

    Sampling parameters come from the JSON in `sampling_parameters` or, without that, from the
    request's own parameters. Any other input is a sampling parameter too, and overrides them.
    """

    def __init__(self, request: Request) -> None:
        given = {name: _value(name, array) for name, array in request.inputs.items()}
        for name, hint in _NO_EQUIVALENT.items():
            if given.pop(name, None):
                raise ShoalError(f"input {name!r} is not supported; {hint}")
        if (prompt := given.pop("text_input", None)) is None:
            raise ShoalError("the request needs the input 'text_input'")
        self.streamed = bool(given.pop("stream", False))
        excludes = given.pop("exclude_input_in_output", self.streamed)
        if self.streamed and not excludes:
            raise ShoalError("a stream never repeats the prompt; leave out exclude_input_in_output")
        self._prefix = "" if excludes else prompt
        self._extras = {name for name in _EXTRAS if given.pop(f"return_{name}", False)}
        given.pop("openai_request", None)
        text = given.pop("sampling_parameters", None)
        sampling = (_object(text) if text else _without_headers(request.parameters or {})) | given
        for key in ("prompt", "messages"):
            if key in sampling:
                raise ShoalError(f"{key!r} is not a sampling parameter; use the input text_input")
        self.fields = {_ALIASES.get(key, key): value for key, value in sampling.items()}
        self.fields["prompt"] = prompt
        if "cumulative_logprob" in self._extras:
            self.fields.setdefault("logprobs", 0)
        if isinstance(constraints := self.fields.get("structured_outputs"), str):
            self.fields["structured_outputs"] = _object(constraints, "structured_outputs")

    def responses(self, engine_request: EngineRequest) -> Iterator[tuple[Tensors | None, bool]]:
        count = int(float(self.fields.get("n") or 1))
        pieces = [[self._prefix] for _ in range(count)]
        reasons: list[str | None] = [None] * count
        logprobs = [0.0] * count
        tokens, sent_tokens = [0] * count, [0] * count

        def outputs() -> Tensors:
            made = {"text_output": strings(["".join(one) for one in pieces])}
            if "finish_reason" in self._extras:
                made["finish_reason"] = strings([str(reason) for reason in reasons])
            if "cumulative_logprob" in self._extras:
                made["cumulative_logprob"] = np.array(logprobs, np.float32)
            if "num_input_tokens" in self._extras and engine_request.input_tokens is not None:
                made["num_input_tokens"] = np.array([engine_request.input_tokens], np.uint32)
            if "num_output_tokens" in self._extras:
                made["num_output_tokens"] = (
                    np.subtract(tokens, sent_tokens).clip(0).astype(np.uint32)
                )
            return made

        for choice in engine_request.choices():
            index = choice["index"]
            pieces[index].append(choice["text"])
            reasons[index] = choice["finish_reason"]
            logprobs[index] += _total(choice["logprobs"])
            tokens[index] = engine_request.choice_tokens[index]
            # The last chunk is held back, so that it goes out with the final token counts.
            if self.streamed and choice["text"] and not all(reasons):
                yield outputs(), False
                pieces, sent_tokens = [[] for _ in range(count)], tokens.copy()
        if count == 1:  # Some engines count only at the end.
            tokens[0] = engine_request.output_tokens
        if "num_input_tokens" in self._extras:
            engine_request.count_input()
        yield outputs(), True


def _value(name: str, array: Any) -> Any:
    values = elements(name, array)
    if name in _LISTS or name == "image":
        return [one for one in values if one != ""]
    if len(values) > 1:
        raise ShoalError(f"input {name!r} has {len(values)} values; send a request for each")
    return values[0] if values else None


def _without_headers(parameters: Json) -> Json:
    """Drop the HTTP headers that the server forwards as parameters. No sampling name has a dash."""
    return {key: value for key, value in parameters.items() if "-" not in key}


def _object(text: str, name: str = "sampling_parameters") -> Json:
    try:
        return msgspec.json.decode(text, type=Json)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ShoalError(f"{name} must be a JSON object: {error}") from None


def _total(logprobs: Json | None) -> float:
    values: Sequence[float | None] = (logprobs or {}).get("token_logprobs") or ()
    return sum(filter(None, values))
