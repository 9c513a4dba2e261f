"""Finds out whose Xid it was, so that one bad request does not restart every model on its GPU.

NVML names the device but not the process, and usually speaks before the worker does. So all that
the device's workers say is held back for a moment. If one of them then reports a lost context, or
dies, the Xid was its own and the others carry on. If none does, none is believed.
"""

from typing import Final

from shoal.ipc.messages.frame import Message
from shoal.ipc.messages.workers import CudaContextLost
from shoal.scheduler.core.events import Exited
from shoal.scheduler.core.gpus.user import DeviceUser
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.peers import PeerTable
from shoal.scheduler.core.timers import MILLISECOND_NS, Timers

ATTRIBUTION_NS: Final = 500 * MILLISECOND_NS


class HeldMessages:
    """Stands in for an instance as the one who hears its worker."""

    def __init__(self, instance: DeviceUser, attribution: "XidAttribution") -> None:
        self.instance = instance
        self.withheld: list[Message] = []
        self._attribution = attribution

    def receive(self, messages: list[Message]) -> None:
        self.withheld += messages
        if any(isinstance(message, CudaContextLost) for message in messages):
            self._attribution.close(explained=True)

    def exited(self, event: Exited) -> None:
        self._attribution.excuse(self, explains=self.instance.serving)
        self.instance.exited(event)


class XidAttribution:
    def __init__(
        self,
        reason: str,
        suspects: list[DeviceUser],
        timers: Timers,
        outbox: Outbox,
        peers: PeerTable,
    ) -> None:
        self._reason = reason
        self._peers = peers
        self._timers = timers
        self._outbox = outbox
        self._witnesses = {one.peer: HeldMessages(one, self) for one in suspects}
        for peer, held in self._witnesses.items():
            peers.set_handler(peer, held)
        self._timers.wake_at(self, self._timers.now_ns + ATTRIBUTION_NS)

    def advance(self, now_ns: int) -> None:
        self.close(explained=False)

    def excuse(self, witness: HeldMessages, explains: bool) -> None:
        """Its worker has exited."""
        del self._witnesses[witness.instance.peer]
        if explains:
            self.close(explained=True)
            witness.instance.receive(witness.withheld)

    def close(self, explained: bool) -> None:
        witnesses, self._witnesses = self._witnesses, {}
        self._timers.cancel(self)
        for peer, witness in witnesses.items():
            self._peers.set_handler(peer, witness.instance)
        if explained:
            self._outbox.warning(f"{self._reason}, from the worker that has failed")
        else:
            self._outbox.error(f"{self._reason}; restarting its workers")
        for witness in witnesses.values():
            if not explained:
                witness.instance.evict(self._reason)
            witness.instance.receive(witness.withheld)  # From an evicted worker, little counts.
