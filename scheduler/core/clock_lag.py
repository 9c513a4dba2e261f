"""How far the core's clock is behind the machine's.

The core's clock stops while the scheduler stands still, so that no deadline passes for that reason
alone. A time that leaves the core as a time of day must have the stalls before it added back.
"""

from collections import deque
from typing import Final

# A time from before the oldest remembered stall is converted only roughly.
_MAX_STALLS: Final = 256


class ClockLag:
    """Remembers the scheduler's stalls, and converts the core's times to the machine's."""

    def __init__(self, epoch_ns: int = 0) -> None:
        """`epoch_ns` is the time since 1970 at which the core's clock read 0."""
        self._epoch_ns = epoch_ns
        self.total_ns = 0
        # For each stall, the core's time when it happened, and how long it lasted.
        self._stalls: deque[tuple[int, int]] = deque(maxlen=_MAX_STALLS)

    def add(self, now_ns: int, stalled_ns: int) -> None:
        self.total_ns += stalled_ns
        self._stalls.append((now_ns, stalled_ns))

    def since_1970_ns(self, now_ns: int) -> int:
        return self._epoch_ns + now_ns + self.total_ns

    def monotonic_ns(self, core_ns: int) -> int:
        """What the machine's monotonic clock read when the core's read `core_ns`."""
        later_ns = sum(stalled_ns for at_ns, stalled_ns in self._stalls if at_ns > core_ns)
        return core_ns + self.total_ns - later_ns
