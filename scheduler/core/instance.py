"""One instance of a model version, and the succession of worker processes that fill it.

It is one state machine, and so one file: loads, batches and losses all read and set its `Phase`.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Final, Protocol

from shoal.config.model import InstanceSpec, ModelSource, ModelSpec
from shoal.config.sections.platforms import ENGINES
from shoal.errors import Code, ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import (
    BatchDone,
    BatchFailedLate,
    RunBatch,
    SequenceState,
    StreamedReply,
)
from shoal.ipc.messages.commands import Answer, FamilyReply
from shoal.ipc.messages.frame import Message
from shoal.ipc.messages.inference import ModelCall
from shoal.ipc.messages.workers import (
    CudaContextLost,
    DeclareMetric,
    IsReadyResult,
    Loaded,
    LoadFailed,
    LoadInstance,
    RestartRequested,
    StopWorker,
    UpdateMetrics,
    WorkerWarning,
)
from shoal.ipc.reports.models import InstanceCounts, Statistics
from shoal.log.records import Subject
from shoal.scheduler.core.agenda import MILLISECOND_NS, NEVER, SECOND_NS
from shoal.scheduler.core.caller import Caller
from shoal.scheduler.core.crashes import CrashRecord
from shoal.scheduler.core.dispatcher import Batch, Dispatcher
from shoal.scheduler.core.events import Kill, Spawn
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.probes import Probes
from shoal.scheduler.core.services import Services
from shoal.scheduler.core.slow_batches import BatchWatch
from shoal.scheduler.core.streams import MAX_STREAMS, Streams

_MAX_LOGGED_IDS: Final = 16


class Phase(Enum):
    VACANT = auto()  # No process. One is started at the deadline.
    LOADING = auto()
    IDLE = auto()
    BUSY = auto()
    FULL = auto()  # Between batches, but takes none: it has too many streams, or is retiring.
    STOPPING = auto()  # Asked to finalize and exit.
    KILLED = auto()  # Sent SIGKILL, but it holds its batch until it has exited.
    GONE = auto()


_SERVING: Final = (Phase.IDLE, Phase.BUSY, Phase.FULL)


class Owner(Protocol):
    """The generation, as its instances see it."""

    id: int
    label: str
    version: int
    source: ModelSource
    statistics: Statistics

    @property
    def dispatcher(self) -> Dispatcher: ...

    @property
    def spec(self) -> ModelSpec: ...

    def adopt_spec(self, spec: ModelSpec) -> str:
        """Accept what a worker has loaded, or say why not."""

    def instance_changed(self) -> None: ...

    def warn_once(self, warning: WorkerWarning) -> None: ...


class Instance:
    def __init__(
        self, spec: InstanceSpec, source: ModelSource, owner: Owner, services: Services
    ) -> None:
        self.spec = spec
        self.phase = Phase.VACANT
        self.has_loaded = False  # Until it has, a failure is final.
        self.retiring = False
        self.last_loss = ""
        self.bar = services.devices.bar_on(spec.devices)  # Why no worker may run on its device.
        self.outage = ""  # What was wrong with its device or context, until it has loaded again.
        self.request_caused_outage = False
        self.poisoned_ns = -NEVER  # When a worker of it last lost its CUDA context.
        self.batches = 0  # How many this worker has begun.
        self.holds_next = False  # Whether it has been sent a batch ahead.
        self.crashes = CrashRecord()
        self.tally = owner.statistics.instance_counts.setdefault(spec.name, InstanceCounts())
        self._first_source = source  # The owner takes it on only if the load succeeds.
        self.streams = Streams(self, services)
        self.watch = BatchWatch(self, services)
        self.caller = Caller(0, services, owner.id)
        self.probes = Probes(services.outbox)
        self.owner = owner
        self._services = services
        self._agenda = services.agenda
        self._outbox = services.outbox
        self.label = f"instance {spec.name!r} of {owner.label}"
        self.peer = 0
        self.batch: Batch | None = None
        self._rescheduled_next = False
        self._resignation: Failure | None = None  # For its batch, once it has exited.
        self._loaded_ns = NEVER
        self._deadline_ns = 0  # For leaving the present phase.
        if spec.devices:
            services.devices.enrol(self)
        ranked = any(one.claim.priority != spec.claim.priority for one in source.instances)
        limited = services.limits.resources is not None and (spec.claim.resources or ranked)
        self.claim = spec.claim if limited else None
        if self.claim is not None:
            self.last_loss = services.limiter.enrol(self, self.claim)
        self._agenda.wake(self)

    @property
    def serving(self) -> bool:
        return self.phase in _SERVING

    @property
    def working(self) -> bool:
        return self.phase in _SERVING and not self.retiring

    @property
    def viable(self) -> bool:
        """Whether it has loaded, or still may."""
        return self.has_loaded or not self.last_loss

    @property
    def can_hold_next(self) -> bool:
        simple = self.claim is None and not (self.streams.open or self.caller.jobs)
        return self.phase is Phase.BUSY and simple and not (self.holds_next or self.retiring)

    @property
    def blocked(self) -> bool:
        """Whether others hold the resources that it needs."""
        return self.claim is not None and bool(self._services.limiter.blockers(self))

    @property
    def _source(self) -> ModelSource:
        return self.owner.source if self.has_loaded else self._first_source

    def subject(self, jobs: Sequence[Job] = ()) -> Subject:
        ids = tuple(job.request_id for job in jobs)
        return Subject(self._first_source.name, self.owner.version, self.spec.name, ids)

    def may_run(self) -> bool:
        """Ask when a batch is due. After a False, the rate limiter calls `take_turn`."""
        return self.claim is None or self._services.limiter.ask(self)

    def take_turn(self) -> None:
        """Rescheduled requests and new ones alternate here too."""
        if self._rescheduled_next:
            self._run_rescheduled()
        self.owner.dispatcher.advance(self._agenda.now_ns)
        self._run_rescheduled()

    def leave_idle(self) -> None:
        if self.phase is Phase.IDLE:
            self.owner.dispatcher.idle.remove(self)

    def run(self, batch: Batch, started: bool = False) -> None:
        self.batch = batch
        self.batches += 1
        self.tally.batches += 1
        if self.claim is not None:
            self._services.limiter.acquire(self)
            self._rescheduled_next = not batch.rescheduled
        if self.streams.open:
            self.streams.resume(batch.jobs)
        self._enter(Phase.BUSY, self.owner.source.options.execution_timeout_ns)
        if not self.watch.is_on:
            self.watch.start()
        requests = []
        for job in batch.jobs:
            job.runner = self.streams
            self.tally.rows += job.infer.rows
            requests.append(job.infer)
        if not started:
            self._outbox.send(self.peer, RunBatch(requests))

    def streams_changed(self) -> None:
        """Outside a batch: a stream has ended, or a rescheduled request can go on."""
        self.owner.dispatcher.active_ns = self._agenda.now_ns
        if self.phase is Phase.FULL:
            self._rest()
        elif self.phase is Phase.IDLE:
            self._agenda.wake(self)

    def stream_overran(self) -> None:
        if self.phase in _SERVING:
            self._give_up("it did not end a stream that had timed out", dump_stack=True)

    def set_bar(self, bar: str) -> None:
        if bar == self.bar:
            return
        self.bar = bar
        if bar:
            self.has_loaded |= self.viable  # A load goes on without it, and it is tried later.
            self.evict(bar)
        elif self.phase is Phase.VACANT:
            self.crashes, self._deadline_ns = CrashRecord(), 0
        self._agenda.wake(self)
        self.owner.instance_changed()

    def evict(self, reason: str, blameless: bool = True) -> None:
        """Nothing more that this worker says can be trusted, and it may be slow to exit.

        So its batch goes elsewhere at once, while the worker keeps a loan of the inputs.
        """
        batch = self.batch
        if self.phase in _SERVING or (self.phase is Phase.LOADING and self.has_loaded):
            self.outage = reason
            self.request_caused_outage = not blameless and bool(batch or self.streams.open)
            self._kill()
            self._note_loss(reason, batch, excused=True)
        elif self.phase is not Phase.KILLED:  # One that was killed already may still have work.
            return
        if batch is not None:
            batch.blameless = blameless
            for job in batch.jobs:
                self._services.ledger.lend(self.peer, [*job.infer.inputs, *(job.infer.state or ())])
        if (
            self.request_caused_outage
            and len(batch.jobs if batch else ()) + len(self.streams.open) > 1
        ):
            reason = "its CUDA context is lost"  # The rest may quote another client's input.
        code = Code.UNAVAILABLE if blameless else Code.INTERNAL
        self._lose_work(Failure(f"the worker of {self.owner.label} was stopped: {reason}", code))
        self.owner.instance_changed()

    def retire(self) -> None:
        """Finish the work in hand, finalize and exit, and start no further worker."""
        self.retiring = True
        if self.holds_next:
            self.owner.dispatcher.recall_from(self)
        if self.phase is Phase.VACANT:
            self._vanish()
        elif self.phase is Phase.LOADING:
            self._kill()
        elif self.phase is Phase.IDLE:
            self.leave_idle()
            self._rest()

    def abort(self, reason: str) -> None:
        """Retire without finishing the batch in hand."""
        self.retire()
        if self.batch is not None or self.streams.open:
            self._fail_all(Failure(reason, Code.UNAVAILABLE))
            self._kill()

    def receive(self, messages: list[Message]) -> None:
        for message in messages:
            if isinstance(message, BatchDone):
                self._done(message)
            elif isinstance(message, StreamedReply):
                self.streams.respond(message)
            else:
                self._receive_other(message)

    def exited(self, how: str) -> None:
        phase = self.phase
        self.leave_idle()
        self.phase = Phase.KILLED
        if phase is Phase.LOADING:
            self._note_loss(f"the worker {how} while loading")
        elif phase in _SERVING:
            self._note_loss(f"the worker {how}", self.batch)
        failure = self._resignation or Failure(f"the worker of {self.owner.label} {how}")
        self._resignation = None
        self._lose_work(failure)
        self._services.limiter.release(self)
        self.caller.exited(how)
        self.probes.answered("")  # A model stays ready while its worker is replaced.
        if self.retiring or not self.has_loaded:
            self._vanish()
        else:
            self.phase = Phase.VACANT
            self._agenda.wake(self)
            self.owner.instance_changed()

    def advance(self, now_ns: int) -> None:
        if self.phase in (Phase.IDLE, Phase.FULL):
            self._run_rescheduled()
        elif self.phase is Phase.VACANT and self.bar:
            self._stand_down()
        elif now_ns < self._deadline_ns:
            self._agenda.wake_at(self, self._deadline_ns)
        elif self.phase is Phase.VACANT:
            if self.has_loaded or self._services.load_slots.take(self):
                self._start()
        elif self.phase is Phase.LOADING:
            limit_ms = self._source.options.load_timeout_ns // MILLISECOND_NS
            reason = f"loading took longer than {limit_ms} ms (shoal.load_timeout_ms)"
            self._give_up(reason, dump_stack=True)
        elif self.phase is Phase.BUSY:
            self._overran()
        elif self.phase is Phase.STOPPING:
            text = f"{self.label} did not finalize within --exit-timeout-secs"
            self._outbox.warning(text, self.subject())
            self._kill(dump_stack=True)

    def _receive_other(self, message: Message) -> None:
        match message:
            case SequenceState():
                self.owner.dispatcher.carry(message)
            case UpdateMetrics():
                self._services.metrics.update(message.updates)
            case DeclareMetric():
                source, version = self._source, self.owner.version
                is_engine = source.backend in ENGINES and not source.backend_file
                result: FamilyReply | Failure
                try:
                    metrics = self._services.metrics
                    result = FamilyReply(
                        metrics.declare(source.name, version, message.family, is_engine)
                    )
                except ShoalError as error:
                    result = Failure.of(error)
                self._outbox.send(self.peer, Answer(message.id, result))
            case BatchFailedLate():
                self.owner.dispatcher.isolate_culprit(message.requests)
            case WorkerWarning():
                self.owner.warn_once(message)
            case IsReadyResult():
                self.probes.answered(message.objection)
            case Loaded() | LoadFailed() if self.phase is not Phase.LOADING:
                pass  # It was given up on meanwhile.
            case Loaded():
                self._loaded(message.spec)
            case LoadFailed():
                self._give_up(message.reason)
            case CudaContextLost():
                self.poisoned_ns = self._agenda.now_ns
                self.evict(message.reason, blameless=False)
            case RestartRequested():
                self._resigned(message.reason)
            case ModelCall() if self.phase is Phase.KILLED:
                pass  # Its inputs may have come from a faulty device.
            case _:  # The model speaks as a client.
                self._services.load_slots.leave(self)  # It may be waiting for another to load.
                if isinstance(message, ModelCall):
                    self.caller.call(message, self._parent_of(message))
                else:
                    self.caller.receive(message)

    def _parent_of(self, call: ModelCall) -> Job | None:
        """The first job of the batch that a call is made for. All its jobs have the same routes."""
        running = self.batch.jobs[0] if self.batch else None
        if running is not None and (call.blocking or call.origin == running.infer.ticket):
            return running
        return self.streams.leader(call.origin) or running

    def _stand_down(self) -> None:
        self.has_loaded, self.outage, self.request_caused_outage = True, self.bar, False
        self._services.load_slots.leave(self)
        self.owner.instance_changed()

    def _start(self) -> None:
        owner, services = self.owner, self._services
        self.tally.restarts += self.peer != 0
        self.peer = next(services.worker_ids)
        self.batches = 0
        services.peers[self.peer] = self
        self.caller = Caller(self.peer, services, owner.id)
        label = f"{self.spec.name}/{owner.version}"
        uuids = tuple(device.uuid for device in self.spec.devices)
        environment, cores = self._source.environment, self.spec.cores
        self._outbox.do(
            Spawn(self.peer, label, environment, uuids, cores, self.subject(), self._source)
        )
        services.cache.worker_started(self.peer)
        self._outbox.send(self.peer, LoadInstance(self._source, owner.version, self.spec))
        self._enter(Phase.LOADING, self._source.options.load_timeout_ns)

    def _loaded(self, spec: ModelSpec) -> None:
        if objection := self.owner.adopt_spec(spec):
            self._give_up(objection)
            return
        if self.has_loaded:
            self._outbox.info(f"{self.label} is back", self.subject())
        self.has_loaded = True
        self.crashes.benched, self.outage = False, ""
        self._loaded_ns = self._agenda.now_ns
        self._services.load_slots.leave(self)
        self.owner.dispatcher.joined(self)
        self._rest()
        self.owner.instance_changed()

    def _done(self, done: BatchDone) -> None:
        batch = self.batch
        if batch is None or len(done.replies) != len(batch.jobs):
            if self.phase is not Phase.KILLED:
                self._give_up("it answered a batch that it was not given")
            return
        self.batch = None
        if self.claim is not None:
            self._services.limiter.release(self)
        if self.streams.open or None in done.replies:
            self.streams.batch_done(batch, done)
        self.owner.dispatcher.complete(batch, done)
        if self.phase is not Phase.BUSY:
            return
        self.crashes.survived()
        if self.holds_next:
            self.holds_next = False
            if ahead := self.owner.dispatcher.batch_ahead(self, done.continues):
                self.run(ahead, started=True)
                return
        self._rest()
        if not self.streams.open:
            return
        # Rescheduled requests and new ones take turns.
        if batch.rescheduled:
            self._agenda.wake(self)  # After the dispatcher, if that has anything.
        else:
            self._run_rescheduled()

    def _run_rescheduled(self) -> None:
        if self.streams.open and self.phase in (Phase.IDLE, Phase.FULL):
            self.owner.dispatcher.run_rescheduled(self)

    def _rest(self) -> None:
        self._deadline_ns = NEVER
        dispatcher, streams = self.owner.dispatcher, self.streams.open
        if not (self.retiring or len(streams) >= MAX_STREAMS) or dispatcher.keeps(self):
            self.phase = Phase.IDLE
            dispatcher.idle.append(self)
        elif streams:
            self.phase = Phase.FULL
            self._agenda.wake(self)
        else:
            self._stop()
        if dispatcher.pending or dispatcher.on_advance:
            self._agenda.wake(dispatcher)

    def _lose_work(self, failure: Failure) -> None:
        batch, self.batch, self.holds_next = self.batch, None, False
        self.streams.fail_all(failure)
        if batch is not None:
            self.owner.dispatcher.lose(batch, failure)
        if self._loaded_ns != NEVER:
            self._loaded_ns = NEVER
            self.owner.dispatcher.left(self, failure)

    def _fail_all(self, failure: Failure) -> None:
        self.streams.fail_all(failure)
        if self.batch is not None:
            self.owner.dispatcher.abandon(self.batch, failure)

    def _stop(self) -> None:
        self._outbox.send(self.peer, StopWorker())
        self._enter(Phase.STOPPING, max(self._services.limits.exit_timeout_ns, SECOND_NS))

    def _overran(self) -> None:
        assert self.batch is not None
        limit_ms = self.owner.source.options.execution_timeout_ns // MILLISECOND_NS
        reason = f"a batch ran longer than {limit_ms} ms (shoal.execution_timeout_ms)"
        self._fail_all(Failure(f"{self.owner.label}: {reason}"))
        self._give_up(reason, dump_stack=True)

    def _resigned(self, reason: str) -> None:
        if self.phase is Phase.KILLED:
            return
        if self.batch is not None:
            self.batch.blameless = True
        self._resignation = Failure(f"{self.owner.label}: {reason}")
        self._give_up(reason)
        self.streams.fail_all(self._resignation)

    def _give_up(self, reason: str, dump_stack: bool = False) -> None:
        self._kill(dump_stack)
        self._note_loss(reason, self.batch)
        if self._loaded_ns != NEVER:
            failure = Failure(f"the worker of {self.owner.label} was killed: {reason}")
            self.owner.dispatcher.given_up(self, failure)
        self.owner.instance_changed()

    def _kill(self, dump_stack: bool = False) -> None:
        self.leave_idle()
        self.phase = Phase.KILLED
        if self.holds_next:
            self.owner.dispatcher.recall_from(self)
        self._outbox.do(Kill(self.peer, dump_stack))

    def _note_loss(self, reason: str, batch: Batch | None = None, excused: bool = False) -> None:
        """Log why the worker is lost, and set the time for its replacement."""
        self.last_loss = reason
        self._services.devices.suspect(self.spec.devices)
        if not self.has_loaded:
            return  # The pending load reports it.
        now_ns = self._agenda.now_ns
        excused = excused or batch is not None or bool(self.streams.open)
        delay_ns = self.crashes.lost(now_ns - self._loaded_ns, excused)
        self._deadline_ns = now_ns + delay_ns
        text = f"{self.label}: {reason}"
        if batch is not None:
            labels = [job.label for job in batch.jobs[:_MAX_LOGGED_IDS]]
            text += f"; it was running {len(batch.jobs)} request(s): {', '.join(labels)}"
        if not (self.retiring or self.bar):
            text += f"; starting another in {delay_ns / SECOND_NS:g} s"
        self._outbox.error(text, self.subject(batch.jobs if batch else ()))

    def _enter(self, phase: Phase, limit_ns: int) -> None:
        self.phase = phase
        self._deadline_ns = self._agenda.now_ns + limit_ns if limit_ns else NEVER
        self._agenda.wake_at(self, self._deadline_ns)

    def _vanish(self) -> None:
        self.phase = Phase.GONE
        self._deadline_ns = NEVER
        self._agenda.cancel(self)
        self.watch.stop()
        self._services.limiter.forget(self)
        self._services.devices.forget(self)
        self._services.load_slots.leave(self)
        self.owner.instance_changed()
