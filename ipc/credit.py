"""Flow control for the responses of a decoupled model.

Each response uses up part of its stream's window, and the reader gives that part back with a
`StreamCredit` once it has taken the response. The writer waits while the window is used up. So a
slow reader slows only its own stream, and no process holds more than a window of it.

The writer is `OpenStream` in `shoal.workers.host.streams`. Responses and credit both pass through
the scheduler's `StreamTracker`. The reader is a frontend's `ResponseStream` or gRPC `InferStream`,
or the `OpenCall` of a model that calls another.
"""

from typing import Final

from shoal.ipc.messages.inference import Reply

WINDOW_BYTES: Final = 1 << 20
_OVERHEAD_BYTES: Final = 512  # What an empty response counts for.
_STEP_BYTES: Final = WINDOW_BYTES // 8  # Credit is sent once this much is owed.


def cost_bytes(reply: Reply) -> int:
    """Return how much of its stream's window a response uses. The last needs no credit."""
    size_bytes = _OVERHEAD_BYTES + sum(tensor.size_bytes for tensor in reply.outputs)
    if reply.failure is not None:
        size_bytes += len(reply.failure.message)
    return size_bytes + (len(str(reply.parameters)) if reply.parameters else 0)


class UnsentCredit:
    """Adds up the credit that a reader has yet to send, so that one message covers many tokens."""

    def __init__(self) -> None:
        self._owed_bytes = 0

    def add(self, size_bytes: int) -> int:
        """Count a response that was taken. Return the credit to send now, which is often 0."""
        self._owed_bytes += size_bytes
        due_bytes = self._owed_bytes if self._owed_bytes >= _STEP_BYTES else 0
        self._owed_bytes -= due_bytes
        return due_bytes
