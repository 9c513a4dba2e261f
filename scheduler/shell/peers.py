"""The connections to workers, frontends and operators, and the descriptors of their segments."""

import logging
import os
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Final

import psutil

from shoal.ipc.channel import Channel, ChannelClosedError
from shoal.ipc.lifeline import STACK_DUMP_SIGNAL
from shoal.ipc.memory_socket import offer_channel, receive_packet, send_packet
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.memory import ReserveSegment, SegmentGrant
from shoal.ipc.runtime import FRONTEND_SOCKET, peer_of
from shoal.ipc.shm.names import remove_stray_names
from shoal.linux.syscalls import pidfd_open, pidfd_send_signal
from shoal.scheduler.core.events import Event, Exited, FrontendJoined, MemoryCalled, Peer, Received
from shoal.scheduler.shell.reactor import Reactor

logger = logging.getLogger(__name__)

EXIT_GRACE_S: Final = 2.0  # Between closing its socket and being killed for not exiting.
_STACK_DUMP_S: Final = 0.2

Handle = Callable[[Event, int], None]  # Takes an event and the time.


class Connection:
    """A channel to a peer that holds no memory."""

    def __init__(self, peer: Peer, channel: Channel, pid: int, peers: "Peers") -> None:
        self.peer = peer
        self.pid = pid
        self._peers = peers
        self._reactor = peers.reactor
        self._channel: Channel | None = channel
        self._backed_up = False
        self._reactor.watch(channel.reading, self._on_readable)

    def send(self, frame: Frame) -> None:
        if (channel := self._channel) is None:
            return
        try:
            if not channel.send(frame) and not self._backed_up:
                self._backed_up = True
                self._reactor.watch(channel.writing, self._on_writable, writing=True)
        except ChannelClosedError:
            self._reactor.post(self._disconnect)  # Not now: effects must not cause events.

    def _on_readable(self) -> None:
        assert self._channel is not None
        try:
            for frame in self._channel.receive() or ():
                self._peers.handle(Received(self.peer, frame), self._reactor.now_ns)
        except ChannelClosedError as error:
            logger.debug("peer %d: %s", self.peer, error)
            self._disconnect()

    def _on_writable(self) -> None:
        assert self._channel is not None
        try:
            if self._channel.flush():
                self._backed_up = False
                self._reactor.unwatch(self._channel.writing)
        except ChannelClosedError:
            self._disconnect()

    def _disconnect(self) -> None:
        self._close_channel()
        self._peers.connections.pop(self.peer, None)

    def _close_channel(self) -> None:
        """Deliver what has arrived, and close."""
        channel, self._channel = self._channel, None
        if channel is None:
            return
        with suppress(ChannelClosedError):
            while (frames := channel.receive()) is not None:
                for frame in frames:
                    self._peers.emit(Received(self.peer, frame))
        self._reactor.unwatch(channel.reading)
        if self._backed_up:
            self._reactor.unwatch(channel.writing)
        channel.close()


class Process(Connection):
    """A peer that reads and writes shared memory. Only its confirmed exit ends its holds."""

    def __init__(
        self, peer: Peer, sock: socket.socket, pid: int, reap: Callable[[], str], peers: "Peers"
    ) -> None:
        self._pidfd: int | None = pidfd_open(pid)
        try:
            super().__init__(peer, offer_channel(sock), pid, peers)
        except (ChannelClosedError, OSError):
            os.close(self._pidfd)
            raise
        self._memory: socket.socket | None = sock
        self._reap = reap
        self._offered: int | None = None  # The descriptor that came with a `ReserveSegment`.
        self._reactor.watch(self._pidfd, self._on_exit)
        self._reactor.watch(sock.fileno(), self._on_memory_call)

    def grant(self, grant: SegmentGrant) -> None:
        segments = self._peers.segments
        offered, self._offered = self._offered, None
        if offered is None:
            self._answer(grant, segments.get(grant.segment))
            return
        if grant.refusal:
            os.close(offered)
        else:
            segments[grant.segment] = offered
        self._answer(grant)

    def kill(self, dump_stack: bool = False) -> None:
        if dump_stack:
            self.signal_for_stack()
            self._reactor.call_later(_STACK_DUMP_S, self.kill)
        else:
            self._signal(signal.SIGKILL)

    def signal_for_stack(self) -> None:
        self._signal(STACK_DUMP_SIGNAL)

    def _signal(self, number: int) -> None:
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                pidfd_send_signal(self._pidfd, number)

    def _on_memory_call(self) -> None:
        assert self._memory is not None
        try:
            call, descriptor = receive_packet(self._memory)
        except BlockingIOError:
            return
        except ChannelClosedError:
            self._disconnect()
            return
        assert not isinstance(call, SegmentGrant)
        if isinstance(call, ReserveSegment):
            if descriptor is None:
                self._answer(SegmentGrant(0, "the scheduler has run out of file descriptors"))
                return
            self._offered = descriptor
        self._peers.emit(MemoryCalled(self.peer, call))

    def _answer(self, grant: SegmentGrant, descriptor: int | None = None) -> None:
        if self._memory is not None:
            try:
                send_packet(self._memory, grant, descriptor)
            except ChannelClosedError:
                self._reactor.post(self._disconnect)

    def _disconnect(self) -> None:
        self._close_channel()
        memory, self._memory = self._memory, None
        if memory is not None:
            self._reactor.unwatch(memory.fileno())
            memory.close()
            self._reactor.call_later(EXIT_GRACE_S, self.kill)

    def _on_exit(self) -> None:
        self._disconnect()
        assert self._pidfd is not None
        self._reactor.unwatch(self._pidfd)
        os.close(self._pidfd)
        self._pidfd = None
        if self._offered is not None:
            os.close(self._offered)
        del self._peers.connections[self.peer]
        cpu_ns = _cpu_ns(self.pid)  # Until it is reaped, the kernel still knows.
        self._peers.emit(Exited(self.peer, self._reap(), cpu_ns))
        remove_stray_names()


def _cpu_ns(pid: int) -> int:
    try:
        times = psutil.Process(pid).cpu_times()
    except (psutil.Error, OSError):
        return 0
    return round((times.user + times.system) * 1e9)


class Peers:
    def __init__(self, reactor: Reactor, handle: Handle) -> None:
        self.reactor = reactor
        self.handle = handle
        self.connections: dict[Peer, Connection] = {}
        self.segments: dict[int, int] = {}  # Kept open, never mapped: a block outlives its writer.
        self._ids = count(-1, -1)
        self._listeners: dict[socket.socket, bool] = {}  # Whether each is being watched.

    def emit(self, event: Event) -> None:
        self.handle(event, self.reactor.now_ns)

    def process(self, peer: Peer) -> Process | None:
        connection = self.connections.get(peer)
        return connection if isinstance(connection, Process) else None

    def add_worker(
        self, peer: Peer, sock: socket.socket, pid: int, reap: Callable[[], str]
    ) -> None:
        self.connections[peer] = Process(peer, sock, pid, reap, self)

    def listen(self, listeners: Mapping[str, socket.socket]) -> None:
        """Accept connections on the sockets of the runtime folder, which are given by name."""
        for name, listener in listeners.items():
            add = self._add_frontend if name == FRONTEND_SOCKET else self._add_operator
            self._listen(listener, add)

    def stop_listening(self) -> None:
        while self._listeners:
            listener, is_watched = self._listeners.popitem()
            if is_watched:
                self.reactor.unwatch(listener.fileno())

    def close_segment(self, segment: int) -> None:
        if segment in self.segments:  # Unless its owner died before hearing of the grant.
            os.close(self.segments.pop(segment))

    def _add_frontend(self, peer: Peer, sock: socket.socket, pid: int) -> None:
        self.connections[peer] = Process(peer, sock, pid, lambda: "exited", self)
        self.emit(FrontendJoined(peer))

    def _add_operator(self, peer: Peer, sock: socket.socket, pid: int) -> None:
        self.connections[peer] = Connection(peer, offer_channel(sock), pid, self)
        sock.close()

    def _listen(
        self, listener: socket.socket, add: Callable[[Peer, socket.socket, int], None]
    ) -> None:
        def watch() -> None:
            if listener in self._listeners:
                self._listeners[listener] = True
                self.reactor.watch(listener.fileno(), accept)

        def accept() -> None:
            try:
                sock, _ = listener.accept()
            except OSError as error:
                logger.error("cannot accept a connection: %s", error)
                self.reactor.unwatch(listener.fileno())  # Or it would be reported without end.
                self._listeners[listener] = False
                self.reactor.call_later(0.5, watch)
                return
            try:
                pid, uid = peer_of(sock)
                if uid not in (os.geteuid(), 0):
                    raise PermissionError(f"it comes from user {uid}")
                add(next(self._ids), sock, pid)
            except (OSError, ChannelClosedError) as error:
                logger.warning("dropped a connection: %s", error)
                sock.close()

        listener.setblocking(False)
        self._listeners[listener] = False
        watch()
