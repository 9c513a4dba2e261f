"""Checks each model's queue policy, going only by what enters and leaves the scheduler.

This follows the requests that clients send straight to a model that has never been edited. Other
requests share those queues unseen, which can only make the queues longer than they seem here.
"""

from collections import Counter

from msgspec import Struct

from shoal.config.scheduling import Batching, QueuePolicy
from shoal.ipc.messages.inference import Infer
from tests.simulator.policies.requests import Request
from tests.simulator.timeline import require


class QueuedRequest(Struct):
    """A request that has reached the scheduler, and has been neither run nor answered."""

    request: Request
    peer: int
    infer: Infer
    turn: int  # The scheduler's turn in which it arrived.
    arrived_ns: int
    level: int
    policy: QueuePolicy

    @property
    def limit_ns(self):
        """How long it may wait before it is refused or delayed, if there is a limit."""
        own_ns = self.infer.details.timeout_us * 1000 * self.policy.allow_timeout_override
        return min(filter(None, (own_ns, self.policy.timeout_ns)), default=None)

    def expired(self, now_ns):
        return self.limit_ns is not None and now_ns >= self.arrived_ns + self.limit_ns

    def rank(self, now_ns):
        """A lower rank must run first. A request that was delayed goes behind its level."""
        return self.level, self.expired(now_ns)

    @property
    def lane(self):
        return self.infer.generation, self.request.inputs, self.request.length


class QueueChecker:
    """Checks timeouts, queue sizes and priorities at the end of each turn of the scheduler."""

    def __init__(self, world):
        self._world = world
        self._waiting = {}  # By the request's number, in the order that they came.
        self._started = []  # The requests that were sent to a worker in this turn.
        self._turn = 0

    def arrived(self, peer, infer):
        request = self._world.requests.request_for(infer)
        folder = self._world.repository.folders[request.model]
        if folder.steps or folder.has_slots or infer.rows > folder.spec.max_batch_size:
            return
        batching = folder.spec.batching or Batching(())
        if batching.preserve_ordering and folder.cached:  # A hit waits, but not in the queue.
            return
        level = batching.level_of(request.priority)
        policy = batching.level_policies.get(level, batching.policy)
        now_ns = self._world.timeline.now_ns
        queued = QueuedRequest(request, peer, infer, self._turn, now_ns, level, policy)
        self._waiting[request.number] = queued

    def started(self, infer):
        if queued := self._waiting.pop(int(infer.details.id), None):
            self._started.append(queued)

    def answered(self, peer, reply):
        self._keep(lambda one: (one.peer, one.infer.id) != (peer, reply.id))

    def peer_exited(self, peer):
        self._keep(lambda one: one.peer != peer)

    def turn_ended(self):
        folders, now_ns = self._world.repository.folders, self._world.timeline.now_ns
        started, self._started = self._started, []
        self._turn += 1
        if not self._waiting:
            return
        self._keep(lambda one: not folders[one.request.model].edited)
        lengths = Counter()
        for queued in self._waiting.values():
            request, policy = queued.request, queued.policy
            require(policy.delays or not queued.expired(now_ns), f"{request} outwaited its timeout")
            queue = queued.infer.generation, queued.level
            lengths[queue] += 1
            fits = not policy.max_size or lengths[queue] <= policy.max_size
            require(fits, f"{request} waits in a queue that is over its size")
            for other in started:
                self._check_overtaking(other, queued, now_ns)

    def _check_overtaking(self, overtaker, queued, now_ns):
        # A batch may have left before the later arrivals of the same turn.
        alike = overtaker.lane == queued.lane and self._routes(overtaker) == self._routes(queued)
        if alike and queued.turn < self._turn - 1:
            behind = overtaker.rank(now_ns) > queued.rank(now_ns)
            require(
                not behind, f"{overtaker.request} overtook {queued.request}, of higher priority"
            )

    def _routes(self, queued):
        """Requests whose calls would go to different releases cannot share a batch."""
        frontend = self._world.scheduler.core.parts.peers.get(queued.peer)
        job = frontend and frontend.jobs.get(queued.infer.id)
        return job and job.route_key

    def _keep(self, wanted):
        self._waiting = {number: one for number, one in self._waiting.items() if wanted(one)}
