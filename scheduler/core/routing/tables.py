"""Keeps replaced routes for the requests that began before the change.

An ensemble knows its steps, and pins them itself. What a model's code will call is not known, so a
request that may lead to a call keeps every route that is replaced while it lasts.

Requests are not counted in and out of their table, which would cost each of them time. When routes
change, the requests in flight are looked through instead, and then watched until they have ended.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import count
from typing import Final, Protocol

from shoal.config.traffic import nth_turn, pick
from shoal.scheduler.core.requests.job import NO_TURN, Job, RouteTable
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.routing.generation_table import GenerationTable
from shoal.scheduler.core.routing.route import Route
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.routing.turns import TurnCounter
from shoal.scheduler.core.timers import MILLISECOND_NS, Alarm, Timers

WATCH_INTERVAL_NS: Final = 50 * MILLISECOND_NS


class ClientWithJobs(Protocol):
    jobs: dict[int, Job]  # Its requests that have not been answered.


class RouteTables:
    def __init__(self, generations: GenerationTable, ties: ModelTies, timers: Timers) -> None:
        self._numbers = count()
        self.current = RouteTable(next(self._numbers))
        self._generations = generations.by_id
        self._clients: dict[ClientWithJobs, None] = {}  # Frontends, and workers.
        # For each table that is still kept: its routes that differ from the latest, by model.
        self._differences: dict[RouteTable, dict[str, Route | None]] = {}
        self.publications = 0  # How often a route has changed.
        self.changing = False  # Whether `current` ends with this turn.
        self._routes: dict[str, Route] = {}
        self._split: set[str] = set()  # The models that more than one version shares.
        self._turns: defaultdict[str, TurnCounter] = defaultdict(TurnCounter)
        self._earlier: dict[RouteTable, list[Job]] = {}  # Each with requests that still need it.
        self._trials: dict[RouteTable, None] = {}
        self._ties = ties
        self._timers = timers
        # Never in the middle of a turn, when only some of its changes may have been published.
        self._alarm = Alarm(lambda now_ns: timers.wake_last(self))

    @property
    def at_rest(self) -> bool:
        return not (self._earlier or self._trials)

    def route(self, name: str, table: RouteTable | None = None) -> Route | None:
        """Without a table, the latest. A model that is newer than the table is found too, since
        a request may load a model and then call it."""
        if table in self._differences and name in (differences := self._differences[table]):
            return differences[name]
        return self._routes.get(name)

    def own_routes(self, table: RouteTable) -> Mapping[str, Route | None]:
        """The table's routes that differ from the latest."""
        return self._differences.get(table, {})

    def add_client(self, client: ClientWithJobs) -> None:
        self._clients[client] = None

    def remove_client(self, client: ClientWithJobs) -> None:
        del self._clients[client]

    def hide(self, name: str) -> None:
        """It is new in this turn, and goes with other new releases: no earlier request finds it."""
        for table in (self.current, *self._earlier):
            self._differences.setdefault(table, {}).setdefault(name, None)
        self._end_current()

    def publish(self, name: str, route: Route | None) -> None:
        """All that is published in one turn of the scheduler takes effect together, at its end."""
        old = self._routes.get(name)
        if old is route or (old and route and old.same_as(route)):
            return
        self.publications += 1
        if route is None:
            del self._routes[name]
            self._turns.pop(name, None)
        else:
            route.acquire()
            self._routes[name] = route
        (self._split.add if route and len(route.weights) > 1 else self._split.discard)(name)
        if old is not None:
            for table in (self.current, *self._earlier, *self._trials):
                if name not in self.own_routes(table):
                    self.add_route(table, old)
            old.release()
            self._end_current()

    def open_trial(self) -> RouteTable:
        """A table for the requests that try new releases. Fill it with `add_route`."""
        table = RouteTable(next(self._numbers))
        self._trials[table] = None
        return table

    def add_route(self, table: RouteTable, route: Route) -> None:
        route.acquire()
        self._differences.setdefault(table, {})[route.name] = route

    def close_trial(self, table: RouteTable) -> None:
        del self._trials[table]
        self._earlier[table] = []
        self._end_current()  # So that later requests have a higher number than the trial's.

    def bind(self, job: Job, generation: Generation) -> None:
        """Settle the routes of a job that may send others. Calling it again changes nothing."""
        # A request can reach a generation after its replacement: the frontend had not heard yet,
        # or it continues a sequence. It then belongs to the time of that generation.
        last = generation.last_table
        if job.table is None or (last is not None and last.number < job.table.number):
            job.table = last or self.current
        name, version = generation.source.name, generation.version
        if job.turn == NO_TURN:
            job.turn = self._turns[name].take(job.infer.details)
        own = None if job.nested else self.route(name, job.table)
        if own is None or len(own.weights) == 1 or version not in own.weights:
            return
        # Its own version was chosen before it came here, and the turn must agree with that.
        if pick(own.weights, job.turn) != version:
            job.turn = nth_turn(own.weights, version, job.turn)

    def bind_caller(self, job: Job, generation: Generation) -> None:
        """A model's calls are for its whole batch, so only jobs with one `route_key` share one."""
        self.bind(job, generation)
        job.route_key = job.table, self.canary_choices(job, generation.source.name)

    def canary_choices(self, job: Job, name: str) -> tuple[Hashable, ...]:
        """The version that a bound job would get of each split model that `name` leads to."""
        assert job.table is not None
        if not (self._split or job.table in self._differences):
            return ()
        routes = (self.route(one, job.table) for one in sorted(self._ties.reach(name)))
        return tuple(pick(one.weights, job.turn) for one in routes if one and len(one.weights) > 1)

    def in_flight(self) -> Iterator[tuple[Job, str]]:
        """Each request from a frontend or a model that is not yet answered, and its model."""
        for client in self._clients:
            for job in client.jobs.values():
                if not job.answered and (generation := self._generations.get(job.infer.generation)):
                    yield job, generation.source.name

    def advance(self, now_ns: int) -> None:
        if self.changing:
            self.changing = False
            self._earlier[self.current] = []
            self.current = RouteTable(next(self._numbers))
        for table, jobs in self._earlier.items():
            while jobs and (jobs[-1].answered or jobs[-1].table is not table):
                jobs.pop()
        if unwatched := [table for table, jobs in self._earlier.items() if not jobs]:
            self._release_unneeded(unwatched)
        if self._earlier:
            self._timers.wake_at(self._alarm, now_ns + WATCH_INTERVAL_NS)

    def _end_current(self) -> None:
        self.changing = True
        self._timers.wake_last(self)

    def _release_unneeded(self, tables: list[RouteTable]) -> None:
        requests = [(job, name) for job, name in self.in_flight() if job.table in tables]
        replaced = [one for one in self._generations.values() if one.expects_requests]
        names = {name for _, name in requests} | {one.source.name for one in replaced}
        calling = set(filter(self._ties.may_call, names))
        expected = {
            one.last_table
            for one in replaced
            if one.source.name in calling
            or (one.spec.sequences and len(self._ties.tied_to(one.source.name)) > 1)
        }
        for table in tables:
            jobs = [job for job, name in requests if job.table is table and name in calling]
            self._earlier[table] = jobs
            if not jobs and table not in expected:
                del self._earlier[table]
                for route in filter(None, self._differences.pop(table, {}).values()):
                    route.release()
