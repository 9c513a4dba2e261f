"""Plays the shell, a frontend and the workers to the scheduler's core, and times the core alone."""

import gc
from dataclasses import dataclass
from itertools import count, cycle
from random import Random
from time import thread_time_ns

from bench.server import BenchmarkError
from shoal.config.model import ANY_SIZE, InstanceSpec, ModelSource, ModelSpec, TensorSpec
from shoal.config.scheduling import Batching, QueuePolicy
from shoal.ipc.messages.batches import BatchDone, RecallNext, RunBatch, RunNext
from shoal.ipc.messages.catalog import CatalogSeen, CatalogUpdate
from shoal.ipc.messages.frame import Frame, Message
from shoal.ipc.messages.inference import Infer, Reply, RequestDetails, TensorRef
from shoal.ipc.messages.memory import ReserveSegment
from shoal.ipc.messages.workers import Loaded, LoadInstance
from shoal.ipc.shm.blocks import OFFSET_BITS
from shoal.scheduler.core import events
from shoal.scheduler.core.core import Core
from shoal.scheduler.core.limits import ControlPolicy, Limits
from shoal.scheduler.shell.collector import tune_collector

FRONTEND = -1
BATCH = 8
TURN_NS = 10**6  # On the core's clock, which is simulated. Each turn ends one batch.
FAR_S = 600  # Longer than any request waits.
LIMITS = Limits(shm_budget_bytes=1 << 40, queue_requests=10**6, queue_bytes=1 << 38)


@dataclass(frozen=True)
class Setting:
    queued: int = 6 * BATCH  # How many requests stand in the queue of each busy model.
    models: int = 1
    busy_models: int = 1
    shapes: int = 1
    levels: int = 0
    timeouts: bool = False  # The queue's.
    deadlines: bool = False  # The requests' own.


@dataclass
class Tally:
    requests: int = 0
    batches: int = 0
    cpu_ns: int = 0
    longest_turn_ns: int = 0


class Driver:
    """Holds the queues at a steady length: a batch's worth arrives as each batch ends.

    Requests that arrive together have one shape and one priority, so that batches are as full
    from a short queue as from a long one. It takes over the process's garbage collector.
    """

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._spec = _spec(setting)
        self._core = Core(LIMITS, ControlPolicy())
        self._random = Random(0)
        self._ids = count(1)
        self._now_ns = 0
        self._tally = Tally()
        self._in_core = False
        self._collection_start_ns = 0
        self._clock_ns = min(-thread_time_ns() + thread_time_ns() for _ in range(1000))
        self._events: list[events.Event] = [events.FrontendJoined(FRONTEND)]
        self._workers: dict[str, events.Peer] = {}
        self._generations: dict[str, int] = {}
        self._segments: dict[events.Peer, int] = {}
        self._running: dict[events.Peer, list[Infer]] = {}
        self._ahead: dict[events.Peer, list[Infer]] = {}
        self._read: list[int] = []  # The outputs that the frontend has yet to release.

        self._reserve(FRONTEND)
        self._settle()
        if len(self._generations) != setting.models:
            raise BenchmarkError(f"{len(self._generations)} of {setting.models} models loaded")
        gc.collect()
        tune_collector()  # As the shell does, once the models have loaded.
        gc.callbacks.append(self._note_collection)

        busy = list(self._generations)[: setting.busy_models]
        for model in busy:
            for _ in range(1 + setting.queued // BATCH):  # The first batch runs at once.
                self._arrive(model)
                self._settle()
        self._rotation = cycle(busy)

    def run(self, requests: int) -> Tally:
        self._tally = tally = Tally()
        while tally.requests < requests:
            model = next(self._rotation)
            self._now_ns += TURN_NS
            self._finish(self._workers[model])
            self._arrive(model)
            self._settle()
        return tally

    def _arrive(self, model: str) -> None:
        setting, random = self._setting, self._random
        length = random.randint(1, setting.shapes)
        priority = random.randint(1, setting.levels) if setting.levels else 0
        generation = self._generations[model]
        requests: list[Message] = []
        for _ in range(BATCH):
            id = next(self._ids)
            timeout_us = int(random.uniform(1, 2) * FAR_S * 10**6) if setting.deadlines else 0
            details = None
            if priority or timeout_us:
                details = RequestDetails(priority=priority, timeout_us=timeout_us)
            inputs = [self._tensor("x", length, FRONTEND, id)]
            requests.append(Infer(id, generation, 1, length, inputs, details=details))
        read, self._read = self._read, []
        self._events.append(events.Received(FRONTEND, Frame(requests, read)))

    def _finish(self, worker: events.Peer) -> None:
        if worker not in self._running:
            raise BenchmarkError("the core left a worker idle while requests were queued")
        replies: list[Reply | None] = [
            Reply(infer.id, [self._tensor("y", 1, worker, infer.id)], 1)
            for infer in self._running.pop(worker)
        ]
        self._tally.batches += 1
        if following := self._ahead.pop(worker, None):
            self._running[worker] = following
        self._tell(worker, BatchDone(replies, infer_ns=TURN_NS, continues=bool(following)))

    def _tensor(self, name: str, length: int, owner: events.Peer, id: int) -> TensorRef:
        block = self._segments[owner] << OFFSET_BITS | id
        return TensorRef(name, "UINT8", (1, length), block, 0, length, length)

    def _tell(self, peer: events.Peer, message: Message) -> None:
        self._events.append(events.Received(peer, Frame([message], [])))

    def _reserve(self, peer: events.Peer) -> None:
        self._events.append(events.MemoryCalled(peer, ReserveSegment(1 << OFFSET_BITS)))

    def _settle(self) -> None:
        while self._events:
            pending, self._events = self._events, []
            for effect in self._turn(pending):
                self._perform(effect)

    def _turn(self, pending: list[events.Event]) -> list[events.Effect]:
        """What the shell asks of the core in one turn of its loop."""
        core, now_ns = self._core, self._now_ns
        self._in_core = True
        start_ns = thread_time_ns()
        for event in pending:
            core.handle(event, now_ns)
        effects = core.advance(now_ns)
        core.next_deadline_ns()
        self._charge(thread_time_ns() - start_ns)
        self._in_core = False
        return effects

    def _note_collection(self, phase: str, info: dict[str, int]) -> None:
        """A collection traverses the core's objects, whoever's allocation has set it off."""
        if self._in_core:
            return
        if phase == "start":
            self._collection_start_ns = thread_time_ns()
        else:
            self._charge(thread_time_ns() - self._collection_start_ns)

    def _charge(self, cpu_ns: int) -> None:
        self._tally.cpu_ns += cpu_ns - self._clock_ns
        self._tally.longest_turn_ns = max(self._tally.longest_turn_ns, cpu_ns)

    def _perform(self, effect: events.Effect) -> None:
        match effect:
            case events.Send(peer, frame):
                for message in frame.messages:
                    self._receive(peer, message)
            case events.Granted(peer, grant):
                self._segments[peer] = grant.segment
            case events.Scan(ticket):
                names = tuple(f"model{number}" for number in range(self._setting.models))
                self._events.append(events.Scanned(ticket, names, tuple(map(_source, names))))

    def _receive(self, peer: events.Peer, message: Message) -> None:
        match message:
            case Reply():
                if message.failure:
                    raise BenchmarkError(f"a request failed: {message.failure.message}")
                self._tally.requests += 1
                self._read.append(message.outputs[0].block)
            case RunBatch(requests):
                self._running[peer] = requests
            case RunNext(_, requests):
                self._ahead[peer] = requests
            case RecallNext():
                self._ahead.pop(peer, None)
            case LoadInstance(source):
                self._workers[source.name] = peer
                self._tell(peer, Loaded(self._spec))
                self._reserve(peer)
            case CatalogUpdate(epoch):
                for name, entry in message.models.items():
                    if entry.versions:
                        self._generations[name] = entry.versions[-1].generation
                self._tell(peer, CatalogSeen(epoch))


def _source(name: str) -> ModelSource:
    return ModelSource(name, name, "python", {}, {1: "first"}, (InstanceSpec(f"{name}_0"),))


def _spec(setting: Setting) -> ModelSpec:
    policy = QueuePolicy(
        timeout_ns=FAR_S * 10**9 if setting.timeouts else 0,
        allow_timeout_override=setting.deadlines,
    )
    batching = Batching(
        (BATCH,), policy=policy, levels=setting.levels, default_level=setting.levels
    )
    x = TensorSpec("x", "UINT8", (ANY_SIZE if setting.shapes > 1 else 1,))
    return ModelSpec("model", "python", BATCH, (x,), (TensorSpec("y", "UINT8", (1,)),), batching)
