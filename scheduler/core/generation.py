"""One version of a model, as it was loaded once: a pool of workers, or an ensemble."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

from shoal.config.model import ModelSource, ModelSpec
from shoal.config.request_checks import RequestChecker
from shoal.config.sections.spec import refresh_spec
from shoal.ipc.messages.catalog import VersionEntry
from shoal.ipc.messages.workers import WorkerWarning
from shoal.ipc.reports.models import Statistics
from shoal.log.records import Subject
from shoal.scheduler.core.agenda import MILLISECOND_NS, SECOND_NS, Alarm
from shoal.scheduler.core.instance import Instance
from shoal.scheduler.core.job import Job, RouteTable
from shoal.scheduler.core.routing.route import Target
from shoal.scheduler.core.services import Services

Successor = Callable[["Generation", Job], "Generation | None"]


class Generation(ABC):
    """What is said here of instances and pausing means nothing to an ensemble, which has none."""

    def __init__(
        self,
        source: ModelSource,
        version: int,
        statistics: Statistics,
        services: Services,
        on_change: Callable[[], None],
    ) -> None:
        self.id = next(services.generation_ids)
        self.ids = [self.id]  # An ensemble takes a new one when it begins or ceases to stream.
        self.label = f"model {source.name!r} version {version}"
        self.subject = Subject(source.name, version)
        self.source = source
        self.version = version
        self.statistics = statistics
        self.created_ns = services.agenda.now_ns
        self.load_ns = 0  # How long it took to load, once it has.
        self.instances: list[Instance] = []
        self.objection = ""  # Why it cannot be loaded, if not for want of an instance.
        self.pins = 0  # The ensembles' bindings and split requests that may still send it jobs.
        self.paused = False
        self.closed = False
        self.last_table: RouteTable | None = None  # Once it is replaced: the routes of its time.
        # Whether its successor may take the steps and calls that wait for it, as well as clients'
        # own requests. Otherwise one request could meet two releases.
        self.hands_over_nested = False
        self.abandoned = False  # Whether a rollout has given it up, so that it may well hang.
        self._services = services
        self._on_change = on_change
        self._stay_alarm = Alarm(self._overstay)
        self._warned: set[str] = set()
        self._spec: ModelSpec | None = None
        self._successor: Successor | None = None  # Set once no frontend sends it requests.
        services.tables.generations[self.id] = self

    @property
    def prepared(self) -> bool:
        return self._spec is not None

    @property
    def spec(self) -> ModelSpec:
        assert self._spec is not None, "it is still loading"
        return self._spec

    @cached_property
    def signature(self) -> RequestChecker:
        return RequestChecker(self.spec)

    @property
    def gone(self) -> bool:
        return self.closed and not self.instances

    @property
    @abstractmethod
    def unavailable_reason(self) -> str:
        """Why it cannot serve at present."""

    @property
    def healthy(self) -> bool:
        """Whether the server can be ready with it as it is."""
        return not self.unavailable_reason

    @property
    @abstractmethod
    def pending(self) -> int: ...

    @property
    def hashed(self) -> bool:
        """Whether the response cache needs digests of its inputs."""
        return self.spec.cached and self._services.cache.budget_bytes > 0

    @property
    def expects_requests(self) -> bool:
        """Whether it has been replaced, and may yet get a request from a client."""
        return self.last_table is not None and self._successor is None and not self.closed

    @abstractmethod
    def target(self) -> Target:
        """Only once it is `prepared`."""

    def entry(self) -> VersionEntry:
        return VersionEntry(self.version, self.id, self.spec, self.unavailable_reason, self.hashed)

    def staff(self, source: ModelSource) -> list[Instance]:
        """Return the instances that `source` asks for, starting only those that are missing."""
        return []

    def keep_only(self, crew: Sequence[Instance]) -> None:
        for instance in list(self.instances):
            if instance not in crew:
                instance.retire()

    def update(self, source: ModelSource) -> None:
        """Take on the settings that need no new workers. Its files stay those that it loaded."""
        self.source = source.with_files_of(self.source)
        self._spec = refresh_spec(self.spec, source)
        if self.spec.cached and not self._services.cache.budget_bytes:
            self.warn_once(
                WorkerWarning("cache", "its response_cache has no effect without --cache-config")
            )

    def pause(self) -> None:
        """Stop the workers to make room for others. Requests wait."""
        self.paused = True
        self.limit_stay()
        self.keep_only(())

    def resume(self) -> None:
        self.paused = self.hands_over_nested = False
        self._services.agenda.cancel(self._stay_alarm)
        for instance in self.staff(self.source):
            instance.has_loaded = True  # So that it is tried again if it fails.

    def drain(self, successor: Successor) -> None:
        """Serve what it has, or pass that on if it cannot, and then close."""
        self._successor = successor
        self.hurry()
        self.review()
        self.limit_stay()

    def limit_stay(self) -> None:
        """It is to stop. End the streams that would keep it past `shoal.stream_drain_ms`."""
        options, agenda = self.source.options, self._services.agenda
        limits_ns = [options.stream_drain_ns]
        if self.prepared and self.spec.sequences and not self.spec.iterative:
            limits_ns.append(options.sequence_drain_ns)  # Its sequences may stay for that long.
        if all(limits_ns):
            agenda.wake_at(self._stay_alarm, agenda.now_ns + max(limits_ns))

    def wind_down(self) -> None:  # noqa: B027
        """The server is stopping, so no request may wait for the slot of an idle sequence."""

    def expect_no_more(self) -> None:  # noqa: B027
        """Its model has been unloaded, so its sequences cannot go on."""

    def pin(self) -> None:
        self.pins += 1

    def unpin(self) -> None:
        self.pins -= 1
        if self._successor is not None:
            self.review()

    def warn_once(self, warning: WorkerWarning) -> None:
        if warning.topic not in self._warned:
            self._warned.add(warning.topic)
            self._services.outbox.warning(f"{self.label}: {warning.text}", self.subject)

    def dispose(self) -> None:
        self._services.entrances.pop(self.id, None)
        generations = self._services.tables.generations
        for number in self.ids:
            del generations[number]
        self._services.agenda.cancel(self._stay_alarm)

    def _overstay(self, now_ns: int) -> None:
        if not self.gone:
            limit_ms = self.source.options.stream_drain_ns // MILLISECOND_NS
            self.cut_off(
                f"{self.label} was replaced over {limit_ms} ms ago (shoal.stream_drain_ms)"
            )
            # A request that is still queued may open another stream.
            self._services.agenda.wake_at(self._stay_alarm, now_ns + SECOND_NS)

    @abstractmethod
    def cut_off(self, reason: str) -> None:
        """Fail its open streams, and stop waiting for the requests that have pinned it."""

    @abstractmethod
    def hurry(self) -> None:
        """Stop waiting for batches to fill."""

    @abstractmethod
    def review(self) -> None:
        """Judge its health, and close if it is draining and has nothing left to do."""

    @abstractmethod
    def abort(self, reason: str) -> None: ...
