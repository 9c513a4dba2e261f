"""Collects one turn's effects, with one frame for each peer."""

import logging
from collections import defaultdict
from typing import Final

from shoal.ipc.messages.frame import Frame, Message
from shoal.log.records import NO_SUBJECT, Subject
from shoal.scheduler.core.events import Effect, Peer, Send, WriteLog
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER

# The news that a block is free goes to its owner with the next message. If there is none for this
# long, it is sent by itself. That saves waking a worker after every batch only to tell it that its
# outputs were read.
FREE_DELAY_NS: Final = 20 * MILLISECOND_NS


class Outbox:
    """Where the parts of the core put all that they want done. `Core.advance` empties it."""

    def __init__(self) -> None:
        # The blocks that each owner is yet to be told are free. The ledger appends to these lists
        # directly, which saves a call for every block.
        self.frees: defaultdict[Peer, list[int]] = defaultdict(list)
        self.frees_due_ns = NEVER  # When they must be sent even without a message.
        self._effects: list[Effect] = []
        self._messages: defaultdict[Peer, list[Message]] = defaultdict(list)

    def do(self, effect: Effect) -> None:
        self._effects.append(effect)

    def send(self, peer: Peer, message: Message) -> None:
        self._messages[peer].append(message)

    def info(self, text: str, subject: Subject = NO_SUBJECT) -> None:
        self.do(WriteLog(logging.INFO, text, subject))

    def warning(self, text: str, subject: Subject = NO_SUBJECT) -> None:
        self.do(WriteLog(logging.WARNING, text, subject))

    def error(self, text: str, subject: Subject = NO_SUBJECT) -> None:
        self.do(WriteLog(logging.ERROR, text, subject))

    def take(self, now_ns: int) -> list[Effect]:
        """Remove and return the turn's effects. The messages come after all the other effects."""
        effects, self._effects = self._effects, []
        frees = self.frees
        for peer, messages in self._messages.items():
            effects.append(Send(peer, Frame(messages, frees.pop(peer, []))))
        self._messages.clear()
        if now_ns >= self.frees_due_ns:
            effects += [Send(peer, Frame([], blocks)) for peer, blocks in frees.items()]
            frees.clear()
        if not frees:
            self.frees_due_ns = NEVER
        elif self.frees_due_ns == NEVER:
            self.frees_due_ns = now_ns + FREE_DELAY_NS
        return effects
