"""The interface between a worker and the library that runs its model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from shoal.config.errors import ShoalError
from shoal.config.model import Config, InstanceSpec, ModelSpec
from shoal.ipc.tensors import Array

Parameter = bool | int | float | str


class Context(Struct, frozen=True):
    """Which instance of which model a backend is to load."""

    model: str
    version: int
    directory: Path  # The model's folder; the version's folder is inside it.
    instance: InstanceSpec
    cores: int  # This instance's share of the cores that the server may use.
    settings: dict[str, str] = {}  # What `--backend-config` says about this backend.

    @property
    def version_directory(self) -> Path:
        return self.directory / str(self.version)


class Request(Struct, gc=False):
    """One request of a batch, already checked against the model's configuration."""

    # Read-only views of shared memory, valid until `execute`'s responses have been read. They
    # are contiguous but may be unaligned. `reshape` is applied. BYTES are object arrays.
    inputs: dict[str, Array]
    outputs: Sequence[str]  # The names of the outputs that are wanted.
    rows: int = 1  # The size of the batch dimension, or 1 if the model has none.
    id: str = ""
    parameters: dict[str, Parameter] | None = None
    correlation_id: int | str = 0
    flags: int = 0  # 1 starts a sequence, 2 ends one.
    timeout_us: int = 0


class Response(Struct, gc=False):
    outputs: dict[str, Array]  # Any layout. Those that were not asked for are dropped.
    parameters: dict[str, Parameter] | None = None


class Backend(ABC):
    """One instance of one model version. Every method is called on the worker's main thread.

    Raise `ShoalError` or `ConfigError` for a failure that its message explains in full. Any other
    exception is logged with its traceback.
    """

    # Whether `shoal check` may construct the backend and call `complete` and `verify`: true if
    # they only read the model's files, and run none of its code.
    inspectable: ClassVar[bool] = False

    def __init__(self, context: Context, config: Config) -> None:
        """Open the model's files. `config` is as written, with defaults."""
        self.context = context

    def complete(self, config: Config) -> Config:
        """Return `config` with whatever the model says about itself added."""
        return config

    def verify(self, spec: ModelSpec) -> None:  # noqa: B027
        """Raise `ConfigError` if the model cannot do what `spec` promises."""

    def initialize(self, spec: ModelSpec) -> None:  # noqa: B027
        """Get ready to execute."""

    @abstractmethod
    def execute(self, requests: Sequence[Request]) -> Sequence[Response | ShoalError]:
        """Run one batch, and return a response or an error for each request, in order.

        An exception fails the batch, whose requests may then be run again one at a time.
        """

    def release_inputs(self) -> None:  # noqa: B027
        """Copy any input of the last batch that is still needed: its memory is to be reused."""

    def finalize(self) -> None:  # noqa: B027
        """Clean up before the process exits."""
