"""Finds the worker that caused an Xid, so that one bad request does not restart a whole GPU.

An Xid is an error that NVIDIA's driver reports. NVML names the device but not the process, and
usually reports before the worker does. So the messages of all the device's workers are held back
for a moment. If one of the workers then reports a lost CUDA context, or dies, the Xid was its own
and the others carry on. If none does, no worker's results can be trusted, and all are restarted.
"""

from typing import Final

from shoal.ipc.messages.frame import Message
from shoal.ipc.messages.workers import CudaContextLost
from shoal.scheduler.core.events import Exited
from shoal.scheduler.core.gpus.user import DeviceUser
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.peers import PeerTable
from shoal.scheduler.core.timers import MILLISECOND_NS, Timers

ATTRIBUTION_NS: Final = 500 * MILLISECOND_NS  # How long messages are held back.


class HeldMessages:
    """Takes an instance's place as the `PeerHandler` of its worker, and keeps the messages."""

    def __init__(self, instance: DeviceUser, attribution: "XidAttribution") -> None:
        self.instance = instance
        self.messages: list[Message] = []
        self._attribution = attribution

    def receive(self, messages: list[Message]) -> None:
        self.messages += messages
        if any(isinstance(message, CudaContextLost) for message in messages):
            self._attribution.close(explained=True)

    def exited(self, event: Exited) -> None:
        self._attribution.worker_exited(self, explains=self.instance.serving)
        self.instance.exited(event)


class XidAttribution:
    """Holds back the messages of some workers until an Xid is explained, or the time is up.

    It registers itself with the peer table and the timers, so its maker need not keep it.
    """

    def __init__(
        self,
        reason: str,
        instances: list[DeviceUser],
        timers: Timers,
        outbox: Outbox,
        peers: PeerTable,
    ) -> None:
        self._reason = reason
        self._peers = peers
        self._timers = timers
        self._outbox = outbox
        self._held = {one.peer: HeldMessages(one, self) for one in instances}
        for peer, held in self._held.items():
            peers.set_handler(peer, held)
        self._timers.wake_at(self, self._timers.now_ns + ATTRIBUTION_NS)

    def advance(self, now_ns: int) -> None:
        self.close(explained=False)

    def worker_exited(self, held: HeldMessages, explains: bool) -> None:
        """A worker has exited. That `explains` the Xid unless it was being stopped anyway."""
        del self._held[held.instance.peer]
        if explains:
            self.close(explained=True)
            held.instance.receive(held.messages)

    def close(self, explained: bool) -> None:
        """Pass on the held messages. If the Xid is not `explained`, first evict all the workers."""
        held_by_peer, self._held = self._held, {}
        self._timers.cancel(self)
        for peer, held in held_by_peer.items():
            self._peers.set_handler(peer, held.instance)
        if explained:
            self._outbox.warning(f"{self._reason}, from the worker that has failed")
        else:
            self._outbox.error(f"{self._reason}; restarting its workers")
        for held in held_by_peer.values():
            if not explained:
                held.instance.evict(self._reason)
            # An instance ignores any results from a worker that it has evicted.
            held.instance.receive(held.messages)
