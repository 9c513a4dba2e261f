"""Numbers requests in order, for dividing them by weight."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import count
from typing import Final

from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START, RequestDetails

MAX_REMEMBERED_SEQUENCES: Final = 16_384  # Beyond this, the longest idle may change sides.


class TurnCounter:
    """All the requests of a sequence get what its first got, so that they go the same way."""

    def __init__(self) -> None:
        self._requests = count()
        self._starts = count()  # Counted apart: the length of sequences would skew their shares.
        self._sequences: OrderedDict[int, int] = OrderedDict()

    def take(self, details: RequestDetails | None, decide: Callable[[int], int] = int) -> int:
        """Return the next number, or what `decide` makes of it."""
        if details is None or not details.correlation_id:
            return decide(next(self._requests))
        key = hash(details.correlation_id)  # A client's id may be long.
        turn = self._sequences.pop(key, None)
        if details.flags & SEQUENCE_START:
            turn = decide(next(self._starts))
        elif turn is None:  # The id is only a label, or its sequence began before we counted.
            return decide(next(self._requests))
        if not details.flags & SEQUENCE_END:
            self._sequences[key] = turn
            if len(self._sequences) > MAX_REMEMBERED_SEQUENCES:
                self._sequences.popitem(last=False)
        return turn
