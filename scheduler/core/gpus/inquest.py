"""Finds out whose Xid it was, so that one bad request does not restart every model on its GPU.

NVML names the device but not the process, and usually speaks before the worker does. So all that
the device's workers say is held back for a moment. If one of them then reports a lost context, or
dies, the Xid was its own and the others carry on. If none does, none is believed.
"""

from typing import TYPE_CHECKING, Final

from shoal.ipc.messages.frame import Message
from shoal.ipc.messages.workers import CudaContextLost
from shoal.scheduler.core.agenda import MILLISECOND_NS

if TYPE_CHECKING:
    from shoal.scheduler.core.instance import Instance
    from shoal.scheduler.core.services import Services

INQUEST_NS: Final = 500 * MILLISECOND_NS


class Witness:
    """Stands in for an instance as the one who hears its worker."""

    def __init__(self, instance: "Instance", inquest: "Inquest") -> None:
        self.instance = instance
        self.withheld: list[Message] = []
        self._inquest = inquest

    def receive(self, messages: list[Message]) -> None:
        self.withheld += messages
        if any(isinstance(message, CudaContextLost) for message in messages):
            self._inquest.close(explained=True)

    def exited(self, how: str) -> None:
        self._inquest.excuse(self, explains=self.instance.serving)
        self.instance.exited(how)


class Inquest:
    def __init__(self, reason: str, suspects: "list[Instance]", services: "Services") -> None:
        self._reason = reason
        self._peers = services.peers
        self._agenda = services.agenda
        self._outbox = services.outbox
        self._witnesses = {one.peer: Witness(one, self) for one in suspects}
        self._peers |= self._witnesses
        self._agenda.wake_at(self, self._agenda.now_ns + INQUEST_NS)

    def advance(self, now_ns: int) -> None:
        self.close(explained=False)

    def excuse(self, witness: Witness, explains: bool) -> None:
        """Its worker has exited."""
        del self._witnesses[witness.instance.peer]
        if explains:
            self.close(explained=True)
            witness.instance.receive(witness.withheld)

    def close(self, explained: bool) -> None:
        witnesses, self._witnesses = self._witnesses, {}
        self._agenda.cancel(self)
        self._peers |= {peer: witness.instance for peer, witness in witnesses.items()}
        if explained:
            self._outbox.warning(f"{self._reason}, from the worker that has failed")
        else:
            self._outbox.error(f"{self._reason}; restarting its workers")
        for witness in witnesses.values():
            if not explained:
                witness.instance.evict(self._reason)
            witness.instance.receive(witness.withheld)  # From an evicted worker, little counts.
