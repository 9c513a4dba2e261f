"""A rig that offers open-loop load in simulated time. The test says how long batches take."""

from collections import defaultdict
from heapq import heappop, heappush
from random import Random

from shoal.ipc.messages.batches import RunBatch
from shoal.ipc.messages.inference import Reply
from tests.support.core.rig import Rig
from tests.support.core.sources import SECOND


class LoadRig(Rig):
    def __init__(self, *sources, run_ns, **settings):
        """`run_ns` gives the time that a batch of requests takes."""
        self.sent_ns = {}
        self.answered_ns = {}
        self.busy_ns = defaultdict(int)  # By model.
        self._run_ns = run_ns
        self._ends = []
        super().__init__(*sources, **settings)

    def offer(self, rate, seconds, traits=lambda random: {}):
        """Send Poisson arrivals at `rate` a second. Return their ids once all are answered."""
        random, numbers = Random(1), []
        end_ns = self.now_ns + seconds * SECOND
        while self.now_ns < end_ns:
            self.run_for(int(random.expovariate(rate) * SECOND))
            numbers.append(self.send(**traits(random)))
            self.sent_ns[numbers[-1]] = self.now_ns
        while any(number not in self.replies for number in numbers):
            self.run_for(SECOND)
        return numbers

    def run_for(self, duration_ns):
        end_ns = self.now_ns + duration_ns
        while self.now_ns < end_ns:
            next_end_ns = self._ends[0][0] if self._ends else end_ns
            self.wait(min(end_ns, next_end_ns, self.core.next_deadline_ns()) - self.now_ns)
            while self._ends and self._ends[0][0] <= self.now_ns:
                self.finish(heappop(self._ends)[1])

    def latencies_ns(self, numbers, served=True):
        chosen = [one for one in numbers if (self.replies[one].failure is None) == served]
        return [self.answered_ns[one] - self.sent_ns[one] for one in chosen]

    def _receive(self, peer, message):
        super()._receive(peer, message)
        if isinstance(message, RunBatch):
            duration_ns = int(self._run_ns(message.requests))
            self.busy_ns[self.workers[peer].load.source.name] += duration_ns
            heappush(self._ends, (self.now_ns + duration_ns, peer))
        elif isinstance(message, Reply):
            self.answered_ns[message.id] = self.now_ns
