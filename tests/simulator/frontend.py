"""A simulated frontend, with the real catalog, and a session for each scheduler that it meets."""

from itertools import count

from shoal.errors import Code, ShoalError
from shoal.frontend.scheduler_client.catalog import FrontendCatalog
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.catalog import CatalogSeen, CatalogUpdate
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.inference import (
    Cancel,
    CompareOutputs,
    Infer,
    OutputsCompared,
    Refused,
    Reply,
    RequestDetails,
)
from shoal.ipc.messages.memory import ForgetSegment, TrimArena
from shoal.ipc.shm.arena import MemoryFullError
from shoal.ipc.shm.pieces import blocks_of
from tests.simulator.memory import Memory
from tests.simulator.process import Process
from tests.simulator.timeline import require
from tests.support.core.sources import MS, US

LOST = Failure("the scheduler is not running", Code.UNAVAILABLE)


class Frontend(Process):
    """A frontend process. It connects again, with a new `Session`, if the scheduler dies."""

    def __init__(self, world):
        super().__init__(world)
        self.session = None
        self.closing = False
        self.reconnect()

    def reconnect(self):
        self.session = None
        self.later(self.timeline.duration(MS, 100 * MS), self._connect)

    def close(self):
        """Accept nothing more, and exit once every client has its answer."""
        self.closing = True
        if self.session and self.session.callers:
            self.later(20 * MS, self.close)
        else:
            self.exit("exited")

    def exit(self, how):
        self.alive = False
        if self.session:
            self.session.connection.outbound.end(how)

    def _connect(self):
        if self.world.scheduler.alive:
            self.session = self.world.session_kind(self)
        elif self.world.scheduler.exit_ns is None:
            self.reconnect()


class Session:
    """One connection to one scheduler, with its own catalog and arena. It checks each reply."""

    memory_kind = Memory

    def __init__(self, frontend):
        self.frontend = frontend
        self.world = frontend.world
        self.catalog = FrontendCatalog()
        self.served = {}  # The versions of each model, by its name.
        self.callers = {}  # The requests that a client still waits for, by id.
        self.unanswered = {}  # The requests that the scheduler has yet to answer.
        self.connection = self.world.scheduler.accept(self)
        self.memory = self.memory_kind(self.world, self.connection)
        self._timeline = frontend.timeline
        self._ids = count(1)
        self._frame = Frame([], [])

    @property
    def alive(self):
        return self.frontend.alive and self.frontend.session is self

    def submit(self, request):
        timeline = self._timeline
        target = self.catalog.choose(request.model, str(request.version or ""))
        names = request.inputs or [
            one.name for one in target.spec.inputs if not one.optional or timeline.chance(0.3)
        ]
        shapes = dict.fromkeys(names, (request.rows, request.length))
        try:
            inputs = self._write(request, target, shapes)
        except MemoryFullError as error:
            self.send(Refused(target.generation))
            self.world.requests.fail(request, Failure.of(error))
            return
        except ChannelClosedError:
            self.world.requests.fail(request, LOST)
            return
        infer = Infer(
            next(self._ids),
            target.generation,
            request.rows,
            sum(tensor.size_bytes for tensor in inputs),
            inputs,
            request.outputs,
            details=self._details(request),
            names_version=request.version is not None,
        )
        self.callers[infer.id] = self.unanswered[infer.id] = request
        self.send(infer)
        self._submitted(request, infer)

    def _write(self, request, target, shapes):
        return self.memory.write(request.input_stamp, shapes)

    def _details(self, request):
        impatient = self.world.faults.tight_limits and self._timeline.chance(0.3)
        timeout_us = self._timeline.duration(100, 100_000) if impatient else 0
        return RequestDetails(str(request.number), timeout_us=timeout_us)

    def _submitted(self, request, infer):
        timeline, faults = self._timeline, self.world.faults
        if timeline.chance(faults.hang_up):
            self._later(timeline.duration(10 * US, 100 * MS), self.hang_up, infer)
        if timeline.chance(faults.frontend_timeout):
            self._later(timeline.duration(MS, 100 * MS), self.time_out, infer)

    def hang_up(self, infer):
        if self.callers.pop(infer.id, None):
            self.send(Cancel(infer.id))

    def time_out(self, infer):
        """Give up on a request without telling the scheduler."""
        self.callers.pop(infer.id, None)

    def send(self, message):
        self._frame.messages.append(message)
        self._later(self._timeline.duration(US, 100 * US), self._flush)

    def receive(self, frame):
        try:
            for block in frame.released:
                self.memory.free(block)
            for message in frame.messages:
                self._handle(message)
        except ChannelClosedError:
            self.scheduler_lost()

    def deliver(self, reply):
        request = self.unanswered.pop(reply.id, None)
        require(request is not None, "a request was answered twice")
        if reply.id in self.callers:
            self._answer(request, reply)
            del self.callers[reply.id]
        self._acknowledge(reply)

    def scheduler_lost(self):
        if self.alive:
            for request in self.callers.values():
                self.world.requests.fail(request, LOST)
            self.frontend.reconnect()

    def _acknowledge(self, reply):
        if reply.outputs:
            self._frame.released += blocks_of(reply.outputs)
            self._later(10 * MS, self._flush)

    def _answer(self, request, reply):
        if reply.failure is not None:
            self.world.requests.fail(request, reply.failure)
            return
        shapes = {tensor.name: tensor.shape for tensor in reply.outputs}
        require(shapes == request.output_shapes, f"{request} got another's outputs")
        self.memory.check(request.output_stamp(reply.version), reply.outputs)
        self.world.requests.succeed(request)

    def _handle(self, message):
        match message:
            case Reply():
                self.deliver(message)
            case CatalogUpdate(epoch):
                self._learn(message)
                self.send(CatalogSeen(epoch))
            case CompareOutputs(number, old, new):
                for tensor in (*old, *new):
                    self.memory.read(tensor)  # This checks that its block has not been reused.
                self._frame.released += blocks_of([*old, *new])
                self.send(OutputsCompared(number, []))
            case TrimArena(urgent):
                self.memory.arena.trim(urgent)
            case ForgetSegment(segment):
                self.memory.forget(segment)

    def _learn(self, update):
        self.catalog.update(update)
        for name in update.models:
            try:
                self.served[name] = [int(version) for version in self.catalog.versions(name)]
            except ShoalError:
                excused = name in self.world.repository.ever_removed or self.world.stopping
                require(excused or name not in self.served, f"model {name} vanished")
                self.served.pop(name, None)

    def _flush(self):
        if self._frame.messages or self._frame.released:
            self.connection.outbound.send(self._frame)
            self._frame = Frame([], [])

    def _later(self, delay_ns, action, *arguments):
        self._timeline.after(delay_ns, lambda: self.alive and action(*arguments))
