"""The life of an instance's worker processes, as a table of transitions.

An instance outlives its workers: when one is lost, another is started in its place. The usual path
is WAITING, LOADING, SERVING, and after a reload or an unload DRAINING, STOPPING, LOST_RETIRED and
GONE. A crash leads from SERVING through LOST back to WAITING.

Whether a serving worker is idle or busy is not a phase. `runner.py` keeps track of that.
"""

from enum import Enum, auto
from typing import Final

from shoal.scheduler.core.events import Peer


class Phase(Enum):
    # There is no process. The instance waits for a load slot, a back-off or its device.
    WAITING = auto()
    LOADING = auto()
    SERVING = auto()
    DRAINING = auto()  # Retired, but still finishing its batch, streams and sequences.
    STOPPING = auto()  # Asked to finalize and exit.
    LOST = auto()  # Killed or dead. Its inputs stay held until its exit has been handled.
    LOST_RETIRED = auto()  # As LOST, but no other worker will follow.
    GONE = auto()  # The instance is retired and has no process. Its pool drops it.


class Trigger(Enum):
    START = auto()  # A process is started.
    LOADED = auto()
    RETIRE = auto()  # The instance is no longer wanted.
    DRAINED = auto()  # A retired worker has nothing left to do.
    LOSE = auto()  # The process is killed, or is found to have died.
    EXITED = auto()  # The process has exited, and its unfinished requests have been dealt with.


# A pair that is not listed here cannot happen, and raises KeyError.
TRANSITIONS: Final = {
    (Phase.WAITING, Trigger.START): Phase.LOADING,
    (Phase.WAITING, Trigger.RETIRE): Phase.GONE,
    (Phase.LOADING, Trigger.LOADED): Phase.SERVING,
    (Phase.LOADING, Trigger.RETIRE): Phase.LOST_RETIRED,
    (Phase.LOADING, Trigger.LOSE): Phase.LOST,
    (Phase.SERVING, Trigger.RETIRE): Phase.DRAINING,
    (Phase.SERVING, Trigger.LOSE): Phase.LOST,
    (Phase.DRAINING, Trigger.RETIRE): Phase.DRAINING,
    (Phase.DRAINING, Trigger.DRAINED): Phase.STOPPING,
    (Phase.DRAINING, Trigger.LOSE): Phase.LOST_RETIRED,
    (Phase.STOPPING, Trigger.RETIRE): Phase.STOPPING,
    (Phase.STOPPING, Trigger.LOSE): Phase.LOST_RETIRED,
    (Phase.LOST, Trigger.RETIRE): Phase.LOST_RETIRED,
    (Phase.LOST, Trigger.LOSE): Phase.LOST,
    (Phase.LOST, Trigger.EXITED): Phase.WAITING,
    (Phase.LOST_RETIRED, Trigger.RETIRE): Phase.LOST_RETIRED,
    (Phase.LOST_RETIRED, Trigger.LOSE): Phase.LOST_RETIRED,
    (Phase.LOST_RETIRED, Trigger.EXITED): Phase.GONE,
    (Phase.GONE, Trigger.RETIRE): Phase.GONE,
}


class WorkerLife:
    """The present phase, and the present process. Only the `Instance` changes them."""

    def __init__(self) -> None:
        self.phase = Phase.WAITING
        self.peer: Peer = 0  # The latest process, or 0 before the first.
        # These follow from the phase. They are stored because every batch reads them.
        self.serving = False
        self.retiring = False

    @property
    def lost(self) -> bool:
        return self.phase in (Phase.LOST, Phase.LOST_RETIRED)

    def start(self, peer: Peer) -> None:
        self.peer = peer
        self.apply(Trigger.START)

    def apply(self, trigger: Trigger) -> None:
        self.phase = phase = TRANSITIONS[self.phase, trigger]
        self.serving = phase in (Phase.SERVING, Phase.DRAINING)
        self.retiring = phase in (Phase.DRAINING, Phase.STOPPING, Phase.LOST_RETIRED, Phase.GONE)
