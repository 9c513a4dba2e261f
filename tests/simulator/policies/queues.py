"""What waits in each model's queue, going only by what enters and leaves the scheduler.

It follows the requests that clients send straight to a model that has never been edited. Others
share those queues unseen, which can only make them longer.
"""

from collections import Counter

from msgspec import Struct

from shoal.config.scheduling import Batching, QueuePolicy
from shoal.ipc.messages.inference import Infer
from tests.simulator.policies.requests import Request
from tests.simulator.timeline import require


class Waiter(Struct):
    request: Request
    peer: int
    infer: Infer
    turn: int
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
        return self.level, self.expired(now_ns)

    @property
    def lane(self):
        return self.infer.generation, self.request.inputs, self.request.length


class Queues:
    def __init__(self, world):
        self._world = world
        self._waiting = {}  # By the request's number, in the order that they came.
        self._started = []
        self._turn = 0

    def arrived(self, peer, infer):
        request = self._world.requests.behind(infer)
        folder = self._world.repository.folders[request.model]
        if folder.steps or folder.has_slots or infer.rows > folder.spec.max_batch_size:
            return
        batching = folder.spec.batching or Batching(())
        if batching.preserve_ordering and folder.cached:  # A hit waits, but not in the queue.
            return
        level = batching.level_of(request.priority)
        policy = batching.level_policies.get(level, batching.policy)
        now_ns = self._world.timeline.now_ns
        waiter = Waiter(request, peer, infer, self._turn, now_ns, level, policy)
        self._waiting[request.number] = waiter

    def started(self, infer):
        if waiter := self._waiting.pop(int(infer.details.id), None):
            self._started.append(waiter)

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
        for waiter in self._waiting.values():
            request, policy = waiter.request, waiter.policy
            require(policy.delays or not waiter.expired(now_ns), f"{request} outwaited its timeout")
            queue = waiter.infer.generation, waiter.level
            lengths[queue] += 1
            fits = not policy.max_size or lengths[queue] <= policy.max_size
            require(fits, f"{request} waits in a queue that is over its size")
            for other in started:
                self._check_overtaking(other, waiter, now_ns)

    def _check_overtaking(self, runner, waiter, now_ns):
        # A batch may have left before the later arrivals of the same turn.
        alike = runner.lane == waiter.lane and self._routes(runner) == self._routes(waiter)
        if alike and waiter.turn < self._turn - 1:
            behind = runner.rank(now_ns) > waiter.rank(now_ns)
            require(not behind, f"{runner.request} overtook {waiter.request}, of higher priority")

    def _routes(self, waiter):
        """Requests whose calls would go to different releases cannot share a batch."""
        frontend = self._world.scheduler.core.parts.peers.get(waiter.peer)
        job = frontend and frontend.jobs.get(waiter.infer.id)
        return job and job.route_key

    def _keep(self, wanted):
        self._waiting = {number: one for number, one in self._waiting.items() if wanted(one)}
