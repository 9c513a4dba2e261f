"""Simulated time, the one source of chance, and the delayed channels between processes."""

import random
import zlib
from heapq import heappop, heappush
from itertools import count

import msgspec

from shoal.ipc.messages.frame import Frame
from tests.support.core.sources import MS, US

_MAX_STEPS = 500_000
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Frame).decode


class InvariantError(AssertionError):
    """The server did something that it must never do."""


def require(condition, message):
    if not condition:
        raise InvariantError(message)


class Timeline:
    """A queue of actions in simulated time."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now_ns = 0
        # A checksum of every frame and its time. Two runs with the same digest are the same run.
        self.digest = 0
        self._steps = []
        self._order = count()

    def chance(self, probability):
        return self.random.random() < probability

    def duration(self, least_ns, most_ns):
        """Return a random time. Each order of magnitude is equally likely, to vary the races."""
        return int(least_ns * (most_ns / least_ns) ** self.random.random())

    def at(self, time_ns, action, *arguments):
        order = next(self._order)
        require(order < _MAX_STEPS, "the server spins")
        heappush(self._steps, (max(time_ns, self.now_ns), order, action, arguments))

    def after(self, delay_ns, action, *arguments):
        self.at(self.now_ns + delay_ns, action, *arguments)

    def run_for(self, duration_ns):
        steps, end_ns = self._steps, self.now_ns + duration_ns
        while steps and steps[0][0] <= end_ns:
            self.now_ns, _, action, arguments = heappop(steps)
            action(*arguments)
        self.now_ns = end_ns


class Pipe:
    """One direction of a channel. Frames are encoded as bytes, and arrive late but in order."""

    def __init__(self, timeline, on_frame, on_end):
        self._timeline = timeline
        self._on_frame = on_frame
        self._on_end = on_end
        self._next_delivery_ns = 0

    def send(self, frame):
        timeline, data = self._timeline, _encode(frame)
        timeline.digest = zlib.crc32(b"%d" % timeline.now_ns + data, timeline.digest)
        self._deliver(self._on_frame, _decode(data))

    def end(self, *arguments):
        self._deliver(self._on_end, *arguments)

    def stall(self, duration_ns):
        self._next_delivery_ns = max(self._next_delivery_ns, self._timeline.now_ns + duration_ns)

    def _deliver(self, action, *arguments):
        timeline = self._timeline
        self.stall(timeline.duration(5 * US, 50 * MS if timeline.chance(0.03) else MS))
        timeline.at(self._next_delivery_ns, action, *arguments)
