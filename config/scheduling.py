"""The parts of a `ModelSpec` that say how its requests wait, and how they run together."""

from enum import StrEnum

from msgspec import Struct


class QueuePolicy(Struct, frozen=True):
    max_size: int = 0  # In requests; 0 leaves it to the server's limit.
    timeout_ns: int = 0  # How long a request may wait; 0 is no limit.
    allow_timeout_override: bool = False
    delays: bool = False  # Whether a request whose time is up goes to the back, and is not refused.


class Batching(Struct, frozen=True):
    """`dynamic_batching`, or a sequence model's strategy. Sizes count rows, not requests."""

    preferred_rows: tuple[int, ...]  # Ascending, and never empty.
    max_delay_ns: int = 0
    policy: QueuePolicy = QueuePolicy()
    levels: int = 0  # Of priority, from 1, which is the highest. 0 is no priorities.
    default_level: int = 0
    level_policies: dict[int, QueuePolicy] = {}
    preserve_ordering: bool = False

    def level_of(self, priority: int) -> int:
        return priority if 0 < priority <= self.levels else self.default_level


class ControlKind(StrEnum):
    """What a control input tells the model."""

    START = "CONTROL_SEQUENCE_START"
    END = "CONTROL_SEQUENCE_END"
    READY = "CONTROL_SEQUENCE_READY"
    ID = "CONTROL_SEQUENCE_CORRID"


class ControlSpec(Struct, frozen=True):
    name: str
    signal: ControlKind
    datatype: str
    false_true: tuple[bool | int | float, ...] = ()  # Two values, or none for the id.


class StateSpec(Struct, frozen=True):
    """A tensor that one request of a sequence gives as an output, and the next gets as an input."""

    input_name: str
    output_name: str
    datatype: str
    dims: tuple[int, ...]  # Without the batch dimension.
    initial_dims: tuple[int, ...]  # With no variable dimension.
    data_file: str = ""  # Relative to the model's `initial_state` folder. Zeros if not set.


class Sequences(Struct, frozen=True):
    """`sequence_batching`. Under the direct strategy, a batch is due at any preferred size."""

    direct: bool
    slots: int  # How many sequences one instance holds at a time.
    idle_ns: int
    controls: tuple[ControlSpec, ...] = ()
    states: tuple[StateSpec, ...] = ()


class BatchInput(Struct, frozen=True):
    """An input that describes the batch, and that no client sends."""

    name: str
    kind: str  # As in the configuration, such as BATCH_ELEMENT_COUNT.
    datatype: str
    source: str


class BatchOutput(Struct, frozen=True):
    """An output that is shared out among the requests by the shapes of one input."""

    name: str
    source: str


class Padding(Struct, frozen=True):
    """Length buckets: requests of similar length are padded to the longest in their batch."""

    axis: int  # In shapes as clients see them, where 0 is the batch.
    values: dict[str, bool | int | float | str]  # By input. A request's length is its longest's.
    trimmed: dict[str, str] = {}  # For each output to trim, the input whose length it gets.
    bounds: tuple[int, ...] = ()  # The longest length in each bucket, ascending, if they are given.


class Resource(Struct, frozen=True):
    name: str
    count: int
    is_global: bool = False  # Otherwise each device has its own.


class ResourceClaim(Struct, frozen=True):
    """What the rate limiter must grant an instance for it to run a batch."""

    resources: tuple[Resource, ...] = ()  # Each name once, and no count of 0.
    priority: int = 1  # With 2, it gets half as many turns as with 1.
