"""Gives each request its traffic number, by which `config.traffic.pick` shares out requests."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import count
from typing import Final

from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START, RequestDetails

# Beyond this, the sequence that has been idle longest is forgotten, and may change versions.
MAX_REMEMBERED_SEQUENCES: Final = 16_384


class TrafficCounter:
    """Numbers requests in order of arrival.

    Every request of a sequence gets the number of its first, so that all go to the same versions.
    """

    def __init__(self) -> None:
        self._requests = count()
        # Sequences are counted apart from requests, or their lengths would skew the shares.
        self._starts = count()
        # The number of each open sequence, by the hash of its id, least recently used first.
        self._sequences: OrderedDict[int, int] = OrderedDict()

    def take(self, details: RequestDetails | None, decide: Callable[[int], int] = int) -> int:
        """Return a request's number.

        A rollout gives `decide`, which turns a new number into its choice of the old or the new
        release. That choice is then returned, and kept for the rest of a sequence.
        """
        if details is None or not details.correlation_id:
            return decide(next(self._requests))
        key = hash(details.correlation_id)  # A client's id may be too long to keep.
        number = self._sequences.pop(key, None)
        if details.flags & SEQUENCE_START:
            number = decide(next(self._starts))
        elif number is None:  # The id is only a label, or its sequence began before counting did.
            return decide(next(self._requests))
        if not details.flags & SEQUENCE_END:
            self._sequences[key] = number
            if len(self._sequences) > MAX_REMEMBERED_SEQUENCES:
                self._sequences.popitem(last=False)
        return number
