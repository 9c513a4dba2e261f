"""What differs between engines: the command line, and the requests that each can serve."""

from pathlib import Path
from typing import Protocol

from msgspec import Struct

from shoal.workers.backends.llm.process.connection import Json
from shoal.workers.backends.llm.process.program import EngineLaunch, EngineProgram


class EngineTraits(Struct, frozen=True, kw_only=True):
    """The facts about an engine that are the same for every model."""

    program: str  # The name of its executable.
    install_command: str
    # The request fields that the engine honours, besides `validation.COMMON_FIELDS`. No other field
    # is ever sent to it.
    completion_fields: frozenset[str]
    chat_fields: frozenset[str]
    takes_media: bool = True  # Whether a chat message may have parts other than text.
    applies_stops: bool = True  # If false, the worker looks for the stop strings itself.
    # Whether the engine streams a tool call before the model has written all of it.
    streams_partial_tool_calls: bool = True
    # Whether the engine makes named semaphores. Its processes must have opened all of them by the
    # time that it is healthy, because the worker then unlinks the names.
    names_semaphores: bool = False


class Engine(Protocol):
    """An engine, with one model's settings. Constructing one reads files and starts nothing."""

    @property
    def traits(self) -> EngineTraits: ...

    def launch(self, program: EngineProgram, folder: Path) -> EngineLaunch:
        """Return how to start the engine. `folder` is empty, private, and lasts while it runs."""

    def translate(self, request: Json) -> Json:
        """Turn a validated request into the body to send, which asks for a stream and for usage."""


def with_continuous_usage(request: Json, model: str) -> Json:
    """Make the request a stream that reports the token counts so far in every chunk."""
    options = {"include_usage": True, "continuous_usage_stats": True}
    return request | {"model": model, "stream": True, "stream_options": options}
