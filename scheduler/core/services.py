"""What every part of the core shares."""

from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, Protocol

from shoal.ipc.messages.commands import Ask
from shoal.ipc.messages.frame import Message
from shoal.ipc.reports.models import Refusal
from shoal.scheduler.core.agenda import Agenda
from shoal.scheduler.core.cache import Cache
from shoal.scheduler.core.custom_metrics import CustomMetrics
from shoal.scheduler.core.directory import Directory
from shoal.scheduler.core.events import Peer
from shoal.scheduler.core.gpus.devices import Devices
from shoal.scheduler.core.job import Entrance
from shoal.scheduler.core.ledger import Ledger
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.load_slots import LoadSlots
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.queue_space import QueueSpace
from shoal.scheduler.core.rate_limiter import RateLimiter
from shoal.scheduler.core.routing.diversions import Diversions
from shoal.scheduler.core.routing.tables import RouteTables
from shoal.scheduler.core.routing.ties import Ties
from shoal.scheduler.core.segments import Segments
from shoal.scheduler.core.sequences.state import StateBudget
from shoal.scheduler.core.sequences.step_order import StepOrder

if TYPE_CHECKING:
    from shoal.scheduler.core.sequences.register import Register


class Correspondent(Protocol):
    """The core's stand-in for one peer."""

    def receive(self, messages: list[Message]) -> None: ...

    def exited(self, how: str) -> None: ...


class Services:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.agenda = Agenda()
        self.outbox = Outbox()
        self.segments = Segments(limits, self.agenda, self.outbox)
        self.ledger = Ledger(self.segments, self.outbox)
        self.cache = Cache(limits, self.segments, self.ledger, self.outbox)
        self.segments.on_full = self.cache.make_way
        self.states = StateBudget(limits.state_budget_bytes, self.ledger)
        self.registers: dict[str, Register] = {}  # By model.
        self.limiter = RateLimiter(limits.resources or {}, self.agenda)
        self.load_slots = LoadSlots(limits.concurrent_loads, self.agenda)
        self.peers: dict[Peer, Correspondent] = {}
        self.entrances: dict[int, Entrance] = {}  # By generation.
        self.directory = Directory(self.agenda)
        self.ties = Ties()
        self.step_order = StepOrder(self.registers, self.directory, self.ties, self.agenda)
        self.queue_space = QueueSpace(limits, self.agenda)
        self.tables = RouteTables(self.ties, self.agenda)
        self.diversions = Diversions(self.entrances, self.tables.generations)
        self.metrics = CustomMetrics()
        self.refusals = dict.fromkeys(Refusal, 0)  # Those that concern no loaded model.
        self.lightly_loaded = False  # Whether the latest request was its frontend's only one.
        self.on_ask: Callable[[Peer, Ask], None] = lambda peer, ask: None
        self.on_call: Callable[[], None] = lambda: None
        self.tickets = count(1)
        self.span_numbers = count(1)
        self.worker_ids = count(1)
        self.generation_ids = count(1)
        self.devices = Devices(self)
