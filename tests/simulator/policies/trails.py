"""What one worker has seen of each sequence, and so what it may be given next."""

from msgspec import Struct

from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START
from tests.simulator.policies.requests import Conversation, Request
from tests.simulator.timeline import require


class Trail(Struct):
    conversation: Conversation | None
    slot: int
    last: Request
    states: list[tuple[str, Request]] = []  # The one that `last` was given, and those left since.


class Trails:
    def __init__(self, spec):
        self._rules = spec.sequences
        self._iterative = spec.iterative
        self._trails = {}  # By sequence id.
        self._slots = {}  # The id of the sequence that last began in each.

    def check_batch(self, batch):
        ids = [infer.details.correlation_id for infer in batch]
        require(len(set(ids)) == len(ids), "a batch has two requests of one sequence")
        require(len(batch) <= self._rules.slots, "a batch has more sequences than there are slots")
        if self._rules.direct:
            slots = [infer.slot for infer in batch]
            rising = slots == sorted(set(slots) & set(range(self._rules.slots)))
            require(rising, f"a batch has the slots {slots}")

    def run(self, infer, request, state):
        sequence_id = infer.details.correlation_id
        trail = self._trails.get(sequence_id)
        if infer.details.flags & SEQUENCE_START:
            require(state is None, f"{request} starts a sequence, and was given state")
            self._start(infer, request)
            return
        require(trail is not None, f"{request} ran on a worker that its sequence is not on")
        if self._rules.direct:
            own = infer.slot == trail.slot and self._slots[infer.slot] == sequence_id
            require(own, f"{request} ran in a slot that is not its sequence's")
        if not self._iterative:
            self._check_order(trail, request)
        self._check_state(trail, request, state)
        trail.last = request

    def leave(self, infer, request, state):
        trail = self._trails[infer.details.correlation_id]
        if trail.last is request:
            trail.states.append((state, request))
        else:
            request.doom("the next request did not wait for its state")

    def _start(self, infer, request):
        sequence_id, conversation = infer.details.correlation_id, request.conversation
        if conversation and not self._iterative:
            conversation.home = self
            if earlier := self._trails.get(sequence_id):
                require(earlier.last.number <= request.number, f"{request} ran out of order")
        self._trails[sequence_id] = Trail(conversation, infer.slot, request, [(None, request)])
        self._slots[infer.slot] = sequence_id

    def _check_order(self, trail, request):
        conversation, last = request.conversation, trail.last
        require(last.number <= request.number, f"{request} ran out of order")
        require(last is request or not last.flags & SEQUENCE_END, f"{request} ran after the end")
        next_in_line = last is request or request.follows in (None, last.number)
        require(next_in_line, f"{request} ran, though the one before it did not")
        if trail.conversation is not conversation:
            require(conversation.home is None, f"{request} ran in an earlier sequence of its id")
            conversation.first.doom("its sequence went on without it")

    def _check_state(self, trail, request, state):
        """A state may be passed over only if the client is told that its request failed."""
        states = [one for one, _ in trail.states]
        require(state in states, f"{request} did not get the state that the one before left")
        for _, author in trail.states[states.index(state) + 1 :]:
            author.doom("the state that it left was lost")
        trail.states = [(state, request)]
