"""A worker with a listener thread, whose model may stream, reschedule or call others.

Each of its threads is a generator. It yields how many nanoseconds it works, or None to wait for a
message.
"""

from functools import partial
from itertools import count

from msgspec import Struct

from shoal.errors import Code
from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone, StreamedReply
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.inference import (
    SEQUENCE_START,
    Cancel,
    Infer,
    ModelCall,
    Reply,
    RequestDetails,
    StreamCredit,
)
from shoal.ipc.shm.arena import MemoryFullError
from shoal.ipc.shm.pieces import blocks_of
from tests.simulator import worker
from tests.simulator.pipelines.oracle import Work
from tests.simulator.pipelines.repository import Kind
from tests.simulator.pipelines.requests import MODEL_ERROR, STALLED, Request
from tests.simulator.requests import Poison
from tests.simulator.timeline import require
from tests.support.core.sources import MS, US


class Task(Struct):
    """One request while the worker has it."""

    infer: Infer
    request: Request
    work: Work
    sent: int = 0  # How many responses it has had.
    unread_bytes: int = 0  # How much of those the worker has had no credit for.


class Worker(worker.Worker):
    def __init__(self, world):
        super().__init__(world)
        self._streams = {}  # The tasks that are streaming, by ticket.
        self._positions = {}  # How far each rescheduled request has got, by its sequence.
        self._cancelled = set()  # The tickets of the cancelled requests.
        self._calls = {}  # The values that each open call has returned so far.
        self._call_ends = {}  # The failure, or None, of each call that has ended.
        self._call_ids = count(1)
        self._waiting = []  # The threads that wait for a message.

    @property
    def idle(self):
        return super().idle and not self._streams

    def receive(self, frame):
        self._run_or_exit(partial(self._listen, frame))

    def _listen(self, frame):
        for block in frame.released:
            self.memory.free(block)
        for message in frame.messages:
            match message:
                case Cancel(ticket):
                    self._cancelled.add(ticket)
                case StreamCredit(ticket, size_bytes) if ticket in self._streams:
                    self._streams[ticket].unread_bytes -= size_bytes
                case Reply():
                    self._take_reply(message)
                case _:
                    self._inbox.append(message)
        self._notify()
        self._read_inbox()

    def _notify(self):
        waiting, self._waiting = self._waiting, []
        for thread in waiting:
            self._resume(thread)

    def _resume(self, thread):
        """Run a thread until it next yields."""
        for duration_ns in thread if self.alive else ():
            if duration_ns is None:
                self._waiting.append(thread)
            else:
                self.later(duration_ns, self._run_or_exit, partial(self._resume, thread))
            return

    def _compute(self, hang_chance):
        if self.timeline.chance(hang_chance):
            while True:
                yield None
        yield self.timeline.duration(50 * US, 10 * MS)

    # Batches.

    def _finalize(self):
        require(not (self._streams and self.world.only_harmless_faults), "a stream was cut off")
        super()._finalize()

    def _layout(self, infer):
        """What must be equal for two requests to share a batch."""
        return frozenset((one.name, one.shape[1:]) for one in infer.inputs)

    def _run(self, batch):
        require(len(set(map(self._layout, batch))) == 1, "a batch mixes shapes")
        require(sum(one.rows for one in batch) <= self.spec.max_batch_size, "a batch is too large")
        require(len(batch) == 1 or self.spec.batching, "a model that does not batch got a batch")
        tasks = [self._task(infer) for infer in batch]
        self.batch, self._busy = batch, True
        self._resume(self._execute(tasks))

    def _task(self, infer):
        request = self.world.requests.request_for(infer)
        values = {tensor.name: self.memory.read(tensor) for tensor in infer.inputs}
        depth = (infer.details.parameters or {}).get("depth", 0)
        task = Task(
            infer, request, Work(self.load.source.name, depth, values["x"], values.get("w"))
        )
        if self.spec.iterative and not infer.details.flags & SEQUENCE_START:
            require(infer.details.correlation_id in self._positions, "a request changed workers")
            task.sent = self._positions[infer.details.correlation_id]
        else:
            self.world.requests.began(request, task.work, self.load)
        return task

    def _check_inputs(self, batch):
        for infer in batch:
            topic = self.world.requests.request_for(infer).topic
            for tensor in infer.inputs:
                own = self.memory.read(tensor).startswith(f"{topic}:")
                require(own, "a block was reused while readable")

    def _execute(self, tasks):
        yield from self._compute(self.world.faults.overrun / 10)
        poisons = {task.request.poison_for(task.work.model) for task in tasks}
        done = BatchDone([], raised=Poison.RAISES in poisons)
        for task in tasks:
            if done.raised:
                done.replies.append(self._failed(task, Failure("execute raised")))
            else:
                done.replies.append((yield from self._serve(task, done)))
        if Poison.CRASHES in poisons:
            self.exit("was killed by SIGSEGV")
            return
        batch, self.batch = self.batch, []
        self._check_inputs(batch)
        self._end_batch(done)

    def _end_batch(self, done):
        self._send(done)
        self._busy = False
        self._read_inbox()

    def _serve(self, task, done):
        """Return the reply that goes with the batch, if there is one."""
        match self.world.repository.folders[task.work.model].kind:
            case Kind.BLOCKING:
                yield from self._stream(task)
            case Kind.THREADED:
                self._resume(self._stream(task))
            case Kind.RESCHEDULING:
                if self._send_next(task):
                    self._positions[task.infer.details.correlation_id] = task.sent
                    done.rescheduled += (task.infer.ticket,)
            case _:
                returned, failure = yield from self._call(task)
                failure = failure or self._model_error(task)
                return self._failed(task, failure) if failure else self._response(task, returned)
        return None

    def _response(self, task, ingredient, final=True):
        infer = task.infer
        try:
            outputs = self._write(task, ingredient, infer.outputs or "yz")
        except MemoryFullError as error:
            return self._failed(task, Failure.of(error))
        return Reply(infer.id, outputs, self.load.version, final=final)

    def _write(self, task, ingredient, names):
        shapes = dict.fromkeys(names, (task.infer.rows, task.request.length))
        return self.memory.write(task.work.stamp(task.request.topic, ingredient), shapes)

    def _failed(self, task, failure):
        return Reply(task.infer.id, [], self.load.version, failure)

    def _model_error(self, task):
        poisoned = task.request.poison_for(task.work.model) is Poison.FAILS
        return Failure(MODEL_ERROR) if poisoned else None

    # Streams.

    def _stream(self, task):
        ticket, unread_limit_ns = task.infer.ticket, self.world.limits.unread_limit_ns
        self._streams[ticket] = task

        def blocked():
            return task.unread_bytes >= WINDOW_BYTES and ticket not in self._cancelled

        while self._send_next(task):
            yield from self._compute(self.world.faults.overrun)
            deadline_ns = self.timeline.now_ns + unread_limit_ns
            if blocked():
                self.later(unread_limit_ns, self._run_or_exit, self._notify)
            while blocked() and self.timeline.now_ns < deadline_ns:
                yield None
            if blocked():
                self._send(
                    StreamedReply(ticket, self._failed(task, Failure(STALLED, Code.CANCELLED)))
                )
                break
        del self._streams[ticket]

    def _send_next(self, task):
        """Return whether more will follow. The end may come with the last outputs, or after."""
        left = task.request.lengths[task.work.model] - task.sent
        error = self._model_error(task)
        if left and task.infer.ticket not in self._cancelled:
            final = left == 1 and not error and self.timeline.chance(0.5)
            reply = self._response(task, task.sent, final)
        else:
            reply = self._failed(task, error)
        task.sent += 1
        task.unread_bytes += cost_bytes(reply)
        self._send(StreamedReply(task.infer.ticket, reply))
        return not reply.final

    # Calls.

    def _call(self, task):
        """Return the values that came back, and any failure."""
        request, work = task.request, task.work
        if not (callee := request.callee(work)):
            return [], None
        try:
            inputs = self._write(task, "call", "x")
        except MemoryFullError as error:
            return [], Failure.of(error)
        call = next(self._call_ids)
        self._calls[call] = returned = []
        details = RequestDetails(str(request.number), {"depth": work.depth + 1})
        self._send(ModelCall(call, callee, None, inputs, ["y"], details, True, True))
        while call not in self._call_ends:
            if task.infer.ticket in self._cancelled:
                self._send(Cancel(call))
                return [], Failure("the request was cancelled", Code.CANCELLED)
            yield None
        return returned, self._call_ends.pop(call)

    def _take_reply(self, reply):
        require(reply.id in self._calls, "a response came after the last")
        self._calls[reply.id] += [self.memory.read(tensor) for tensor in reply.outputs]
        if reply.final:
            del self._calls[reply.id]
            self._call_ends[reply.id] = reply.failure
        credits = [] if reply.final else [StreamCredit(reply.id, cost_bytes(reply))]
        self._connection.outbound.send(Frame(credits, blocks_of(reply.outputs)))
