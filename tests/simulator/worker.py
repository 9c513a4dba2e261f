"""A simulated worker. Like the real one, it reads nothing from its channel while it is busy."""

from collections import deque

from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone, RunBatch
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.inference import Reply
from shoal.ipc.messages.memory import ForgetSegment, TrimArena
from shoal.ipc.messages.workers import (
    Loaded,
    LoadFailed,
    LoadInstance,
    RestartRequested,
    StopWorker,
)
from shoal.ipc.shm.arena import MemoryFullError
from tests.simulator.memory import Memory
from tests.simulator.process import Process
from tests.simulator.repository import LOAD_DEFECTS, defect_of
from tests.simulator.requests import Poison
from tests.simulator.timeline import require
from tests.support.core.sources import MS, US, spec_of


class Worker(Process):
    memory_kind = Memory

    def __init__(self, world):
        super().__init__(world)
        self.load = None
        self.spec = None
        self.memory = None
        self.batch = []
        self._connection = None
        self._busy = self._restart_requested = False
        self._inbox = deque()  # Freed blocks and messages, in the order that they came.

    @property
    def idle(self):
        return not self._busy

    def start(self, connection):
        self._connection = connection
        self.memory = self.memory_kind(self.world, connection)

    def receive(self, frame):
        self._inbox += [*frame.released, *frame.messages]
        self._run_or_exit(self._read_inbox)

    def scheduler_lost(self):
        self.kill()

    def request_restart(self):
        """Ask from one thread to be restarted. The other threads go on until it is killed."""
        self._restart_requested = True
        self._excuse_batch()
        self._run_or_exit(lambda: self._send(RestartRequested("its engine exited")))

    def exit(self, how):
        batch, self.batch = self.batch, []
        self._check_inputs(batch)
        self.alive = False
        self._connection.outbound.end(how)

    def _run_or_exit(self, action):
        """Run `action`, and exit if it finds that the scheduler has gone."""
        try:
            action()
        except ChannelClosedError:
            self.batch = []
            self.exit("exited with status 1")

    def _read_inbox(self):
        while self._inbox and not self._busy:
            match self._inbox.popleft():
                case int(block):
                    self.memory.free(block)
                case TrimArena(urgent):
                    self.memory.arena.trim(urgent)
                case ForgetSegment(segment):
                    self.memory.forget(segment)
                case LoadInstance() as load:
                    self._load(load)
                case RunBatch(batch):
                    self._run(batch)
                case StopWorker():
                    self._finalize()

    def _work(self, duration_ns, then):
        """Be busy for this long, or for ever if it is None."""

        def finish():
            then()
            self._busy = not self.alive
            self._read_inbox()

        self._busy = True
        if duration_ns is not None:
            self.later(duration_ns, self._run_or_exit, finish)

    def _load(self, load):
        self.load = load
        if self._connection.scheduler.alive:
            self.world.store.check_runnable(load.source, load.version)
        timeline = self.timeline
        defect = defect_of(load.source.fingerprints[load.version])
        if timeline.chance(self.world.faults.load_failure):
            defect = timeline.random.choice(LOAD_DEFECTS)
        duration_ns = timeline.duration(MS, 300 * MS)
        if defect == "raises":
            self._work(duration_ns, lambda: self._send(LoadFailed("initialize raised")))
        elif defect == "dies":
            self._work(duration_ns, lambda: self.exit("was killed by SIGSEGV"))
        elif defect == "hangs":
            self._work(None, None)
        else:
            self.spec = spec_of(load.source)
            late_ns = load.source.options.load_timeout_ns if defect == "is late" else 0
            self._work(duration_ns + late_ns, lambda: self._send(Loaded(self.spec)))

    def _finalize(self):
        hangs = self.timeline.chance(self.world.faults.overrun)
        self._work(
            None if hangs else self.timeline.duration(MS, 50 * MS), lambda: self.exit("exited")
        )

    def _run(self, batch):
        timeline = self.timeline
        self._check_batch(batch)
        self._check_inputs(batch)
        self.batch = batch
        self._excuse_batch()
        duration_ns = timeline.duration(50 * US, 30 * MS)
        if timeline.chance(self.world.faults.overrun):
            limit_ns = self.load.source.options.execution_timeout_ns
            duration_ns = timeline.random.choice([None, limit_ns + duration_ns - 2 * MS])
        self._work(duration_ns, self._finish)

    def _excuse_batch(self):
        for infer in self.batch:
            self.world.requests.request_for(infer).blameless_runs += self._restart_requested

    def _finish(self):
        poisons = {self.world.requests.request_for(infer).poison for infer in self.batch}
        if Poison.CRASHES in poisons:
            self.exit("was killed by SIGSEGV")
            return
        raised = Poison.RAISES in poisons
        failure = Failure("execute raised")
        replies = [
            Reply(infer.id, [], self.load.version, failure) if raised else self._reply(infer)
            for infer in self.batch
        ]
        batch, self.batch = self.batch, []
        self._check_inputs(batch)
        self._send(BatchDone(replies, raised))

    def _reply(self, infer):
        request, version = self.world.requests.request_for(infer), self.load.version
        if request.poison is Poison.FAILS:
            return Reply(infer.id, [], version, Failure("the model returned an error"))
        try:
            outputs = self.memory.write(request.output_stamp(version), request.output_shapes)
        except MemoryFullError as error:
            return Reply(infer.id, [], version, Failure.of(error))
        return Reply(infer.id, outputs, version)

    def _check_batch(self, batch):
        declared = {tensor.name for tensor in self.spec.inputs}
        layouts = {tuple((one.name, one.shape[1:]) for one in infer.inputs) for infer in batch}
        require(len(layouts) == 1, "a batch mixes shapes")
        require(sum(one.rows for one in batch) <= self.spec.max_batch_size, "a batch is too large")
        for infer in batch:
            require({one.name for one in infer.inputs} <= declared, "an input is not declared")
            self.world.requests.request_for(infer).runs_on(self.load, alone=len(batch) == 1)

    def _check_inputs(self, batch):
        for infer in batch:
            self.memory.check(self.world.requests.request_for(infer).input_stamp, infer.inputs)

    def _send(self, message):
        self._connection.outbound.send(Frame([message], []))
