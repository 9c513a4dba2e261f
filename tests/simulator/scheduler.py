"""The real core, in a simulated shell."""

from itertools import count

from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.commands import Answer, Ask
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.memory import ReserveSegment
from shoal.scheduler.core import events
from shoal.scheduler.core.core import Core
from shoal.scheduler.core.timers import NEVER
from tests.simulator.timeline import Pipe, require
from tests.support.core.sources import MS, US


class Connection:
    """A process's channel and memory socket."""

    def __init__(self, scheduler, peer, process):
        self.scheduler = scheduler
        self.peer = peer
        self.process = process
        self.grant = None
        self.inbound = Pipe(scheduler.timeline, self._to_process, process.scheduler_lost)
        self.outbound = Pipe(scheduler.timeline, self._to_scheduler, self._exited)

    def call(self, call):
        """Make a call on the memory socket. It is answered at once, ahead of the channel."""
        scheduler = self.scheduler
        if not scheduler.alive:
            raise ChannelClosedError("the connection was closed")
        self.grant = None
        scheduler.emit(events.MemoryCalled(self.peer, call))
        scheduler.turn()
        if isinstance(call, ReserveSegment) and not self.grant.refusal:
            scheduler.add_segment(self.grant.segment, call.size_bytes)
        return self.grant

    def _to_process(self, frame):
        if self.process.alive:
            self.process.receive(frame)

    def _to_scheduler(self, frame):
        self.scheduler.emit(events.Received(self.peer, frame))

    def _exited(self, how):
        del self.scheduler.connections[self.peer]
        self.scheduler.emit(events.Exited(self.peer, how))


class Scheduler:
    """Gives the core its events, and carries out its effects in the simulated world."""

    def __init__(self, world):
        self.timeline = world.timeline
        self.core = Core(world.limits, world.policy, world.store.open())
        self.alive = True
        self.exit_ns = None  # Set when the core asks to exit, but not when it is killed.
        self.connections = {}
        self.segments = {}
        self.unanswered = {}  # Operators' commands, by peer.
        self._world = world
        self._peers = count(-1, -1)
        self._saved = 0  # The ticket of the latest history that was saved.
        self._turn_ns = NEVER
        self._turn_at(self.timeline.now_ns)

    def accept(self, session):
        peer = next(self._peers)
        self.connections[peer] = Connection(self, peer, session)
        self.emit(events.FrontendJoined(peer))
        return self.connections[peer]

    def ask(self, command, on_answer=lambda answer: None):
        peer = next(self._peers)
        self.unanswered[peer] = on_answer
        self.emit(events.Received(peer, Frame([Ask(1, command)], [])))

    def emit(self, event):
        if self.alive:
            self.core.handle(event, self.timeline.now_ns)
            # A moment later, so that some turns have several events.
            self._turn_at(self.timeline.now_ns + self.timeline.duration(US, 200 * US))

    def turn(self):
        """Advance the core, carry out its effects, and schedule its next turn."""
        for effect in self.core.advance(self.timeline.now_ns):
            self._perform(effect)
        if self.exit_ns is not None:
            self.die()
        self._turn_at(self.core.next_deadline_ns())

    def die(self):
        if self.alive:
            self.alive = False
            for connection in self.connections.values():
                connection.inbound.end()

    def add_segment(self, segment, size_bytes):
        self.segments[segment] = bytearray(size_bytes)
        used_bytes = sum(map(len, self.segments.values()))
        require(used_bytes <= self._world.limits.shm_budget_bytes, "the budget was exceeded")

    def _turn_at(self, time_ns):
        if time_ns < self._turn_ns:
            self._turn_ns = time_ns
            self.timeline.at(time_ns, self._wake, time_ns)

    def _wake(self, time_ns):
        if self.alive and time_ns == self._turn_ns:
            self._turn_ns = NEVER
            self.turn()

    def _deliver_from_store(self, event):
        if self.alive:
            self._world.store.delivered(event)
            self.emit(event)

    def _save(self, save):
        if self.alive and save.ticket > self._saved:
            self._saved, self._world.store.history = save.ticket, save.history
            self.emit(events.HistorySaved(save.ticket))

    def _perform(self, effect):
        world, timeline = self._world, self.timeline
        match effect:
            case events.Send(peer, frame) if peer in self.connections:
                self.connections[peer].inbound.send(frame)
            case events.Send(peer, Frame([Answer() as answer])):
                require(peer in self.unanswered, "a command was answered twice")
                self.unanswered.pop(peer)(answer.result)
            case events.Granted(peer, grant):
                self.connections[peer].grant = grant
            case events.CloseSegment(segment):
                del self.segments[segment]
            case events.Spawn(peer):
                worker = world.new_worker()
                self.connections[peer] = Connection(self, peer, worker)
                worker.start(self.connections[peer])
            case events.Kill(peer) if peer in self.connections:
                self.connections[peer].process.kill()
            case events.Scan():
                scanned = world.store.scan(world.repository.scan(effect))
                timeline.after(
                    timeline.duration(100 * US, 50 * MS), self._deliver_from_store, scanned
                )
            case events.TakeSnapshot(ticket, draft):
                ready = events.SnapshotReady(ticket, world.store.snapshot(draft))
                timeline.after(
                    timeline.duration(100 * US, 100 * MS), self._deliver_from_store, ready
                )
            case events.OpenRelease(ticket, name, release):
                ready = events.SnapshotReady(ticket, world.store.reopen(name, release))
                timeline.after(
                    timeline.duration(100 * US, 20 * MS), self._deliver_from_store, ready
                )
            case events.Retain():
                world.store.retain(effect)
            case events.SaveHistory():
                timeline.after(timeline.duration(100 * US, 20 * MS), self._save, effect)
            case events.StopFrontends():
                world.stop_frontends(lambda: self.emit(events.FrontendsStopped()))
            case events.WriteLog(_, text):
                world.note(text)
            case events.Exit():
                self.exit_ns = timeline.now_ns
