"""The scheduler's main loop: feed the core what happened, and do what it decides."""

import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from shoal.config.server.settings import Settings
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.environment_folder import clearing_environments
from shoal.ipc.reports.models import Change, Outcome
from shoal.ipc.runtime import runtime_folder
from shoal.ipc.shm.names import remove_stray_names
from shoal.linux.heap import share_one_heap
from shoal.linux.systemd import take_notifier
from shoal.log import logs
from shoal.log.settings import LogSettings
from shoal.scheduler.core import events
from shoal.scheduler.core.core import Core
from shoal.scheduler.core.events import Effect, Event
from shoal.scheduler.shell.agent_port import AgentPort, bind_agent_port
from shoal.scheduler.shell.checkup import Checkup
from shoal.scheduler.shell.children import Child, Children
from shoal.scheduler.shell.gunicorn import GunicornChild
from shoal.scheduler.shell.home import Home, occupy
from shoal.scheduler.shell.output import Outputs
from shoal.scheduler.shell.peers import Peers
from shoal.scheduler.shell.pinning import pinned_to
from shoal.scheduler.shell.reactor import Reactor
from shoal.scheduler.shell.releases import Releases
from shoal.scheduler.shell.scanner import Scanner
from shoal.scheduler.shell.service import Service
from shoal.scheduler.shell.sizing import busy_poll_ns, limits_for, policy_for
from shoal.scheduler.shell.stacks import Stacks
from shoal.scheduler.shell.thread_variables import thread_variables
from shoal.scheduler.store.store import ReleaseStore

logger = logging.getLogger(__name__)

Announce = Callable[[list[Outcome], bool], None]  # The second says whether the server goes on.


def run_scheduler(
    settings: Settings,
    listeners: dict[str, socket.socket],
    announce: Announce,
    max_instances: int | None = None,
) -> int:
    """Serve until stopped, with frontends on `listeners` if any. Returns the exit status."""
    limits, policy = limits_for(settings, max_instances), policy_for(settings)
    folder = runtime_folder(settings)
    # Children must not work out the default again, for it changes when the user logs out.
    settings = replace(settings, runtime_dir=str(folder.absolute()))
    share_one_heap()
    remove_stray_names()
    with (
        occupy(folder) as home,
        clearing_environments(settings),
        closing(ReleaseStore(settings, folder)) as store,
    ):
        logger.info("keeping releases in %s", store.folder.path)
        core = Core(limits, policy, store.history, LogSettings.of(settings))
        return _Shell(settings, core, home, store, listeners, announce).run()


class _Shell:
    def __init__(
        self,
        settings: Settings,
        core: Core,
        home: Home,
        store: ReleaseStore,
        listeners: dict[str, socket.socket],
        announce: Announce,
    ) -> None:
        self._settings = settings
        self._core = core
        self._announce = announce
        self._running = True
        self._stopping = False
        self._status = 0
        self._reactor = reactor = Reactor(busy_poll_ns(settings))
        self._service = Service(take_notifier(), settings, reactor, core.condition)
        if core.agent is not None:
            AgentPort(bind_agent_port(settings), reactor, core.agent.reply)
        self._children = Children(settings)
        self._outputs = Outputs(reactor)
        self._peers = Peers(reactor, core.handle)
        self._stacks = Stacks(reactor)
        self._releases = Releases(store, reactor.post, self._peers.emit)
        self._scanner = Scanner(settings, store, home.uploads, self._releases.deliver)
        self._peers.listen(home.listeners)
        Checkup(home, self._peers, reactor, core.unused_budget_bytes)
        reactor.on_resume = lambda stalled_ns: self._peers.emit(events.Resumed(stalled_ns))
        self._gunicorn = None
        if listeners:
            self._gunicorn = GunicornChild(listeners, self._children, reactor, self._fail)
        reactor.on_signal(signal.SIGHUP, partial(self._peers.emit, events.ReloadSignalled()))
        reactor.on_signal(signal.SIGTERM, partial(self._stop, drain=True))
        reactor.on_signal(signal.SIGINT, partial(self._stop, drain=False))
        reactor.on_signal(signal.SIGCHLD, self._child_ended)

    def run(self) -> int:
        core, reactor, connections = self._core, self._reactor, self._peers.connections
        try:
            if self._gunicorn is not None:
                self._gunicorn.start()
            while self._running:
                reactor.turn(core.next_deadline_ns(), may_poll=core.lightly_loaded)
                for effect in core.advance(reactor.now_ns):
                    if not isinstance(effect, events.Send):
                        self._perform(effect)
                    elif connection := connections.get(effect.peer):
                        connection.send(effect.frame)
        finally:
            self._children.kill_all()
            self._outputs.close_all()
            self._releases.close()
            remove_stray_names()
        return self._status

    def _emit_later(self, event: Event) -> None:
        self._reactor.post(partial(self._peers.emit, event))

    def _perform(self, effect: Effect) -> None:
        assert not isinstance(effect, events.Send)
        match effect:
            case events.Granted(peer, grant):
                if process := self._peers.process(peer):
                    process.grant(grant)
            case events.CloseSegment(segment):
                self._peers.close_segment(segment)
            case events.Spawn():
                self._spawn("shoal.workers", effect)
            case events.SpawnMonitor(peer):
                self._spawn("shoal.workers.gpu_monitor", events.Spawn(peer, "monitor"))
            case events.Kill(peer, dump_stack):
                if process := self._peers.process(peer):
                    process.kill(dump_stack)
            case events.Audit(action, outcome, fields, asker):
                logs.audit(action, self._client_name(asker), outcome, fields)
            case events.LogStack(peer):
                if process := self._peers.process(peer):
                    self._stacks.request(peer, process.signal_for_stack)
            case events.Scan():
                self._scanner.start(effect)
            case events.TakeSnapshot():
                self._releases.take_snapshot(effect)
            case events.OpenRelease():
                self._releases.open_release(effect)
            case events.Retain():
                self._releases.retain(effect)
            case events.SaveHistory():
                self._releases.save_history(effect)
            case events.RemoveUpload(directory):
                self._scanner.remove_upload(directory)
            case events.WriteLog(level, text, subject):
                logger.log(level, "%s", text, extra={logs.SUBJECT: subject})
            case events.ApplyLogging(change):
                logs.change_logging(change)
                self._children.change_logging(change)
            case events.FillInPids(instances):
                for instance in instances:
                    if process := self._peers.process(instance.worker):
                        instance.pid = process.pid
            case events.Started():
                self._started(effect)
            case events.Reloading(under_way):
                self._service.reloading(under_way)
            case events.StopFrontends():
                stopped = partial(self._emit_later, events.FrontendsStopped())
                if self._gunicorn is None:
                    stopped()
                else:
                    self._gunicorn.stop(stopped)
            case events.Exit():
                self._running = False
            case _:
                assert_never(effect)

    def _client_name(self, peer: events.Peer | None) -> str:
        if peer is None:
            return "signal"
        kind = "worker" if peer > 0 else "command"
        connection = self._peers.connections.get(peer)
        return f"{kind}:{connection.pid}" if connection else kind

    def _spawn(self, module: str, spawn: events.Spawn) -> None:
        peer, label = spawn.peer, spawn.label
        ours = child = None
        try:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs, self._stacks.open(peer, label, spawn.subject) as stacks:
                sockets = {"scheduler": theirs.fileno(), "stacks": stacks.fileno()}
                sockets["log"] = logs.log_descriptor()
                output = self._outputs.open(peer, label, spawn.subject)
                arguments = [ascii(label)[1:-1]]  # To be seen in `ps` and in the log.
                digest = self._releases.environment_digest(spawn.environment)
                with pinned_to(spawn.cores):
                    child = self._children.spawn(
                        module,
                        sockets,
                        arguments,
                        spawn.environment,
                        spawn.devices,
                        output,
                        digest,
                        thread_variables(spawn, os.environ),
                    )
                self._outputs.started(peer, child.process.pid)
                reap = partial(self._reap, peer, child)
                self._peers.add_worker(peer, ours, child.process.pid, reap)
        except (OSError, ChannelClosedError) as error:
            if ours is not None:
                ours.close()
            if child is not None:
                self._children.reap(child)
            self._outputs.close(peer)
            self._emit_later(events.Exited(peer, f"could not be started ({error})"))

    def _reap(self, peer: events.Peer, child: Child) -> str:
        how = self._children.reap(child)
        self._outputs.close(peer)  # So its last words come before the news of its end.
        return how

    def _started(self, started: events.Started) -> None:
        if self._stopping:
            return
        failed = any(outcome.change is Change.FAILED for outcome in started.outcomes)
        going_on = not started.error and not (failed and self._settings.exit_on_error)
        self._announce(started.outcomes, going_on)
        if not going_on:
            advice = "a model failed to load; --exit-on-error=false serves the others all the same"
            logger.error("%s", started.error or advice)
            reasons = (one.reason for one in started.outcomes if one.change is Change.FAILED)
            self._service.failed(started.error or next(reasons))
            self._fail()
        self._service.started()
        gc.freeze()  # What start-up made is here to stay, and need not be traversed again.

    def _child_ended(self) -> None:
        self._children.reap_orphans()

    def _stop(self, drain: bool) -> None:
        self._stopping = True
        self._service.stopping()
        self._peers.emit(events.StopSignalled(drain))

    def _fail(self) -> None:
        self._status = 1
        self._reactor.post(partial(self._stop, drain=False))
