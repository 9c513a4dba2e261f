"""Flow control for streams.

A stream's producer stops while its reader owes credit for a window's worth of responses, so a slow
reader slows its own stream, and no process holds more of it than that.
"""

from typing import Final

from shoal.ipc.messages.inference import Reply

WINDOW_BYTES: Final = 1 << 20
_OVERHEAD_BYTES: Final = 512  # What an empty response counts for.
_STEP_BYTES: Final = WINDOW_BYTES // 8


def cost_bytes(reply: Reply) -> int:
    """What a response that is not the last takes of its stream's window."""
    size_bytes = _OVERHEAD_BYTES + sum(tensor.size_bytes for tensor in reply.outputs)
    if reply.failure is not None:
        size_bytes += len(reply.failure.message)
    return size_bytes + (len(str(reply.parameters)) if reply.parameters else 0)


class Debt:
    """The credit that a reader owes. It is paid in large steps, not a message for each token."""

    def __init__(self) -> None:
        self._owed_bytes = 0

    def add(self, size_bytes: int) -> int:
        """Return the credit to send now, which may be 0."""
        self._owed_bytes += size_bytes
        due_bytes = self._owed_bytes if self._owed_bytes >= _STEP_BYTES else 0
        self._owed_bytes -= due_bytes
        return due_bytes
