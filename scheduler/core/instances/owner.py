"""What an instance knows of the model version that it belongs to, and how it names itself."""

from collections.abc import Sequence
from typing import Protocol

from shoal.config.model import ModelSource, ModelSpec
from shoal.ipc.messages.workers import WorkerWarning
from shoal.ipc.reports.models import Statistics
from shoal.log.records import Subject
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.queues.dispatcher import Dispatcher
from shoal.scheduler.core.requests.job import Job


class InstanceOwner(Protocol):
    """The `WorkerPool`, as its instances see it."""

    label: str
    version: int
    source: ModelSource
    statistics: Statistics

    @property
    def spec(self) -> ModelSpec: ...

    def accept_spec(self, spec: ModelSpec) -> Dispatcher:
        """A worker has loaded the model as `spec`. Return the dispatcher that it is to join.

        Raises `ShoalError` if the spec does not agree with that of the pool's other workers.
        """

    def instance_changed(self) -> None:
        """An instance has loaded, failed or gone, so the pool's availability may have changed."""

    def warn_once(self, warning: WorkerWarning) -> None:
        """Log a worker's warning, unless it has been logged already."""


class InstanceLog:
    """Writes log records that name an instance, and the requests that they concern."""

    def __init__(self, owner: InstanceOwner, name: str, outbox: Outbox) -> None:
        self.label = f"instance {name!r} of {owner.label}"
        self._names = owner.source.name, owner.version, name
        self._outbox = outbox

    def subject(self, jobs: Sequence[Job] = ()) -> Subject:
        return Subject(*self._names, tuple(job.request_id for job in jobs))

    def info(self, text: str) -> None:
        self._outbox.info(text, self.subject())

    def warning(self, text: str, jobs: Sequence[Job] = ()) -> None:
        self._outbox.warning(text, self.subject(jobs))

    def error(self, text: str, jobs: Sequence[Job] = ()) -> None:
        self._outbox.error(text, self.subject(jobs))
