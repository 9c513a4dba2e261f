"""The interface between a worker and the library that runs its model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from enum import Enum, auto
from pathlib import Path
from typing import ClassVar, NoReturn, Protocol, final

from msgspec import Struct

from shoal.config.model import Config, InstanceSpec, ModelSpec, ReleaseFiles
from shoal.errors import ShoalError
from shoal.ipc.reports.traces import TraceContext
from shoal.ipc.shm.tensors import Array
from shoal.workers.meters import Meters

Parameter = bool | int | float | str


class Request(Struct, gc=False):
    """One request of a batch, already checked against the model's configuration."""

    # Read-only views of shared memory, valid until `execute`'s responses have been read. They
    # are contiguous but may be unaligned. `reshape` is applied. BYTES are object arrays.
    # A forked child has no shared memory, so copy what it needs before the fork.
    inputs: dict[str, Array]
    outputs: Sequence[str]  # The names of the outputs that are wanted.
    rows: int = 1  # The size of the batch dimension, or 1 if the model has none.
    id: str = ""
    parameters: dict[str, Parameter] | None = None
    correlation_id: int | str = 0
    flags: int = 0  # 1 starts a sequence, 2 ends one.
    timeout_us: int = 0
    ticket: int = 0  # Names it to the `Host`. The same each time that it is rescheduled.
    trace: TraceContext | None = None  # If it is being traced. In a call, that of its parent.


class Response(Struct, gc=False):
    outputs: dict[str, Array]  # Any layout. Sent in this order; those not asked for are dropped.
    parameters: dict[str, Parameter] | None = None


@final
class Later(Enum):
    """In place of a response."""

    STREAMED = auto()  # It is answered through `Host.stream`, now or afterwards.
    RESCHEDULED = auto()  # It is to come again in a later batch of this instance.


Result = Response | ShoalError | Later


class Stream(Protocol):
    """The way to answer one request from any thread, at any time."""

    @property
    def cancelled(self) -> bool:
        """Whether nobody reads it any more. What is sent is then dropped."""

    def send(
        self, result: Response | ShoalError | None, final: bool, may_wait: bool = True
    ) -> None:
        """Waits while the reader is behind. Without `may_wait`, other streams go first: if any
        is open, it runs 8 MiB ahead, and then a reader that stands still for a second loses it."""

    def abandon(self) -> None:
        """Fail it if it has not ended. Safe to call from `__del__`."""


class Call(Protocol):
    """The responses to a request that this model has made of another."""

    def next(self) -> "Future[Response | ShoalError | None]":
        """The next response, or None after the last. Ask for one at a time."""

    def cancel(self) -> None: ...

    def abandon(self) -> None:
        """Cancel it soon. Safe to call from `__del__`."""


class Host(Protocol):
    """The server, as a backend sees it. It may be used from any thread."""

    @property
    def meters(self) -> Meters:
        """Custom metrics. Flush them at the end of a batch, for a scrape after it to see them."""

    def stream(self, ticket: int) -> Stream:
        """Open it during the request's batch."""

    def is_cancelled(self, ticket: int) -> bool: ...

    def call(
        self, model: str, version: int | None, request: Request, streaming: bool, blocking: bool
    ) -> Call:
        """`blocking` says that the present batch cannot end until this call has."""

    def load_model(self, name: str, config_json: str, files: dict[str, bytes]) -> None: ...

    def unload_model(self, name: str, dependents: bool) -> None: ...

    def is_model_ready(self, name: str, version: int | None) -> bool: ...

    def resign(self, reason: str) -> NoReturn:
        """Have this worker replaced. Its open streams fail, and its batch may be run again."""


class Context(Struct, frozen=True):
    """Which instance of which model a backend is to load."""

    model: str
    version: int
    directory: Path  # The model's folder; the version's folder is inside it.
    instance: InstanceSpec
    cores: int  # This instance's share of the cores that the server may use.
    settings: dict[str, str] = {}  # What `--backend-config` says about this backend.
    host: Host | None = None  # None under `shoal check`.
    backend_file: str = ""  # For a backend written as a Python model: its code.
    cpu_fallback: bool = False  # Whether a GPU instance that cannot use its GPU may use the CPU.
    engine_cache_dir: str = ""  # As the server's setting of that name.
    scratch_dir: str = ""  # For an engine: a folder that the server clears when it starts and ends.
    files: ReleaseFiles = ReleaseFiles()  # Empty outside a server.

    @property
    def version_directory(self) -> Path:
        return self.directory / str(self.version)


class Backend(ABC):
    """One instance of one model version. Every method is called on the worker's main thread.

    Raise `ShoalError` or `ConfigError` for a failure that its message explains in full. Any other
    exception is logged with its traceback.
    """

    # Whether `shoal check` may construct the backend and call `complete` and `verify`: true if
    # they only read the model's files, and run none of its code.
    inspectable: ClassVar[bool] = False
    # Whether it has no side effects, so that the requests of a failed batch may be run again. On a
    # GPU, such a backend's worker is also sent its next batch while one runs, unless it streams.
    repeatable: ClassVar[bool] = False
    # Whether an output that has no `reshape` comes without the axes that its `dims` fix at 1.
    squeezes_outputs: ClassVar[bool] = False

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
    def execute(self, requests: Sequence[Request]) -> Sequence[Result]:
        """Run one batch, and return a result for each request, in order.

        An exception fails the batch, whose requests may then be run again one at a time.
        """

    def readiness_check(self) -> Callable[[], bool] | None:
        """The model's own test of readiness, if it has one. That runs on another thread."""
        return None

    def release_inputs(self) -> None:  # noqa: B027
        """Copy any input of the last batch that is still needed: its memory is to be reused."""

    def finalize(self) -> None:  # noqa: B027
        """Clean up before the process exits."""
