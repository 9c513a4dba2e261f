"""One request's run in an engine, as a series of OpenAI choices that are right for any engine.

The engine streams, which shows when the first token comes, and lets any request be stopped. The
exception is a whole reply that may call tools: only the engine can tell whether a call is complete,
and its stream may close one that `max_tokens` cut short with arguments that the model never wrote.
"""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from time import monotonic

from shoal.errors import Code, ShoalError
from shoal.workers.backends.llm.connection import Address, Connection
from shoal.workers.backends.llm.description import Engine, Json
from shoal.workers.backends.llm.stops import Stops


class Generation:
    def __init__(self, request: Json, engine: Engine, address: Address, streamed: bool) -> None:
        """`request` has been checked. Nothing is sent until `choices` is read."""
        self.chat = "messages" in request
        self.input_tokens: int | None = None  # Some engines say only at the end.
        # So far, by the index of the choice. A chunk counts as one, until the engine says.
        self.choice_tokens: Counter[int] = Counter()
        self._total_tokens: int | None = None  # Of all the choices, as the engine says at the end.
        self.first_token_s: float | None = None  # From the request's arrival here.
        self._body = engine.translate(request)
        if "tools" in request and engine.streams_partial_tool_calls and not streamed:
            self._body["stream"] = False
            del self._body["stream_options"]
        stops = None if engine.applies_stops else request.get("stop")
        self._stops = Stops(stops) if stops else None
        self._address = address
        self._connection: Connection | None = None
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
        """Each is a piece of one choice. The counts are final once they have all been read."""
        unfinished: set[int] | None = None
        with closing(self._events(self._body)) as events:
            for choice in self._counted(events):
                if self._stops is not None:
                    _cut(choice, self._stops)
                unfinished = unfinished or set()
                (unfinished.discard if choice["finish_reason"] else unfinished.add)(choice["index"])
                yield choice
                if self._stops is not None and self._stops.found:
                    break
        if unfinished is None or unfinished:
            raise ShoalError("the engine's reply ended before it was finished", Code.INTERNAL)

    def count_input(self) -> None:
        """An engine that was hung up on at a stop string never said. So it is asked again."""
        if self.input_tokens is None:
            for event in self._events(self._body | {"max_tokens": 1}):
                if usage := event.get("usage"):
                    self.input_tokens = usage["prompt_tokens"]

    def interrupt(self) -> None:
        """From any thread. Call it again if the generation does not end."""
        self._interrupted = True
        if self._connection is not None:
            self._connection.interrupt()

    def _events(self, body: Json) -> Generator[Json, None, None]:
        if self._interrupted:
            raise ShoalError("the request was cancelled", Code.CANCELLED)
        route = "/v1/chat/completions" if self.chat else "/v1/completions"
        with closing(Connection(self._address)) as self._connection:
            yield from self._connection.events(route, body)

    def _counted(self, events: Iterator[Json]) -> Iterator[Json]:
        """The usage in a chunk is that of its own choice. Without a choice, it is that of all."""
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
                    yield _as_piece(choice)
                    continue
                if self.chat:
                    spoke = any(value for key, value in choice["delta"].items() if key != "role")
                else:
                    spoke = bool(choice.setdefault("text", ""))
                if tokens is not None and len(choices) == 1:
                    self.choice_tokens[choice["index"]] = tokens
                elif spoke:
                    self.choice_tokens[choice["index"]] += 1
                    self._total_tokens = tokens
                if self.first_token_s is None and (spoke or choice["finish_reason"]):
                    self.first_token_s = monotonic() - self._arrived_s
                yield choice


def _as_piece(choice: Json) -> Json:
    """A whole choice of a chat, in the form of a stream that has only one piece."""
    choice["delta"] = message = choice.pop("message")
    for index, call in enumerate(message.get("tool_calls") or ()):
        call["index"] = index
    return choice


def _cut(choice: Json, stops: Stops) -> None:
    holder, key = (choice["delta"], "content") if "delta" in choice else (choice, "text")
    text = stops.feed(holder.get(key) or "", last=bool(choice["finish_reason"]))
    if text or holder.get(key):
        holder[key] = text
    if stops.found:
        choice["finish_reason"] = "stop"
