"""A simulated server with every scheduling policy, a response cache and a rate limiter."""

from collections import Counter

from msgspec.structs import replace

from shoal.ipc.messages.commands import Reload
from shoal.ipc.messages.inference import SEQUENCE_START
from tests.simulator.pipelines.world import PipelineWorld
from tests.simulator.policies.frontend import Session
from tests.simulator.policies.repository import ModelFolder, Repository
from tests.simulator.policies.requests import Requests
from tests.simulator.policies.scheduler import Scheduler
from tests.simulator.policies.worker import Worker
from tests.simulator.simulation import expect, recover
from tests.simulator.timeline import require


class PolicyWorld(PipelineWorld):
    repository_kind = Repository
    requests_kind = Requests
    scheduler_kind = Scheduler
    session_kind = Session
    worker_kind = Worker

    def __init__(self, seed, choose_faults):
        super().__init__(seed, choose_faults)
        self.lineages = []  # Every lineage that a tensor has had: see `memory.Stamp`.
        self.outdated = frozenset()  # The fingerprints that a reload has reported replaced.
        # Whether a frontend has stalled. A reload may then report before that frontend knows.
        self.stalled = False
        self.state_lengths = (32, 32, 32, 40, *[300_000] * self.faults.tight_limits)

    def call(self):
        """Send a request, or now and then a burst, since most policies act only on a backlog."""
        random = self.random
        if not (sessions := self.open_sessions):
            return
        session = random.choice(sessions)
        model, versions = random.choice(list(session.served.items()))
        version = random.choice(versions) if self.timeline.chance(0.3) else None
        if not self.repository.folders[model].needs_sequences:
            for _ in range(8 if self.timeline.chance(0.06) else 1):
                session.submit(self.requests.new(model, version, 0))
        elif self.timeline.chance(0.4):
            request = self.requests.new(model, version, 0)
            request.flags = SEQUENCE_START
            session.submit_in_sequence(request)

    def edit(self):
        super().edit()
        if self.timeline.chance(0.5):  # A reload by signal reports nothing, so ask for one too.
            self.scheduler.ask(Reload())

    def stall_frontend(self):
        self.stalled = True
        super().stall_frontend()

    def check_resources(self, starting):
        """Check that the rate limiter's resources suffice for the batch of `starting` too."""
        if self.limits.resources is None:
            return
        used = Counter()
        for worker in self.workers:
            # The workers of a scheduler that has died no longer count.
            same_scheduler = (
                worker.memory.connection.scheduler is starting.memory.connection.scheduler
            )
            if same_scheduler and (worker.batch or worker is starting):
                instance = worker.load.instance
                for one in instance.claim.resources:
                    place = () if one.is_global else instance.devices[:1]
                    used[one.name, place] += one.count
        for (name, _), count in used.items():
            require(count <= self._capacity(name), f"{count} of the resource {name} are in use")

    def clear_kept_state(self):
        """Wait for sequences to expire and idle models to sleep, and check that nothing leaks."""
        parts = self.scheduler.core.parts
        expect(self, self._only_the_cache_holds, "a leak: more is held than the cache accounts for")
        if parts.cache.used_bytes:
            for folder in self.repository.folders.values():
                if folder.cached:
                    folder.rewrite()
            recover(self)
        expect(self, lambda: not parts.cache.used_bytes, "a leak: answers outlived their model")
        expect(self, self._sequences_are_over, "a leak: a sequence was not forgotten")
        expect(self, lambda: not parts.states.used_bytes, "a leak: the state budget is in use")
        expect(self, self._idle_models_sleep, "an idle model kept its workers")

    def _only_the_cache_holds(self):
        parts = self.scheduler.core.parts
        memories = [process.memory for process in (*self.sessions, *self.workers)]
        written_bytes = sum(len(view) for one in memories for view in one.written.values())
        inputs_held = any(session.memory.written for session in self.sessions)
        return not inputs_held and written_bytes <= parts.cache.used_bytes

    def _sequences_are_over(self):
        parts = self.scheduler.core.parts
        served = {name for name, model in parts.models.items() if model.serving}
        return parts.sequence_routers.by_model.keys() <= served and not any(
            dispatcher.sequences or dispatcher.has_sequences
            for router in parts.sequence_routers.by_model.values()
            for dispatcher in router.hosts.values()
        )

    def _idle_models_sleep(self):
        peers = self.scheduler.core.parts.peers
        settled = len(peers) == len(self.peers)
        return settled and all(
            one.load and not one.load.source.options.idle_unload_ns for one in self.workers
        )

    def _capacity(self, name):
        """What is stated, or else the most that any instance claims."""
        folders = self.repository.folders.values()
        claims = [one.claim for one in folders if isinstance(one, ModelFolder)]
        counts = [one.count for claim in claims for one in claim.resources if one.name == name]
        return self.limits.resources.get((name, None), max(counts))

    def _choose_limits(self):
        choice = self.random.choice
        return replace(
            super()._choose_limits(),
            cache_bytes=choice([0, 5_000, 1 << 20, 1 << 20]),
            cache_secret=b"secret",
            resources=choice([None, None, {}, {("cores", None): 2}, {("cores", None): 3}]),
        )
