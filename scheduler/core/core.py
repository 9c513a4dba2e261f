"""The core's one entrance: routes each event to the part that it concerns."""

from collections.abc import Callable
from typing import Final, assert_never

from msgspec.structs import replace

from shoal.errors import ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import (
    Answer,
    Ask,
    ChangeLogging,
    ChangeReply,
    CheckReady,
    CommandReply,
    EmptyReply,
    GetGpus,
    GetHistory,
    GetIndex,
    GetMetrics,
    GetRollout,
    GetStatistics,
    GetStatus,
    GpusReply,
    HistoryReply,
    IndexReply,
    LoadModel,
    LoadModels,
    LoggingReply,
    MetricsReply,
    RegisterRegion,
    Reload,
    Rollback,
    RolloutReply,
    SetDraining,
    SetTracing,
    StartRollout,
    StatisticsReply,
    StatusReply,
    UnloadModel,
    UnregisterRegion,
)
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.memory import OpenSegment, ReserveSegment, RetireSegment
from shoal.ipc.reports.history import History
from shoal.ipc.reports.models import Change, IndexEntry, Outcome, Statistics
from shoal.ipc.reports.rollouts import RolloutReport
from shoal.scheduler.core import events
from shoal.scheduler.core.agenda import SECOND_NS
from shoal.scheduler.core.agent import Agent
from shoal.scheduler.core.audit import describe_change, describe_outcome
from shoal.scheduler.core.catalog import Catalog
from shoal.scheduler.core.census import describe_instances
from shoal.scheduler.core.clients import Frontend
from shoal.scheduler.core.clock_lag import ClockLag
from shoal.scheduler.core.condition import Condition, describe_condition
from shoal.scheduler.core.control import Control
from shoal.scheduler.core.deadlocks import Deadlocks
from shoal.scheduler.core.events import Effect, Event, Peer
from shoal.scheduler.core.generation import Generation
from shoal.scheduler.core.instance import Instance
from shoal.scheduler.core.limits import ControlPolicy, Limits
from shoal.scheduler.core.log_control import LogControl
from shoal.scheduler.core.overview import describe_server
from shoal.scheduler.core.polling import Poller
from shoal.scheduler.core.readiness import ReadinessCheck
from shoal.scheduler.core.regions import RegionList
from shoal.scheduler.core.releases.commands import ReleaseCommands
from shoal.scheduler.core.scrapes import Scrapes
from shoal.scheduler.core.services import Services
from shoal.scheduler.core.shutdown import Shutdown
from shoal.scheduler.core.trace_settings import TraceSettings
from shoal.scheduler.core.vitals import Vitals

_LOGGED_STALL_NS: Final = 2 * SECOND_NS


class Core:
    """Give it a turn's events with `handle`, then call `advance` and carry out what it returns.

    Batches form in `advance`, so that requests that arrive together can run together. Only a small
    one that comes alone, to an idle instance, goes at once.
    """

    def __init__(
        self, limits: Limits, policy: ControlPolicy, history: History | None = None
    ) -> None:
        self.services = services = Services(limits)
        self._catalog = Catalog(services, policy.strict_readiness)
        self._control = Control(policy, services, self._catalog, history or {})
        self._releases = ReleaseCommands(self._control, services)
        self._shutdown = Shutdown(self._control, self._catalog, services)
        self._lag = ClockLag()
        self._vitals = Vitals(services, self._catalog)
        self.agent = Agent(services, self._catalog, self._vitals) if policy.agent else None
        self.logging = LogControl(services, self._catalog)
        self._tracing = TraceSettings(services, self._catalog)
        self._regions = RegionList(self._catalog)
        self._scrapes = Scrapes(services)
        services.on_ask = self._ask
        services.on_call = Deadlocks(services).watch
        poller = Poller(policy.poll_interval_ns, self._control, services)
        self._control.start(poller.start if policy.mode == "poll" else lambda result: None)

    def handle(self, event: Event, now_ns: int) -> None:
        services = self.services
        services.agenda.now_ns = now_ns
        if isinstance(event, events.Received):
            self._received(event.peer, event.frame)
            return
        match event:
            case events.FrontendJoined(peer):
                services.peers[peer] = Frontend(
                    peer, services, self._catalog, self._tracing, self._lag
                )
            case events.MemoryCalled(peer, ReserveSegment(size_bytes)):
                for_inputs = isinstance(services.peers[peer], Frontend)
                services.segments.reserve(peer, size_bytes, for_inputs)
            case events.MemoryCalled(peer, OpenSegment(segment)):
                services.segments.open(peer, segment)
            case events.MemoryCalled(peer, call):
                assert isinstance(call, RetireSegment)
                services.segments.close(call.segment)
            case events.Exited(peer, how):
                self._scrapes.count_exit(services.peers[peer], event.cpu_ns)
                services.peers.pop(peer).exited(how)
                services.cache.peer_exited(peer, services.segments.owned_by(peer))
                services.ledger.peer_exited(peer)
            case events.Scanned():
                self._control.scans.scanned(event)
                self._control.retention.received(event.upload_directory)
            case events.SnapshotProgress():
                self._control.staging.snapshots.progress(event)
            case events.SnapshotReady():
                self._control.staging.snapshots.ready(event)
                self._control.retention.received()
            case events.HistorySaved():
                self._control.history.saved(event)
            case events.StoreCollected(releases):
                self._control.retention.stored = releases
            case events.CheckedUp():
                self._vitals.checked_up(event)
            case events.Resumed(stalled_ns):
                self._resumed(now_ns, stalled_ns)
            case events.ReloadSignalled():
                services.outbox.info("reloading the repository")
                services.outbox.do(events.Audit("reload", "started", {}, None))
                self._control.reload((), self._scrapes.counting_reload(self._log_reload))
            case events.StopSignalled(drain):
                self._shutdown.signalled(drain)
            case events.FrontendsStopped():
                self._shutdown.frontends_stopped()
            case _:
                assert_never(event)

    def advance(self, now_ns: int) -> list[Effect]:
        self.services.agenda.run(now_ns)
        return self.services.outbox.take(now_ns)

    def next_deadline_ns(self) -> int:
        work_ns = self.services.agenda.next_deadline_ns()
        frees_ns = self.services.outbox.frees_due_ns
        return work_ns if work_ns < frees_ns else frees_ns

    def condition(self) -> Condition:
        return describe_condition(self.services, self._catalog)

    def unused_budget_bytes(self) -> int:
        """Of shared memory."""
        return self.services.limits.shm_budget_bytes - self.services.segments.used_bytes

    def _resumed(self, now_ns: int, stalled_ns: int) -> None:
        services = self.services
        self._lag.add(now_ns, stalled_ns)
        self._vitals.resumed()
        services.limits = replace(services.limits, epoch_ns=services.limits.epoch_ns + stalled_ns)
        if stalled_ns >= _LOGGED_STALL_NS:
            text = f"the scheduler stood still for {stalled_ns / SECOND_NS:.1f} s"
            services.outbox.warning(f"{text}; that time counts towards no deadline")

    def _statistics(self) -> list[Statistics]:
        return [
            replace(one, last_request_ns=self._lag.monotonic_ns(one.last_request_ns))
            if self._lag.total_ns and one.last_request_ns
            else one
            for one in self._control.statistics()
        ]

    def _received(self, peer: Peer, frame: Frame) -> None:
        if frame.released:
            self.services.ledger.acknowledge(peer, frame.released)
        if correspondent := self.services.peers.get(peer):
            correspondent.receive(frame.messages)
        else:  # An operator's command. It holds no memory, so it needs no stand-in.
            for message in frame.messages:
                if isinstance(message, Ask):
                    self._ask(peer, message)

    def _ask(self, peer: Peer, ask: Ask) -> None:
        control = self._control

        from_frontend = isinstance(self.services.peers.get(peer), Frontend)
        audited = None if from_frontend else describe_change(ask.command)

        def audit(outcome: str) -> None:
            if audited is not None:
                self.services.outbox.do(events.Audit(audited[0], outcome, audited[1], peer))

        def send(result: CommandReply | Failure) -> None:
            audit(describe_outcome(result))
            self.services.outbox.send(peer, Answer(ask.id, result))

        def send_outcomes(result: list[Outcome] | Failure) -> None:
            send(result if isinstance(result, Failure) else ChangeReply(result))

        def send_index(result: list[IndexEntry] | Failure) -> None:
            send(result if isinstance(result, Failure) else IndexReply(result))

        def send_rollout(result: RolloutReport | Failure) -> None:
            send(result if isinstance(result, Failure) else RolloutReply(result))

        def send_done(failure: Failure | None = None) -> None:
            send(failure or EmptyReply())

        audit("started")
        match ask.command:
            case GetStatistics():
                send(StatisticsReply(self._statistics()))
            case GetStatus():
                overview = describe_server(self.services, self._catalog, control, self.agent)
                if not self._vitals.responsive_share():
                    overview.unready_reasons.append("no frontend is responding")
                models = [model for _, model in sorted(control.models.items())]
                instances = describe_instances(
                    one for model in models for one in model.generations()
                )
                self.services.outbox.do(events.FillInPids(instances))
                send(StatusReply(self._statistics(), instances, overview))
            case GetMetrics(start):
                send(MetricsReply(self._scrapes.page(start)))
            case GetGpus(restore):
                send(_or_failure(lambda: self._gpus(restore)))
            case GetIndex():
                control.index(send_index)
            case LoadModel():
                asker = self._generation_of(peer)
                control.load(ask.command, send_outcomes, asker.source.name if asker else "")
            case LoadModels(names):
                control.load(LoadModel(names[0]), send_outcomes, others=names[1:])
            case UnloadModel():
                asker = self._generation_of(peer)
                control.unload(ask.command, send_outcomes, asker.source.name if asker else "")
            case CheckReady():
                asker = self._generation_of(peer)
                ReadinessCheck(ask.command, asker, self.services, send_done)
            case Reload(names):
                control.reload(names, self._scrapes.counting_reload(send_outcomes))
            case Rollback():
                self._releases.roll_back(ask.command, send_outcomes)
            case StartRollout():
                self._releases.start_rollout(ask.command, send_rollout)
            case GetHistory(name):
                send(_or_failure(lambda: HistoryReply(self._releases.history(name))))
            case GetRollout(name):
                send(_or_failure(lambda: RolloutReply(self._releases.rollout_of(name))))
            case ChangeLogging(change):
                self.logging.change(change, lambda now: send(LoggingReply(now)))
            case SetTracing():
                self._tracing.answer(ask.command, send)
            case RegisterRegion(region):
                self._regions.register(region, send_done)
            case UnregisterRegion(name):
                self._regions.unregister(name, send_done)
            case SetDraining(draining):
                self.services.outbox.info("draining" if draining else "no longer draining")
                self._catalog.hinder("draining", draining)
                self._catalog.when_seen(send_done)
            case _:
                assert_never(ask.command)

    def _gpus(self, restore: str) -> GpusReply:
        if restore:
            self.services.devices.restore(restore)
        return GpusReply(self.services.devices.report())

    def _generation_of(self, peer: Peer) -> Generation | None:
        """If the peer is a worker."""
        instance = self.services.peers.get(peer)
        if isinstance(instance, Instance):
            return self.services.tables.generations[instance.owner.id]
        return None

    def _log_reload(self, result: list[Outcome] | Failure) -> None:
        if isinstance(result, Failure):
            self.services.outbox.error(f"the reload failed: {result.message}")
            return
        counts = {change: sum(one.change is change for one in result) for change in Change}
        summary = ", ".join(f"{count} {change}" for change, count in counts.items() if count)
        self.services.outbox.info(f"the reload has finished: {summary or 'no models'}")


def _or_failure(answer: Callable[[], CommandReply]) -> CommandReply | Failure:
    try:
        return answer()
    except ShoalError as error:
        return Failure.of(error)
