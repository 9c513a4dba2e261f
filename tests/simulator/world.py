"""One simulated server: its processes, and all that clients, operators and faults can do to it."""

from shoal.ipc.messages.commands import GetIndex, LoadModel, Reload, UnloadModel
from shoal.scheduler.core.events import ReloadSignalled, StopSignalled
from shoal.scheduler.core.limits import ControlPolicy, Limits
from tests.simulator.frontend import Frontend, Session
from tests.simulator.repository import Repository
from tests.simulator.requests import Requests
from tests.simulator.scheduler import Scheduler
from tests.simulator.store import Store
from tests.simulator.timeline import Timeline
from tests.simulator.worker import Worker
from tests.support.core.sources import MS, SECOND

_LENGTHS = (0, 24, 24, 24, 24, 24, 700, 700, 9_000, 30_000)


class World:
    """A subclass replaces the `_kind` classes to simulate more kinds of model or process."""

    repository_kind = Repository
    requests_kind = Requests
    scheduler_kind = Scheduler
    session_kind = Session
    worker_kind = Worker

    def __init__(self, seed, choose_faults):
        self.timeline = Timeline(seed)
        self.random = random = self.timeline.random
        self.faults = choose_faults(random)
        # `faults` itself is reset during a run, so this remembers what kind of run it is.
        self.only_harmless_faults = self.faults.harmless
        self.limits = self._choose_limits()
        self.policy = ControlPolicy(
            mode=random.choice(["none", "poll", "explicit"]),
            startup_models=("*",),
            poll_interval_ns=random.choice([100 * MS, 400 * MS]),
        )
        self.journal = []  # The server's log. The simulator's own actions are marked with "*".
        self.stop_ns = None
        self.repository = self.repository_kind(random, self.faults)
        self.store = Store()
        self.requests = self.requests_kind(self)
        self.scheduler = self.scheduler_kind(self)
        self.frontends = [Frontend(self) for _ in range(random.randint(1, 3))]
        self._workers = []
        self._owns_frontends = self.timeline.chance(0.5)  # As under `shoal serve`.

    @property
    def stopping(self):
        return self.stop_ns is not None

    @property
    def workers(self):
        return [worker for worker in self._workers if worker.alive]

    @property
    def sessions(self):
        return [one.session for one in self.frontends if one.alive and one.session]

    @property
    def peers(self):
        return [*self.sessions, *self.workers]

    @property
    def open_sessions(self):
        return [
            session
            for session in self.sessions
            if session.served and session.catalog.accepting and not session.frontend.closing
        ]

    def note(self, text):
        self.journal.append(f"{self.timeline.now_ns / SECOND:10.6f} {text}")

    def instances_of(self, source):
        return source.instances

    def _choose_limits(self):
        tight = self.faults.tight_limits
        return Limits(
            shm_budget_bytes=2 << 20 if tight else 1 << 30,
            queue_requests=12 if tight else 1000,
            queue_bytes=200_000 if tight else 1 << 28,
            concurrent_loads=self.random.choice([1, 4]),
            drain_ns=self.random.choice([0, 100 * MS]),
            exit_timeout_ns=50 * MS if tight else 30 * SECOND,
        )

    # Called by the simulated shell.

    def new_worker(self):
        self._workers.append(self.worker_kind(self))
        return self._workers[-1]

    def stop_frontends(self, then):
        def wait():
            if self._owns_frontends and any(frontend.alive for frontend in self.frontends):
                self.timeline.after(20 * MS, wait)
            else:
                then()

        for frontend in self.frontends if self._owns_frontends else ():
            frontend.later(MS, frontend.close)
        self.timeline.after(0, wait)

    # What clients do.

    def call(self):
        """Send one request to a random model, through a random frontend."""
        random = self.random
        if sessions := self.open_sessions:
            session = random.choice(sessions)
            model, versions = random.choice(list(session.served.items()))
            version = random.choice(versions) if self.timeline.chance(0.3) else None
            session.submit(self.requests.new(model, version, random.choice(_LENGTHS)))

    # What operators do.

    def edit(self):
        """Edit a random model, and tell the server in one of the ways that its mode allows."""
        folder, edit = self.repository.edit()
        self.note(f"* {edit} in {folder.name}")
        if self.policy.mode == "explicit" and self.timeline.chance(0.7):
            self.scheduler.ask(self.command_for(folder))
        elif self.policy.mode == "poll" and self.timeline.chance(0.6):
            self.scheduler.ask(GetIndex())
        elif self.timeline.chance(0.5):
            self.scheduler.ask(Reload())
        else:
            self.scheduler.emit(ReloadSignalled())

    def command_for(self, folder):
        return LoadModel(folder.name) if folder.present else UnloadModel(folder.name)

    def stop(self, drain=True):
        self.note("* SIGTERM" if drain else "* SIGINT")
        if not self.stopping:
            self.stop_ns = self.timeline.now_ns
        self.scheduler.emit(StopSignalled(drain))

    def interrupt(self):
        self.stop(drain=False)

    def repair(self):
        """Make every model in the repository loadable again."""
        for folder in self.repository.folders.values():
            folder.repair()

    def clear_kept_state(self):
        """Have the server give up all that it keeps on purpose, so that what is left is a leak."""

    # Faults.

    def other_faults(self):
        """Return a subclass's own faults, each as a function and the number of times to call it."""
        return ()

    def kill_worker(self):
        if workers := self.workers:
            worker = self.random.choice(workers)
            # The clock decides, since another draw would change what every seed does next.
            if worker.spec and self.timeline.now_ns % 4 == 0:
                self.note("* a worker asks to be restarted")
                worker.request_restart()
            else:
                self.note("* a worker is killed")
                worker.kill()

    def kill_frontend(self):
        if not self.stopping:
            self.note("* a frontend is killed")
            self.random.choice([one for one in self.frontends if one.alive]).kill()
            self.frontends.append(Frontend(self))

    def stall_frontend(self):
        if sessions := self.sessions:
            self.note("* a frontend stops reading")
            pipe = self.random.choice(sessions).connection.inbound
            pipe.stall(self.random.choice([50 * MS, 500 * MS, 12 * SECOND]))

    def kill_scheduler(self):
        if self.scheduler.alive and not self.stopping:
            self.note("* the scheduler is killed")
            self.scheduler.die()
            self.timeline.after(self.timeline.duration(MS, 200 * MS), self._restart_scheduler)

    def _restart_scheduler(self):
        self.scheduler = self.scheduler_kind(self)
        if self.stopping:
            self.stop_ns = None
            self.stop()
