"""The structs that say how a model's requests are queued, batched and given their turn to run.

They are parts of a `ModelSpec` or an `InstanceSpec` (see `model.py`). The modules in `sections/`
and `placement/` build them from the configuration. A *row* is one item along a tensor's batch
dimension, so a request may have several rows.
"""

from enum import StrEnum

from msgspec import Struct


class QueuePolicy(Struct, frozen=True):
    """The limits on a model's queue, or on one priority level of it."""

    max_size: int = 0  # The most requests that may wait. 0 means the server's `--max-queue-size`.
    timeout_ns: int = 0  # How long a request may wait. 0 means no limit.
    allow_timeout_override: bool = False  # Whether a request may ask for a shorter timeout.
    # Triton's `timeout_action: DELAY`: a request whose timeout passes moves behind the others of
    # its level instead of being refused.
    delays: bool = False


class Batching(Struct, frozen=True):
    """How waiting requests are combined into batches.

    This comes from `dynamic_batching`, or from the strategy under `sequence_batching`.
    """

    # Batch sizes, in rows, that are worth running without further delay. Ascending and never empty.
    preferred_rows: tuple[int, ...]
    max_delay_ns: int = 0  # How long a request may wait for its batch to reach a preferred size.
    policy: QueuePolicy = QueuePolicy()  # Applies to every level that is not in `level_policies`.
    levels: int = 0  # The number of priority levels, of which 1 is the highest. 0 means none.
    default_level: int = 0  # The level of a request that gives no valid priority.
    level_policies: dict[int, QueuePolicy] = {}
    preserve_ordering: bool = False  # Whether replies must leave in the order that requests came.

    def level_of(self, priority: int) -> int:
        """The level at which a request with this `priority` parameter waits."""
        return priority if 0 < priority <= self.levels else self.default_level


class ControlKind(StrEnum):
    """What a control input tells the model about a row of the batch."""

    START = "CONTROL_SEQUENCE_START"  # The request is the first of its sequence.
    END = "CONTROL_SEQUENCE_END"  # The request is the last of its sequence.
    READY = "CONTROL_SEQUENCE_READY"  # The row holds a request, and is not an empty slot.
    ID = "CONTROL_SEQUENCE_CORRID"  # The sequence's id.


class ControlSpec(Struct, frozen=True):
    """A control input: a tensor that the server adds to each request of a sequence."""

    name: str
    kind: ControlKind
    datatype: str
    # The values that stand for false and for true. Empty for `ControlKind.ID`.
    false_true: tuple[bool | int | float, ...] = ()


class StateSpec(Struct, frozen=True):
    """Implicit state: an output of one request that becomes an input of the sequence's next."""

    input_name: str
    output_name: str
    datatype: str
    dims: tuple[int, ...]  # The declared shape, without the batch dimension.
    initial_dims: tuple[int, ...]  # The shape at the start of a sequence. It has no -1.
    # A file with the initial value, relative to the model's `initial_state` folder. Empty means
    # zeros.
    data_file: str = ""


class Sequences(Struct, frozen=True):
    """The `sequence_batching` section: all requests of a sequence run on one instance, in order."""

    # True for Triton's direct strategy, where a sequence keeps the same row of every batch, and a
    # batch is due as soon as it has at least the preferred number of rows. False for the oldest
    # strategy, which batches the oldest waiting requests.
    direct: bool
    slots: int  # How many open sequences one instance can hold.
    idle_ns: int  # How long a sequence may go without a request before the server ends it.
    controls: tuple[ControlSpec, ...] = ()
    states: tuple[StateSpec, ...] = ()


class BatchInput(Struct, frozen=True):
    """A `batch_input`: a tensor that the server makes to describe a batch of ragged inputs."""

    name: str
    kind: str  # As in the configuration, such as BATCH_ELEMENT_COUNT.
    datatype: str
    source: str  # The name of the input whose sizes or shapes it describes.


class BatchOutput(Struct, frozen=True):
    """A `batch_output`: an output that is divided among requests by the shapes of one input."""

    name: str
    source: str  # The name of that input.


class Padding(Struct, frozen=True):
    """Length buckets: requests of similar length share a batch, and are padded to its longest.

    A request's length is the size, along `axis`, of the longest of its padded inputs.
    """

    axis: int  # The axis to pad, in shapes as clients see them, where axis 0 is the batch.
    values: dict[str, bool | int | float | str]  # The value to pad with, for each padded input.
    # For each output that is cut back afterwards, the input whose unpadded length it is cut to.
    trimmed: dict[str, str] = {}
    # The longest length in each bucket, ascending. Empty if the configuration gives no buckets.
    bounds: tuple[int, ...] = ()


class RateLimitResource(Struct, frozen=True):
    """An amount of a named resource, as an instance group's `rate_limiter` asks for it."""

    name: str
    count: int
    is_global: bool = False  # Whether all devices share one supply. Otherwise each has its own.


class ResourceClaim(Struct, frozen=True):
    """What the rate limiter must grant an instance before that instance runs a batch."""

    resources: tuple[RateLimitResource, ...] = ()  # No name appears twice, and no count is 0.
    priority: int = 1  # An instance with priority 2 gets half as many turns as one with 1.
