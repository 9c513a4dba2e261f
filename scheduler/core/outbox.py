"""Collects one turn's effects, with one frame for each peer."""

import logging
from collections import defaultdict
from typing import Final

from shoal.ipc.messages.frame import Frame, Message
from shoal.log.records import NO_SUBJECT, Subject
from shoal.scheduler.core.events import Effect, Peer, Send, WriteLog
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER

# Frees ride along with other messages. One that finds no ride waits this long, which saves
# waking a worker after every batch only to tell it that its outputs were read.
FREE_DELAY_NS: Final = 20 * MILLISECOND_NS


class Outbox:
    def __init__(self) -> None:
        self.frees: defaultdict[Peer, list[int]] = defaultdict(list)  # Blocks, by their owner.
        self.frees_due_ns = NEVER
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
