"""Decides which large requests may arrive now, so that those which begin can finish.

A message declares its size first. If that much is not free in the frontend's `BufferBudget`, the
message waits: its stream is given no more window, so the client stops sending it. Without this,
many uploads would each get part of the memory, and none would get enough.

The budget counts only bytes that have arrived. What an admitted message has yet to send is
*promised*, which holds back other gRPC messages and nothing else. A client that stalls loses its
promise, and then, if others still do not fit, its call.
"""

import asyncio
from operator import attrgetter
from time import monotonic
from typing import Final, Protocol

from msgspec import Struct

from shoal.errors import Code, ShoalError
from shoal.frontend.buffers import BufferBudget

# An upload has stalled if it takes longer than this over each 64 KiB.
STALLED_UPLOAD_S: Final = 1.0
_PROGRESS_BYTES: Final = 64 << 10
# A quarter of the budget is left for HTTP, for replies, and for messages' first windows.
_ADMITTED_SHARE: Final = 0.75


class Applicant(Protocol):
    """The reader of a large message."""

    def on_admitted(self) -> None: ...

    def refuse_upload(self, error: Exception) -> None: ...


class Ticket(Struct, eq=False):
    """One large message's place in the queue, and then its progress."""

    applicant: Applicant
    missing_bytes: int
    admitted: bool = False
    promised: bool = False
    arrived_bytes: int = 0
    progressed_s: float = 0.0


class Admission:
    """The large messages of one frontend: those that are arriving, and those that wait."""

    def __init__(self, budget: BufferBudget) -> None:
        self.waiting: dict[Ticket, None] = {}  # The oldest first.
        self._budget = budget
        self._arriving: set[Ticket] = set()
        self._promised_bytes = 0
        self._scheduled = False

    def apply(self, applicant: Applicant, missing_bytes: int) -> Ticket:
        """Return a ticket, which must be released. If it is not admitted yet, it is told when."""
        ticket = Ticket(applicant, missing_bytes)
        if not self.waiting and self._shortage_bytes(ticket) <= 0:
            self._admit(ticket)
        else:
            self.waiting[ticket] = None
            self._review_soon()
        return ticket

    def note_arrival(self, ticket: Ticket, size_bytes: int) -> None:
        ticket.missing_bytes -= size_bytes
        ticket.arrived_bytes += size_bytes
        if ticket.promised:
            self._promised_bytes -= size_bytes
        if ticket.arrived_bytes % _PROGRESS_BYTES < size_bytes:
            ticket.progressed_s = monotonic()

    def release(self, ticket: Ticket) -> None:
        self._withdraw_promise(ticket)
        self._arriving.discard(ticket)
        self.waiting.pop(ticket, None)
        if self.waiting:
            self._review_soon()

    def review(self) -> None:
        """Admit the waiting messages that fit now. Call it regularly, to find stalled uploads."""
        self._scheduled = False
        if not self.waiting:
            return
        stalled = self._stalled()
        for ticket in list(self.waiting):
            while stalled and not self._promised_bytes and self._shortage_bytes(ticket) > 0:
                stalled.pop().applicant.refuse_upload(_stalled_error())
                self._budget.count_refusal()
            if self._shortage_bytes(ticket) <= 0 or self._fits_alone(ticket):
                del self.waiting[ticket]
                self._admit(ticket)
                ticket.applicant.on_admitted()
            elif self._promised_bytes:  # Room will come, and this message is next.
                return

    def _stalled(self) -> list[Ticket]:
        """Withdraw the promises of stalled uploads, and return them, the largest last."""
        before_s = monotonic() - STALLED_UPLOAD_S
        stalled = [ticket for ticket in self._arriving if ticket.progressed_s < before_s]
        for ticket in stalled:
            self._withdraw_promise(ticket)
        return sorted(stalled, key=attrgetter("arrived_bytes"))

    def _shortage_bytes(self, ticket: Ticket) -> float:
        wanted_bytes = self._budget.used_bytes + self._promised_bytes + ticket.missing_bytes
        return wanted_bytes - _ADMITTED_SHARE * self._budget.limit_bytes

    def _fits_alone(self, ticket: Ticket) -> bool:
        """A message may use the last quarter of the budget too, if no other is arriving."""
        return not self._promised_bytes and self._budget.make_room(ticket.missing_bytes)

    def _admit(self, ticket: Ticket) -> None:
        ticket.admitted = ticket.promised = True
        ticket.progressed_s = monotonic()
        self._promised_bytes += ticket.missing_bytes
        self._arriving.add(ticket)

    def _withdraw_promise(self, ticket: Ticket) -> None:
        if ticket.promised:
            ticket.promised = False
            self._promised_bytes -= ticket.missing_bytes

    def _review_soon(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self.review)


def _stalled_error() -> ShoalError:
    message = "the request stopped arriving, and others need its memory (--max-buffered-bytes)"
    return ShoalError(message, Code.UNAVAILABLE)
