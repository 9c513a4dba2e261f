"""A simulated server whose models are deployed, rolled back and rolled out as one.

Every deployment rewrites the same models, and marks their files with one *edition*. So whatever
the server does, a request that meets two editions has mixed two releases.
"""

from collections import defaultdict

from msgspec.structs import replace

from shoal.errors import Code
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import LoadModels, Reload, Rollback, StartRollout
from shoal.ipc.reports.rollouts import RolloutPlan
from shoal.scheduler.core.events import ReloadSignalled, SaveHistory
from tests.simulator.pipelines import repository, requests, worker, world
from tests.simulator.pipelines.repository import Kind, ModelFolder
from tests.simulator.repository import LOAD_DEFECTS, defect_of
from tests.simulator.timeline import require
from tests.support.core.sources import released

FAILS = "fails every request"


def edition_of(fingerprint):
    """Return the edition in a fingerprint, or None for a model that deployments leave alone."""
    _, marked, edition = fingerprint.partition(":")[0].partition(" edition ")
    return int(edition) if marked else None


class Repository(repository.Repository):
    def __init__(self, random, faults):
        super().__init__(random, faults)
        names = list(self.folders)
        self.edition = 0
        self.deployed = [one for one in self.folders.values() if random.random() < 0.7]
        self.deployed = self.deployed or [self.folders[names[0]]]
        self._versions = (1,)
        stop_first, traffic = random.random() < 0.3, random.random() < 0.7
        for index, folder in enumerate(self.folders.values()):
            folder.stop_first = stop_first and random.random() < 0.5
            folder.mentions = tuple(names[:index]) if folder.kind is Kind.CALLER else None
            folder.repair = lambda: None  # A new edition repairs all the models at once.
            if isinstance(folder, ModelFolder):
                folder._traffic = traffic
                folder.read = _safe_to_repeat(folder.read)
        self.deploy()

    def deploy(self, defect=""):
        self.edition += 1
        if self._random.random() < 0.3:
            self._versions = self._random.choice([(1,), (1, 2)])
        models = [one for one in self.deployed if isinstance(one, ModelFolder)]
        culprit = self._random.choice(models) if models else None
        for folder in self.deployed:
            folder.ever_dropped = True  # This edition, or a rollback, may remove a version.
            mark = f"edition {self.edition}:{defect if folder is culprit else ''}"
            folder.versions = {
                version: f"{folder.name} {version} {mark}"
                for version in (self._versions if folder in models else (1,))
            }


def _safe_to_repeat(read):
    return lambda: released(replace(found := read(), options=replace(found.options, retry=True)))


class Requests(requests.Requests):
    """Also checks that no request meets two editions, or both a canary and its peer."""

    def __init__(self, owner):
        super().__init__(owner)
        self._editions = defaultdict(set)  # By request.
        self._versions = defaultdict(set)

    def began(self, request, work, load):
        edition = edition_of(load.source.fingerprints[load.version])
        require(request.oracle.runs.get(work), f"{request} ran a step that it does not need")
        if self._world.shadowed:  # A copy meets the other release, and has the same number.
            return
        if edition is not None:
            editions = self._editions[request.number]
            editions.add(edition)
            require(len(editions) == 1, f"{request} met two releases: {sorted(editions)}")
        if not any(version for named in request.oracle.runs.values() for version in named):
            versions = self._versions[request.number]
            versions |= {load.version} if load.source.options.traffic[1:] else set()
            require(len(versions) < 2, f"{request} met a canary and its peer")

    def _is_excusable(self, request, failure):
        absent = failure.code is Code.UNAVAILABLE and request.version == 2
        stops_first = any(one.stop_first for one in self._world.repository.folders.values())
        return (
            FAILS in failure.message
            or (absent and stops_first)
            or super()._is_excusable(request, failure)
        )


class Worker(worker.Worker):
    def _model_error(self, task):
        if defect_of(self.load.source.fingerprints[self.load.version]) == FAILS:
            return Failure(f"this release {FAILS}")
        return super()._model_error(task)


class Scheduler(world.Scheduler):
    def _perform(self, effect):
        for name, history in effect.history.items() if isinstance(effect, SaveHistory) else ():
            if history.hold and not history.hold.release:  # The rollback has unloaded the model.
                self._world.repository.folders[name].ever_removed = True
        super()._perform(effect)


class ReleaseWorld(world.PipelineWorld):
    scheduler_kind = Scheduler
    repository_kind = Repository
    requests_kind = Requests
    worker_kind = Worker

    def __init__(self, seed, choose_faults):
        super().__init__(seed, choose_faults)
        self.shadowed = False
        self._shadows = self.timeline.chance(0.15)

    def edit(self):
        self.random.choice([self.deploy, self.deploy, self.roll_back, self.roll_out])()

    def deploy(self, defect=None):
        if defect is None:
            defect = self.random.choice(["", "", "", self.random.choice(LOAD_DEFECTS)])
        self.repository.deploy(defect)
        self.note(f"* edition {self.repository.edition} is deployed {defect}")
        if self.policy.mode == "explicit":
            self.scheduler.ask(self.command_for(None))
        elif self.policy.mode == "none" or self.timeline.chance(0.5):
            self.random.choice([self._ask_for_reload, self._signal_reload])()

    def roll_back(self):
        name = self.random.choice(self.repository.deployed).name
        self.note(f"* {name} is rolled back")
        self.scheduler.ask(Rollback(name))

    def roll_out(self, defect=None, shadow=False):
        if defect is None:
            defect = self.random.choice(["", "", FAILS, self.random.choice(LOAD_DEFECTS)])
        self.repository.deploy(defect)
        name = self.random.choice(self.repository.deployed).name
        self.note(f"* edition {self.repository.edition} is rolled out from {name} {defect}")
        shadow |= self._shadows
        self.shadowed |= shadow
        plan = RolloutPlan((30, 60, 100), 0.02, 2, 20, 1000, shadow)
        self.scheduler.ask(StartRollout(name, plan))

    def command_for(self, folder):
        return LoadModels(tuple(self.repository.folders))

    def repair(self):
        self.repository.deploy()

    def _ask_for_reload(self):
        self.scheduler.ask(Reload())

    def _signal_reload(self):
        self.scheduler.emit(ReloadSignalled())
