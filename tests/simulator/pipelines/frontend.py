"""A frontend whose clients read streams: at once, slowly or never."""

from collections import defaultdict

from msgspec import Struct, field

from shoal.ipc.credit import WINDOW_BYTES, UnsentCredit, cost_bytes
from shoal.ipc.messages.inference import Cancel, StreamCredit
from tests.simulator import frontend
from tests.simulator.timeline import require
from tests.support.core.sources import MS, SECOND


class Reading(Struct):
    responses: list[dict[str, str]] = []
    unread_bytes: int = 0
    free_ns: int = 0  # When the client will have read all that has come.
    debt: UnsentCredit = field(default_factory=UnsentCredit)


class Session(frontend.Session):
    def __init__(self, owner):
        super().__init__(owner)
        self._readings = defaultdict(Reading)

    def deliver(self, reply):
        request = self.unanswered.get(reply.id)
        require(request is not None, "a response came after the last")
        if reply.outputs and reply.id in self.callers:
            self._check(request, reply)
        if reply.final:
            super().deliver(reply)
        else:
            require(self.world.repository.folders[request.model].decoupled, "an unasked stream")
            self._acknowledge(reply)
            self._hand_to_client(request, reply)

    def _submitted(self, request, infer):
        super()._submitted(request, infer)
        if request.pause_ns is None:
            self._later(self._timeline.duration(100 * MS, 8 * SECOND), self._vanish, infer)

    def _vanish(self, infer):
        self.callers.pop(infer.id, None)
        self.send(Cancel(infer.id))

    def _check(self, request, reply):
        responses = self._readings[reply.id].responses
        responses.append({tensor.name: self.memory.read(tensor) for tensor in reply.outputs})
        expected = request.oracle.responses[len(responses) - 1 : len(responses)]
        require(responses[-1:] == expected, f"{request} got a response that is wrong or misplaced")

    def _answer(self, request, reply):
        if reply.failure is not None:
            self.world.requests.fail(request, reply.failure)
            return
        whole = self._readings[reply.id].responses == request.oracle.responses
        require(whole, f"{request} succeeded with responses missing")
        self.world.requests.succeed(request)

    def _hand_to_client(self, request, reply):
        reading, now_ns = self._readings[reply.id], self._timeline.now_ns
        require(reading.unread_bytes < WINDOW_BYTES, f"{request} overflowed its window")
        reading.unread_bytes += cost_bytes(reply)
        if request.pause_ns is not None:
            reading.free_ns = max(reading.free_ns, now_ns) + request.pause_ns
            self._later(reading.free_ns - now_ns, self._repay, reply.id, cost_bytes(reply))

    def _repay(self, number, size_bytes):
        reading = self._readings[number]
        if due_bytes := reading.debt.add(size_bytes):
            reading.unread_bytes -= due_bytes
            self.send(StreamCredit(number, due_bytes))
