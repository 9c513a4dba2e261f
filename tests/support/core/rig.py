"""Drives the scheduler's core with fake peers that take no time.

The rig plays the shell, one frontend, an operator and every worker. Scans, loads, exits and
acknowledgements happen at once, unless the test holds them back. Batches run until the test ends
them. The other rigs in this folder extend it.
"""

from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from shoal.config.model import BrokenModel
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone, RunBatch
from shoal.ipc.messages.catalog import CatalogSeen, CatalogUpdate
from shoal.ipc.messages.commands import Answer, Ask, GetIndex, GetStatistics, Reload
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.inference import Infer, Reply, RequestDetails, TensorRef
from shoal.ipc.messages.memory import ReserveSegment
from shoal.ipc.messages.workers import Loaded, LoadFailed, LoadInstance, StopWorker
from shoal.ipc.shm.blocks import OFFSET_BITS
from shoal.scheduler.core import events
from shoal.scheduler.core.core import Core
from shoal.scheduler.core.limits import ControlPolicy, Limits
from tests.support.core.sources import MS, spec_of

FRONTEND = -1
OPERATOR = -2


def failure_of(result):
    """Return a command's failure, or None if it succeeded. The command must have been answered."""
    assert result is not None
    return result if isinstance(result, Failure) else None


class RigWorker(Struct):
    """The rig's record of one worker process."""

    peer: int
    load: LoadInstance | None = None
    state: str = "loading"  # Then "serving", and "stopping" or "killed".
    batch: list[Infer] = []


class Rig:
    """A core that serves `sources`. Requests and workers are each numbered from 1."""

    def __init__(self, *sources, policy=None, holding=(), after=None, **limits):
        """Start the core, and let it load its models. Further arguments are fields of `Limits`.

        `holding` names what the test will do by hand, of "loads", "exits", "scans", "snapshots",
        "saves" and "catalogs". `after` is an earlier rig, whose release store this one takes over.
        """
        self.history = after.history if after else {}
        self.releases = after.releases if after else {}
        defaults = {"shm_budget_bytes": 1 << 30, "queue_requests": 1000, "queue_bytes": 1 << 28}
        self.core = Core(Limits(**defaults | limits), policy or ControlPolicy(), self.history)
        self.repository = {source.name: source for source in sources}
        self.holding = set(holding)
        self.now_ns = 0
        self.workers = {}  # The workers that have not exited, by peer.
        self.batches = []  # The request ids of each batch, in the order that the batches began.
        self.replies = {}  # By request id.
        self.answers = {}  # The results of the operator's commands.
        self.freed = []  # The requests whose inputs the frontend may reuse.
        self.models = {}  # The frontend's copy of the catalog.
        self.catalog = None  # The latest `CatalogUpdate`.
        self.effects = []
        self._ids = count(1)
        self._asks = count(1)
        self._events = []
        self.handle(events.FrontendJoined(FRONTEND))
        self._segment = self.reserve(FRONTEND, 4096).segment

    # Time and events.

    def handle(self, *batch):
        """Give the core these events, and run turns until the fake peers have nothing to add."""
        self._events += batch
        while True:
            pending, self._events = self._events, []
            for event in pending:
                self.core.handle(event, self.now_ns)
            for effect in self.core.advance(self.now_ns):
                self._perform(effect)
            if not self._events:
                return

    def tell(self, peer, *sent, released=()):
        """Have a peer send one frame, with these messages and acknowledged blocks."""
        self.handle(events.Received(peer, Frame(list(sent), list(released))))

    def wait(self, duration_ns):
        end_ns = self.now_ns + duration_ns
        while self.now_ns < end_ns:
            self.now_ns = min(self.core.next_deadline_ns(), end_ns)
            self.handle()

    def reserve(self, peer, size_bytes):
        self.handle(events.MemoryCalled(peer, ReserveSegment(size_bytes)))
        return self.done(events.Granted)[-1].grant

    def done(self, kind):
        """The effects of this type so far. Messages that the rig has acted on are not included."""
        return [effect for effect in self.effects if isinstance(effect, kind)]

    # The frontend.

    def request(self, rows=1, model="m", version=None, size_bytes=1, details=None, **lengths):
        """Make a request with the next id. Further arguments give each input's length."""
        number = next(self._ids)
        served = {entry.version: entry.generation for entry in self.models[model].versions}
        block = self._segment << OFFSET_BITS | number
        inputs = [
            TensorRef(name, "UINT8", (rows, length), block, 0, rows * length)
            for name, length in (lengths or {"x": 1}).items()
        ]
        generation = served[version or max(served)]
        return Infer(number, generation, rows, size_bytes, inputs, None, details, bool(version))

    def send(self, times=1, timeout_us=0, **traits):
        """Send `times` equal requests in one frame, and return the id of the last."""
        details = RequestDetails(timeout_us=timeout_us) if timeout_us else None
        requests = [self.request(**{"details": details} | traits) for _ in range(times)]
        self.tell(FRONTEND, *requests)
        return requests[-1].id

    def see_catalog(self):
        self.tell(FRONTEND, CatalogSeen(self.catalog.epoch))

    @property
    def results(self):
        """For each request that has been answered, "ok" or the name of its error's code."""
        return {
            number: reply.failure.code.name if reply.failure else "ok"
            for number, reply in self.replies.items()
        }

    def serving(self, model="m"):
        return [entry.version for entry in self.models[model].versions]

    def wait_for_frees(self):
        self.wait(50 * MS)
        return sorted(self.freed)

    # The operator.

    def ask(self, command):
        """Send a command, and return its result. If that is None, it will appear in `answers`."""
        number = next(self._asks)
        self.tell(OPERATOR, Ask(number, command))
        return self.answers.get(number)

    def reload(self, *sources):
        self.repository |= {source.name: source for source in sources}
        return self.ask(Reload())

    def index(self):
        entries = self.ask(GetIndex()).index
        return [(entry.name, entry.version, entry.state, entry.reason) for entry in entries]

    def statistics(self):
        return self.ask(GetStatistics()).statistics

    # The workers. If no peer is given, each method acts on the oldest worker that it can.

    @property
    def states(self):
        return {peer: worker.state for peer, worker in self.workers.items()}

    def finish(self, peer=None, raised=False, failing=(), outputs=(), **times):
        """End a batch. It fails whole if the model `raised`, or else just for the `failing` ids."""
        worker = self._busy(peer)
        batch, worker.batch = worker.batch, []
        version = worker.load.version
        replies = [
            Reply(infer.id, [], version, Failure("the model objects"))
            if raised or infer.id in failing
            else Reply(infer.id, list(outputs), version)
            for infer in batch
        ]
        self.tell(worker.peer, BatchDone(replies, raised, **times))

    def finish_all(self):
        while any(worker.batch for worker in self.workers.values()):
            self.finish()

    def crash(self):
        self.exit(self._busy(None).peer, "was killed by SIGSEGV")

    def exit(self, peer=None, how="exited"):
        peer = peer or min(self.workers)
        del self.workers[peer]
        self.handle(events.Exited(peer, how))

    def load(self, peer=None, failure=""):
        peer = peer or min(peer for peer, state in self.states.items() if state == "loading")
        if failure:
            self.tell(peer, LoadFailed(failure))
        else:
            self.handle(self._loaded(self.workers[peer]))

    def _busy(self, peer):
        return self.workers[peer or min(one.peer for one in self.workers.values() if one.batch)]

    def _loaded(self, worker):
        worker.state = "serving"
        loaded = Loaded(spec_of(worker.load.source))
        return events.Received(worker.peer, Frame([loaded], []))

    def _end(self, peer, state):
        self.workers[peer].state = state
        if "exits" not in self.holding:
            del self.workers[peer]
            self._events.append(events.Exited(peer, "exited"))

    def _perform(self, effect):
        match effect:
            case events.Send(peer, frame):
                if peer == FRONTEND:
                    self.freed += [block % (1 << OFFSET_BITS) for block in frame.released]
                for message in frame.messages:
                    self._receive(peer, message)
                return
            case events.Spawn(peer):
                self.workers[peer] = RigWorker(peer)
            case events.Kill(peer) if peer in self.workers:
                self._end(peer, "killed")
            case events.Scan() if "scans" not in self.holding:
                self._events.append(self._scan(effect))
            case events.TakeSnapshot(ticket, draft) if "snapshots" not in self.holding:
                self._events.append(events.SnapshotReady(ticket, replace(draft, draft=False)))
            case events.OpenRelease(ticket, name, release):
                found = self.releases.get((name, release)) or BrokenModel(name, "it is not stored")
                self._events.append(events.SnapshotReady(ticket, found))
            case events.SaveHistory(ticket, history):
                self.history = history
                if "saves" not in self.holding:
                    self._events.append(events.HistorySaved(ticket))
        self.effects.append(effect)

    def _scan(self, scan):
        names, found = list(self.repository if scan.everything else scan.names), []
        for name in names:  # Grows by the steps of each ensemble.
            found.append(self.repository.get(name) or BrokenModel(name, "absent"))
            uses = () if isinstance(found[-1], BrokenModel) else found[-1].uses
            names += [used for used in uses if used in self.repository and used not in names]
            if not isinstance(found[-1], BrokenModel):
                self.releases[name, found[-1].files.release] = replace(found[-1], draft=False)
        return events.Scanned(scan.ticket, tuple(self.repository), tuple(found))

    def _receive(self, peer, message):
        match message:
            case LoadInstance():
                self.workers[peer].load = message
                if "loads" not in self.holding:
                    self._events.append(self._loaded(self.workers[peer]))
            case RunBatch(requests):
                self.workers[peer].batch = requests
                self.batches.append([infer.id for infer in requests])
            case StopWorker():
                self._end(peer, "stopping")
            case Reply(number):
                assert number not in self.replies, "a request was answered twice"
                self.replies[number] = message
            case Answer(number, result):
                self.answers[number] = result
            case CatalogUpdate(epoch):
                self.catalog = message
                self.models |= message.models
                if "catalogs" not in self.holding:
                    seen = Frame([CatalogSeen(epoch)], [])
                    self._events.append(events.Received(peer, seen))
            case _:
                self.effects.append(events.Send(peer, Frame([message], [])))
