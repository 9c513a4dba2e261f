"""Decides which large requests may arrive now, so that those which begin can finish.

A message declares its size first. If that much is not free in the frontend's `BufferBudget`, the
message waits: its stream is given no more window, so the client stops sending it. Without this,
many uploads would each get part of the memory, and none would get enough. Connections take turns,
so one client's long queue delays another's message by only one of its own.

The budget counts only bytes that have arrived. What an admitted message has yet to send is
*promised*, which holds back other gRPC messages and nothing else. A client that stalls loses its
promise, and then, if others still do not fit, its call.
"""

import asyncio
from itertools import chain
from operator import attrgetter
from typing import Final, Protocol

from msgspec import Struct

from shoal.errors import Code, ShoalError
from shoal.frontend.buffers import BufferBudget

# An upload has stalled if it takes longer than this over 64 KiB, or over as much as it must send in
# that time to finish within --http-read-timeout-secs.
STALLED_UPLOAD_S: Final = 1.0
_PROGRESS_BYTES: Final = 64 << 10
# A quarter of the budget is left for HTTP, for replies, and for messages' first windows.
_ADMITTED_SHARE: Final = 0.75
_WAITING_SHARE: Final = 0.25  # The most that the first windows of waiting messages may take.
_STALLED: Final = "the request stopped arriving, and others need its memory (--max-buffered-bytes)"
_CROWDED: Final = "too many large requests are waiting for memory (--max-buffered-bytes)"


class Applicant(Protocol):
    """The reader of a large message."""

    def on_admitted(self) -> None: ...

    def refuse_upload(self, error: Exception) -> None:
        """Fail the call, and release its ticket."""


class Ticket(Struct, eq=False):
    """One large message's place in the queue, and then its progress."""

    applicant: Applicant
    connection: object
    size_bytes: int
    arrived_bytes: int  # The budget has been charged for these.
    admitted: bool = False
    promised: bool = False
    progressed_bytes: int = 0  # What had arrived when it was last seen to make progress.
    still_s: float = 0.0  # How long ago that was.

    @property
    def missing_bytes(self) -> int:
        return self.size_bytes - self.arrived_bytes


class Admission:
    """The large messages of one frontend: those that are arriving, and those that wait."""

    def __init__(self, budget: BufferBudget, read_timeout_s: float) -> None:
        self.promised_bytes = 0
        self.waiting_bytes = 0  # What has arrived of the messages that wait.
        self._budget = budget
        self._read_timeout_s = read_timeout_s
        # Each connection's queue, the oldest first. It is the first connection's turn.
        self._waiting: dict[object, dict[Ticket, None]] = {}
        self._arriving: set[Ticket] = set()
        self._stalled: dict[Ticket, None] = {}  # Those of `_arriving`, the largest last.
        self._scheduled = False

    def apply(
        self, applicant: Applicant, connection: object, size_bytes: int, arrived_bytes: int
    ) -> Ticket:
        """Return a ticket, which must be released. If it is not admitted yet, it is told when."""
        ticket = Ticket(applicant, connection, size_bytes, arrived_bytes)
        if not self._waiting and self._shortage_bytes(ticket) <= 0:
            self._admit(ticket)
        else:
            self._waiting.setdefault(connection, {})[ticket] = None
            self.waiting_bytes += arrived_bytes
            self._review_soon()
        return ticket

    def count_waiting(self, connection: object) -> int:
        return len(self._waiting.get(connection, ()))

    def note_arrival(self, ticket: Ticket, arrived_bytes: int) -> None:
        """Record how much of a message has arrived in all."""
        new_bytes, ticket.arrived_bytes = arrived_bytes - ticket.arrived_bytes, arrived_bytes
        if ticket.promised:
            self.promised_bytes -= new_bytes
        elif not ticket.admitted:
            self.waiting_bytes += new_bytes
            self._review_soon()

    def release(self, ticket: Ticket) -> None:
        if ticket.admitted:
            self._arriving.remove(ticket)
            if ticket.promised:
                self.promised_bytes -= ticket.size_bytes - ticket.arrived_bytes
            else:
                self._stalled.pop(ticket, None)
        else:
            self._leave_queue(ticket)
        if self._waiting:
            self._review_soon()

    def check_progress(self, period_s: float) -> None:
        """Find the stalled uploads, and admit what fits now. Call it every `period_s`.

        Time is counted in these calls, so a pause of this process makes no client look stalled.
        """
        for ticket in self._arriving:
            due_bytes = ticket.size_bytes * STALLED_UPLOAD_S / self._read_timeout_s
            ticket.still_s += period_s
            if ticket.arrived_bytes - ticket.progressed_bytes >= max(due_bytes, _PROGRESS_BYTES):
                ticket.progressed_bytes, ticket.still_s = ticket.arrived_bytes, 0.0
            ticket.promised = ticket.still_s <= STALLED_UPLOAD_S
        self.promised_bytes = sum(one.missing_bytes for one in self._arriving if one.promised)
        stalled = (one for one in self._arriving if not one.promised)
        self._stalled = dict.fromkeys(sorted(stalled, key=attrgetter("arrived_bytes")))
        self._review()

    def _review(self) -> None:
        self._scheduled = False
        while self.waiting_bytes > _WAITING_SHARE * self._budget.limit_bytes:
            longest = max(self._waiting.values(), key=len)
            self._refuse(next(reversed(longest)), _CROWDED)
        while self._waiting and (ticket := self._choose()) is not None:
            self._leave_queue(ticket)
            if queue := self._waiting.pop(ticket.connection, None):
                self._waiting[ticket.connection] = queue  # Its next turn comes after all others'.
            self._admit(ticket)
            ticket.applicant.on_admitted()

    def _choose(self) -> Ticket | None:
        """Return the waiting message to admit now, or else begin to make room for the first."""
        tickets = chain.from_iterable(self._waiting.values())
        first = next(tickets)
        if (shortage_bytes := self._shortage_bytes(first)) <= 0:
            return first
        stalled = next(reversed(self._stalled), None)
        if stalled and (stalled.arrived_bytes >= shortage_bytes or not self.promised_bytes):
            self._refuse(stalled, _STALLED)  # Its release brings another review, in the next turn.
            return None
        if self.promised_bytes:  # Room will come, and this message is next.
            return None
        # No other is arriving, so a message may use the last quarter of the budget too.
        self._budget.drop_stalled(first.missing_bytes)
        free_bytes = self._budget.limit_bytes - self._budget.used_bytes
        return next((t for t in chain([first], tickets) if t.missing_bytes <= free_bytes), None)

    def _shortage_bytes(self, ticket: Ticket) -> float:
        budget, missing_bytes = self._budget, ticket.size_bytes - ticket.arrived_bytes
        wanted_bytes = budget.used_bytes + self.promised_bytes + missing_bytes
        return wanted_bytes - _ADMITTED_SHARE * budget.limit_bytes

    def _admit(self, ticket: Ticket) -> None:
        ticket.admitted = ticket.promised = True
        ticket.progressed_bytes = ticket.arrived_bytes
        self.promised_bytes += ticket.size_bytes - ticket.arrived_bytes
        self._arriving.add(ticket)

    def _refuse(self, ticket: Ticket, reason: str) -> None:
        self._budget.count_refusal()
        ticket.applicant.refuse_upload(ShoalError(reason, Code.UNAVAILABLE))

    def _leave_queue(self, ticket: Ticket) -> None:
        self.waiting_bytes -= ticket.arrived_bytes
        queue = self._waiting[ticket.connection]
        del queue[ticket]
        if not queue:
            del self._waiting[ticket.connection]

    def _review_soon(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._review)
