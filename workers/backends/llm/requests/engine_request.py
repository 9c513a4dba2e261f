"""Runs one request in an engine, and hides how the engines' replies differ.

The engine is asked to stream even if the client is not, which shows when the first token comes and
lets the request be stopped early. The exception is an unstreamed reply that may call tools. Only
the engine can tell whether a call is complete, and when `max_tokens` cuts a call short, its stream
may close the call with arguments that the model never wrote.
"""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from time import monotonic

from shoal.errors import Code, ShoalError
from shoal.workers.backends.llm.engines.interface import Engine
from shoal.workers.backends.llm.process.connection import EngineAddress, EngineConnection, Json


class EngineRequest:
    """One request to an engine, with its token counts so far."""

    def __init__(
        self, request: Json, engine: Engine, address: EngineAddress, streamed: bool
    ) -> None:
        """`request` must have been validated. Nothing is sent until `choices` is read."""
        self.chat = "messages" in request
        self.input_tokens: int | None = None  # Some engines report this only at the end.
        # The tokens so far, by the index of the choice. Until the engine reports a count, each
        # chunk counts as one token.
        self.choice_tokens: Counter[int] = Counter()
        self._total_tokens: int | None = None  # The engine's final count, for all choices together.
        self.first_token_s: float | None = None  # Measured from the request's arrival here.
        self._body = engine.translate(request)
        if "tools" in request and engine.traits.streams_partial_tool_calls and not streamed:
            self._body["stream"] = False
            del self._body["stream_options"]
        stops = None if engine.traits.applies_stops else request.get("stop")
        self._stops = StopStrings(stops) if stops else None
        self._address = address
        self._connection: EngineConnection | None = None
        self._interrupted = False
        self._arrived_s = monotonic()

    @property
    def output_tokens(self) -> int:
        return self.choice_tokens.total() if self._total_tokens is None else self._total_tokens

    @property
    def usage(self) -> Json:
        inputs, outputs = self.input_tokens or 0, self.output_tokens
        total = inputs + outputs
        return {"prompt_tokens": inputs, "completion_tokens": outputs, "total_tokens": total}

    def choices(self) -> Iterator[Json]:
        """Yield each chunk of each choice. The token counts are final once all have been read."""
        unfinished: set[int] | None = None
        with closing(self._events(self._body)) as events:
            for choice in self._count_tokens(events):
                if self._stops is not None:
                    _apply_stops(choice, self._stops)
                unfinished = unfinished or set()
                if choice["finish_reason"]:
                    unfinished.discard(choice["index"])
                else:
                    unfinished.add(choice["index"])
                yield choice
                if self._stops is not None and self._stops.found:
                    break
        if unfinished is None or unfinished:
            raise ShoalError("the engine's reply ended before it was finished", Code.INTERNAL)

    def count_input(self) -> None:
        """Make sure that `input_tokens` is known.

        If the worker hung up at a stop string, the engine never reported it. The prompt is then
        sent again, for one token.
        """
        if self.input_tokens is None:
            for event in self._events(self._body | {"max_tokens": 1}):
                if usage := event.get("usage"):
                    self.input_tokens = usage["prompt_tokens"]

    def interrupt(self) -> None:
        """Stop the request, from any thread.

        This can miss a connection that is just being opened, so repeat it until the request ends.
        """
        self._interrupted = True
        if self._connection is not None:
            self._connection.interrupt()

    def _events(self, body: Json) -> Generator[Json, None, None]:
        if self._interrupted:
            raise ShoalError("the request was cancelled", Code.CANCELLED)
        route = "/v1/chat/completions" if self.chat else "/v1/completions"
        with closing(EngineConnection(self._address)) as self._connection:
            yield from self._connection.events(route, body)

    def _count_tokens(self, events: Iterator[Json]) -> Iterator[Json]:
        """Yield the choices in `events`, and update the token counts and the time to first token.

        The usage in an event with one choice is that choice's. With no choice, it is the total.
        """
        streams = self._body["stream"]
        for event in events:
            choices, tokens = event.get("choices") or (), None
            if usage := event.get("usage"):
                self.input_tokens = usage["prompt_tokens"]
                tokens = usage.get("completion_tokens") or 0
                self._total_tokens = None if streams and len(choices) == 1 else tokens
            for choice in choices:
                choice.setdefault("finish_reason", None)
                choice.setdefault("logprobs", None)
                if not streams:
                    yield _as_chunk(choice)
                    continue
                if self.chat:
                    has_text = any(value for key, value in choice["delta"].items() if key != "role")
                else:
                    has_text = bool(choice.setdefault("text", ""))
                if tokens is not None and len(choices) == 1:
                    self.choice_tokens[choice["index"]] = tokens
                elif has_text:
                    self.choice_tokens[choice["index"]] += 1
                    self._total_tokens = tokens
                if self.first_token_s is None and (has_text or choice["finish_reason"]):
                    self.first_token_s = monotonic() - self._arrived_s
                yield choice


class StopStrings:
    """Finds stop strings in streamed text, for an engine that does not look for them."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.found = False
        self._strings = strings
        self._held = ""

    def feed(self, text: str, last: bool = False) -> str:
        """Return the text that can be sent now. What might begin a stop string is held back."""
        text, self._held = self._held + text, ""
        # The stop string that ends first wins, so that it makes no difference how the text is cut
        # up.
        spans = [(at + len(stop), at) for stop in self._strings if (at := text.find(stop)) >= 0]
        if spans:
            self.found = True
            return text[: min(spans)[1]]
        if last:
            return text
        start = min((_partial_match_start(stop, text) for stop in self._strings), default=len(text))
        self._held = text[start:]
        return text[:start]


def _partial_match_start(stop: str, text: str) -> int:
    """Return where the longest suffix of `text` that is a prefix of `stop` starts."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


def _as_chunk(choice: Json) -> Json:
    """Rewrite an unstreamed chat choice as the only chunk of a stream."""
    choice["delta"] = message = choice.pop("message")
    for index, call in enumerate(message.get("tool_calls") or ()):
        call["index"] = index
    return choice


def _apply_stops(choice: Json, stops: StopStrings) -> None:
    """Cut the chunk's text at a stop string, and mark the choice as finished there."""
    holder, key = (choice["delta"], "content") if "delta" in choice else (choice, "text")
    text = stops.feed(holder.get(key) or "", last=bool(choice["finish_reason"]))
    if text or holder.get(key):
        holder[key] = text
    if stops.found:
        choice["finish_reason"] = "stop"
