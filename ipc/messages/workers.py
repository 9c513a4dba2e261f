"""A worker's life, apart from its batches: loading, stopping, warnings and custom metrics."""

from shoal.config.model import InstanceSpec, ModelSource, ModelSpec
from shoal.ipc.messages.base import TaggedStruct
from shoal.ipc.reports.metrics import Family, MetricUpdate
from shoal.log.settings import LogChange


class LoadInstance(TaggedStruct):
    source: ModelSource
    version: int
    instance: InstanceSpec


class Loaded(TaggedStruct):
    spec: ModelSpec


class LoadFailed(TaggedStruct):
    reason: str


class StopWorker(TaggedStruct):
    pass


class RestartRequested(TaggedStruct):
    """At any time: the worker can do no more, through no fault of its batch, and must go."""

    reason: str


class CudaContextLost(TaggedStruct):
    """In place of `Done`, or at any time: the worker's CUDA context is lost, and it must go."""

    reason: str


class HashSettings(TaggedStruct):
    """To a worker: the key for digests, and the models whose inputs need them."""

    secret: bytes
    models: frozenset[str]


class WorkerWarning(TaggedStruct):
    """For the log, once for each topic however many of a generation's workers send it."""

    topic: str
    text: str


class LoggingChanged(TaggedStruct):
    """To a worker or the GPU monitor. Frontends find it in the catalog."""

    change: LogChange  # All that differs from the flags.


class CallIsReady(TaggedStruct):
    """Ask the model's own `is_ready`."""


class IsReadyResult(TaggedStruct):
    objection: str  # Empty if it is ready.


class DeclareMetric(TaggedStruct):
    """Make a family and its series if they are new. `Answer` has them as they stand."""

    id: int
    family: Family


class UpdateMetrics(TaggedStruct):
    updates: list[MetricUpdate]
