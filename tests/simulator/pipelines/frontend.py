"""A frontend whose clients read streams: at once, slowly or never."""

from collections import defaultdict

from msgspec import Struct, field

from shoal.ipc.credit import WINDOW_BYTES, UnsentCredit, cost_bytes
from shoal.ipc.messages.inference import Cancel, StreamCredit
from tests.simulator import frontend
from tests.simulator.timeline import require
from tests.support.core.sources import MS, SECOND


class StreamProgress(Struct):
    """How far one client has got with the responses to its request."""

    responses: list[dict[str, str]] = []
    unread_bytes: int = 0
    caught_up_ns: int = 0  # When the client will have read all that has come.
    # Credit that is not yet worth a message.
    unsent_credit: UnsentCredit = field(default_factory=UnsentCredit)


class Session(frontend.Session):
    """Checks each response against the oracle, and gives credit as the client reads."""

    def __init__(self, owner):
        super().__init__(owner)
        self._streams = defaultdict(StreamProgress)

    def deliver(self, reply):
        request = self.unanswered.get(reply.id)
        require(request is not None, "a response came after the last")
        if reply.outputs and reply.id in self.callers:
            self._check(request, reply)
        if reply.final:
            super().deliver(reply)
        else:
            require(
                self.world.repository.folders[request.model].decoupled,
                "a stream from a model that is not decoupled",
            )
            self._acknowledge(reply)
            self._hand_to_client(request, reply)

    def _submitted(self, request, infer):
        super()._submitted(request, infer)
        if request.pause_ns is None:
            self._later(self._timeline.duration(100 * MS, 8 * SECOND), self._disconnect, infer)

    def _disconnect(self, infer):
        """A client that never reads gives up in the end."""
        self.callers.pop(infer.id, None)
        self.send(Cancel(infer.id))

    def _check(self, request, reply):
        responses = self._streams[reply.id].responses
        responses.append({tensor.name: self.memory.read(tensor) for tensor in reply.outputs})
        expected = request.oracle.responses[len(responses) - 1 : len(responses)]
        require(responses[-1:] == expected, f"{request} got a response that is wrong or misplaced")

    def _answer(self, request, reply):
        if reply.failure is not None:
            self.world.requests.fail(request, reply.failure)
            return
        whole = self._streams[reply.id].responses == request.oracle.responses
        require(whole, f"{request} succeeded with responses missing")
        self.world.requests.succeed(request)

    def _hand_to_client(self, request, reply):
        stream, now_ns = self._streams[reply.id], self._timeline.now_ns
        require(stream.unread_bytes < WINDOW_BYTES, f"{request} overflowed its window")
        stream.unread_bytes += cost_bytes(reply)
        if request.pause_ns is not None:
            stream.caught_up_ns = max(stream.caught_up_ns, now_ns) + request.pause_ns
            self._later(
                stream.caught_up_ns - now_ns, self._give_credit, reply.id, cost_bytes(reply)
            )

    def _give_credit(self, number, size_bytes):
        stream = self._streams[number]
        if due_bytes := stream.unsent_credit.add(size_bytes):
            stream.unread_bytes -= due_bytes
            self.send(StreamCredit(number, due_bytes))
