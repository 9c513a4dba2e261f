"""What sets one engine apart from another: its command line, and what it may be asked."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct

from shoal.config.model import Config
from shoal.workers.backends.interface import Context
from shoal.workers.backends.llm.connection import Address
from shoal.workers.backends.llm.program import Program

Json = dict[str, Any]


class Launch(Struct, frozen=True):
    arguments: list[str]
    address: Address
    variables: dict[str, str] = {}


class Engine(ABC):
    program: ClassVar[str]
    installation: ClassVar[str]  # The command that installs it.
    # The fields of a request that it honours, beside `parameters.COMMON`. No other reaches it.
    completion_fields: ClassVar[frozenset[str]]
    chat_fields: ClassVar[frozenset[str]]
    takes_media: ClassVar[bool] = True  # Whether a message may have parts other than text.
    applies_stops: ClassVar[bool] = True  # If not, the worker looks for the stop strings.
    # Whether its stream has a tool call before the model has written all of it.
    streams_partial_tool_calls: ClassVar[bool] = True
    # Whether it has named semaphores, all of which its processes have opened once it is healthy.
    names_semaphores: ClassVar[bool] = False

    @abstractmethod
    def __init__(self, context: Context, config: Config) -> None:
        """Read the model's settings, and run nothing. Raises `ConfigError`."""

    @abstractmethod
    def launch(self, program: Program, folder: Path) -> Launch:
        """`folder` is empty, private, and the engine's for as long as it runs."""

    @abstractmethod
    def translate(self, request: Json) -> Json:
        """A checked request as this engine takes it, streamed and with usage."""


def counted_as_it_goes(request: Json, model: str) -> Json:
    """For an engine that can report the usage so far in every chunk."""
    options = {"include_usage": True, "continuous_usage_stats": True}
    return request | {"model": model, "stream": True, "stream_options": options}
