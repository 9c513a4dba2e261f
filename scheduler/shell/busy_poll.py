"""When the scheduler should look for its next message in a loop, and not sleep until it comes.

Waking a core that has gone idle takes longer than the scheduler's whole part in a small request,
and the code then runs cold. Polling spares that, but only pays while messages follow each other
closely and nothing else wants the core. So it must earn its place, and loses it at the first miss.
"""

from typing import Final

_SHORT_WAITS: Final = 2  # In a row: one for the worker's answer, and one for the next request.
_PENALTY: Final = 20  # A poll that misses bars the next for this many times its own length.


class BusyPoll:
    def __init__(self, window_ns: int) -> None:
        self._window_ns = window_ns
        self._short_waits = 0
        self._barred_until_ns = 0

    def allowance_ns(self, now_ns: int) -> int:
        """For how long the next wait may poll."""
        earned = self._short_waits >= _SHORT_WAITS and now_ns >= self._barred_until_ns
        return self._window_ns if earned else 0

    def waited(self, began_ns: int, polled_ns: int, ended_ns: int) -> None:
        """A poll outlasts its window if nothing came, or if another process took the core."""
        short = ended_ns - began_ns < self._window_ns
        self._short_waits = self._short_waits + 1 if short else 0
        if not short:
            self._barred_until_ns = max(self._barred_until_ns, ended_ns + _PENALTY * polled_ns)
