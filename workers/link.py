"""A worker's connection to the scheduler.

Most models only ever answer batches, and for them the main thread does the reading. The first
that needs to hear from the scheduler at other times, such as to call another model, moves the
reading to a thread of its own.
"""

import os
import select
import socket
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, Final

from shoal.ipc.memory_socket import accept_channel
from shoal.ipc.messages.batches import BatchDone
from shoal.ipc.messages.catalog import Heartbeat
from shoal.ipc.messages.frame import Frame, Message
from shoal.ipc.messages.memory import ForgetSegment, TrimArena
from shoal.ipc.messages.workers import HashSettings, RestartRequested
from shoal.ipc.shm.arena import Arena
from shoal.ipc.shm.segments import SharedMemory

Order = Message | Callable[[], None]  # For the main thread.

_PROMPT_S: Final = 0.25  # A scheduler that takes longer to answer has stood still.


class Link:
    def __init__(self, sock: socket.socket) -> None:
        self._channel = accept_channel(sock)
        # A call for a segment outwaits a stalled scheduler. If that dies, so does this process.
        sock.settimeout(None)
        self.memory = SharedMemory(sock)
        self.arena = Arena(self.memory)
        self.lock = threading.RLock()  # Over the arena, writing, and whatever handlers change.
        self.hashing = HashSettings(b"", frozenset())  # The latest that the scheduler has sent.
        # Asked before every message, for a model whose files could change under it. A reason that
        # it gives is sent in place of that message, and the scheduler then ends this process.
        self.reason_to_resign: Callable[[], str | None] | None = None
        self.batches_ended = 0
        self._unanswered_heartbeats = 0
        self._answered = threading.Condition(self.lock)
        self._handlers: dict[type, Callable[[Any], None]] = {}
        self._orders: SimpleQueue[list[Order]] = SimpleQueue()
        self._listening = self._main_is_reading = self._has_listener = False
        self._readable = select.poll()
        self._readable.register(self._channel.reading, select.POLLIN)
        self.on(TrimArena, lambda trim: self.arena.trim(trim.urgent))
        self.on(ForgetSegment, lambda forget: self.memory.forget(forget.segment))
        self.on(HashSettings, self._set_hashing)
        self.on(Heartbeat, self._count_heartbeat)
        os.register_at_fork(after_in_child=self._disown)

    def on(self, kind: type, handler: Callable[[Any], None]) -> None:
        """Handle these messages on whichever thread reads them, with the lock held."""
        self._handlers[kind] = handler

    def send(self, message: Message) -> None:
        with self.lock:
            self.batches_ended += type(message) is BatchDone
            if self.reason_to_resign is None or not self._resign_if_due():
                self._channel.send(Frame([message], []))

    def send_together(self, messages: list[Message]) -> None:
        with self.lock:
            self.batches_ended += type(messages[-1]) is BatchDone
            if self.reason_to_resign is None or not self._resign_if_due():
                self._channel.send(Frame(messages, []))

    def release(self, blocks: Sequence[int]) -> None:
        with self.lock:
            self._channel.send(Frame([], list(blocks)))

    def post(self, chore: Callable[[], None]) -> None:
        """Have the main thread do it between batches. Takes no lock, so `__del__` may call it."""
        self._orders.put([chore])

    def orders(self) -> list[Order]:
        """For the main thread: wait until something arrives, and return what is for it."""
        # This and `listen` each raise their own flag before reading the other's, so that at least
        # one of them sees both, and two threads never read at once.
        self._main_is_reading = True
        orders = self._read() if not self._listening and self._orders.empty() else None
        self._main_is_reading = False
        if self._listening:
            self._start_listener()
        return self._orders.get() if orders is None else orders

    def catch_up(self) -> None:
        """Handle what has arrived, without waiting. Not while the main thread is reading."""
        with self.lock:  # So that no listener starts meanwhile.
            while not self._has_listener and self._readable.poll(0):
                if orders := self._read():
                    self._orders.put(orders)

    def listen(self) -> None:
        """From now on, handle messages as they come, whatever the main thread is doing."""
        self._listening = True
        if not self._main_is_reading:
            self._start_listener()

    def outwait_stall(self) -> bool:
        """Wait until the scheduler answers, without the lock. True if it was standing still."""
        self.listen()
        with self._answered:
            self._unanswered_heartbeats += 1
            self.send(Heartbeat())
            if self._answered.wait_for(lambda: not self._unanswered_heartbeats, _PROMPT_S):
                return False
            return self._answered.wait_for(lambda: not self._unanswered_heartbeats)

    def _count_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._unanswered_heartbeats -= 1
        self._answered.notify_all()

    def _resign_if_due(self) -> bool:
        assert self.reason_to_resign is not None
        if (reason := self.reason_to_resign()) is None:
            return False
        self.reason_to_resign = lambda: reason  # Even if the file comes back.
        self._channel.send(Frame([RestartRequested(reason)], []))
        return True

    def _set_hashing(self, hashing: HashSettings) -> None:
        self.hashing = hashing

    def _disown(self) -> None:
        """A model's fork that returns from `execute` must not answer, or write to the arena."""
        self.lock = threading.RLock()  # Another thread may have held it.
        self._channel.close()
        self.memory.close()
        self.arena.disown()

    def _start_listener(self) -> None:
        if self._has_listener:
            return
        with self.lock:
            if self._has_listener:
                return
            self.catch_up()  # The caller may be about to ask what has already been said.
            threading.Thread(target=self._keep_reading, name="shoal listener", daemon=True).start()
            self._has_listener = True

    def _keep_reading(self) -> None:
        try:
            while True:
                if orders := self._read():
                    self._orders.put(orders)
        except Exception as error:
            self.post(_raiser(error))

    def _read(self) -> list[Order]:
        orders: list[Order] = []
        for frame in self._channel.receive() or ():
            with self.lock:
                for block in frame.released:
                    self.arena.free(block)
                for message in frame.messages:
                    if handler := self._handlers.get(type(message)):
                        handler(message)
                    else:
                        orders.append(message)
        return orders


def _raiser(error: Exception) -> Callable[[], None]:
    def fail() -> None:
        raise error

    return fail
