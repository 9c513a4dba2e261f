"""Checks that a worker gets a sequence's requests in order, in one slot and with their state."""

from msgspec import Struct

from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START
from tests.simulator.policies.requests import ClientSequence, Request
from tests.simulator.timeline import require


class SequenceRecord(Struct):
    """What the worker has seen of one sequence id."""

    sequence: ClientSequence | None
    slot: int
    last: Request  # The request that ran last.
    # The state that `last` was given and the states left since, each with its request.
    states: list[tuple[str, Request]] = []


class SequenceChecker:
    def __init__(self, spec):
        self._rules = spec.sequences
        self._iterative = spec.iterative
        self._records = {}  # By sequence id.
        self._slots = {}  # For each slot, the id of the sequence that last began in it.

    def check_batch(self, batch):
        ids = [infer.details.correlation_id for infer in batch]
        require(len(set(ids)) == len(ids), "a batch has two requests of one sequence")
        require(len(batch) <= self._rules.slots, "a batch has more sequences than there are slots")
        if self._rules.direct:
            slots = [infer.slot for infer in batch]
            rising = slots == sorted(set(slots) & set(range(self._rules.slots)))
            require(rising, f"a batch has the slots {slots}")

    def run(self, infer, request, state):
        """Check a request that is about to run with this state."""
        sequence_id = infer.details.correlation_id
        record = self._records.get(sequence_id)
        if infer.details.flags & SEQUENCE_START:
            require(state is None, f"{request} starts a sequence, and was given state")
            self._start(infer, request)
            return
        require(record is not None, f"{request} ran on a worker that its sequence is not on")
        if self._rules.direct:
            own = infer.slot == record.slot and self._slots[infer.slot] == sequence_id
            require(own, f"{request} ran in a slot that is not its sequence's")
        if not self._iterative:
            self._check_order(record, request)
        self._check_state(record, request, state)
        record.last = request

    def leave_state(self, infer, request, state):
        """Note the state that a request leaves for the next."""
        record = self._records[infer.details.correlation_id]
        if record.last is request:
            record.states.append((state, request))
        else:
            request.must_fail("the next request did not wait for its state")

    def _start(self, infer, request):
        sequence_id, sequence = infer.details.correlation_id, request.sequence
        if sequence and not self._iterative:
            sequence.home = self
            if earlier := self._records.get(sequence_id):
                require(earlier.last.number <= request.number, f"{request} ran out of order")
        self._records[sequence_id] = SequenceRecord(
            sequence, infer.slot, request, [(None, request)]
        )
        self._slots[infer.slot] = sequence_id

    def _check_order(self, record, request):
        sequence, last = request.sequence, record.last
        require(last.number <= request.number, f"{request} ran out of order")
        require(last is request or not last.flags & SEQUENCE_END, f"{request} ran after the end")
        next_in_line = last is request or request.follows in (None, last.number)
        require(next_in_line, f"{request} ran, though the one before it did not")
        if record.sequence is not sequence:
            require(sequence.home is None, f"{request} ran in an earlier sequence of its id")
            sequence.first.must_fail("its sequence went on without it")

    def _check_state(self, record, request, state):
        """A state may be passed over only if the client is told that its request failed."""
        states = [one for one, _ in record.states]
        require(state in states, f"{request} did not get the state that the one before left")
        for _, author in record.states[states.index(state) + 1 :]:
            author.must_fail("the state that it left was lost")
        record.states = [(state, request)]
