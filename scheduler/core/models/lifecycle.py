"""One model: what it serves, what it is loading, and what is on its way out.

A `Switch` tells it when to load, and whether to keep the result. All of its versions change
together. The generations that they replace serve on until every frontend has seen the change, and
no request needs them.
"""

from collections.abc import Callable, Mapping
from typing import Protocol

from shoal.config.model import BrokenModel, ModelSource, Override
from shoal.config.traffic import default_shares
from shoal.ipc.messages.catalog import ModelEntry
from shoal.ipc.reports.history import NO_RELEASE
from shoal.ipc.reports.models import Change, IndexEntry, ModelState, Outcome, Statistics
from shoal.ipc.reports.scrapes import ReloadCounts
from shoal.log.records import Subject
from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.custom_metrics import CustomMetrics
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.memory.cache import ResponseCache
from shoal.scheduler.core.models.orders import ChangeOrder, Found
from shoal.scheduler.core.models.pending_load import PendingLoad
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.pools.pool import instances_of, pools_among
from shoal.scheduler.core.requests import latencies
from shoal.scheduler.core.requests.job import Job, RouteTable
from shoal.scheduler.core.routing.directory import ModelDirectory, PendingSwitch
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.routing.route import Route
from shoal.scheduler.core.routing.tables import RouteTables
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.timers import Actor, Timers

MAX_UNLOADED_VERSIONS = 100  # That the index lists from earlier changes of one model.
_UNLOADED = "unloaded"


GenerationFactory = Callable[[ModelSource, int, Statistics, Callable[[], None]], Generation]


class ModelSwitch(PendingSwitch, Actor, Protocol):
    """The switch that a model is part of. `releases.switch.Switch` implements it."""

    @property
    def has_stopped_workers(self) -> bool: ...

    @property
    def is_rollout(self) -> bool: ...

    def order_of(self, name: str) -> ChangeOrder: ...

    def cancel(self, reason: str) -> None: ...


class ModelLifecycle:
    def __init__(
        self,
        name: str,
        on_change: "Callable[[ModelLifecycle], None]",
        create_generation: GenerationFactory,
        catalog: CatalogPublisher,
        limits: Limits,
        timers: Timers,
        outbox: Outbox,
        cache: ResponseCache,
        directory: ModelDirectory,
        ties: ModelTies,
        tables: RouteTables,
        metrics: CustomMetrics,
    ) -> None:
        self.name = name
        self.serving: dict[int, Generation] = {}
        self.source: ModelSource | None = None  # What it serves, with its devices chosen.
        self.unplaced: ModelSource | None = None  # The same, as the release store gave it.
        self.staged: list[ChangeOrder] = []  # Those that wait for a snapshot, or for their turn.
        self.pending: PendingLoad | None = None
        self.switch: ModelSwitch | None = None  # The one that it is part of, until that ends.
        self.demoted: Mapping[int, str] = {}  # Why each of these versions has lost its share.
        self.reloads = ReloadCounts()  # The attempts to change it while it served.
        self.named = False  # Asked for by name, and not only as a step of an ensemble.
        self.required = False  # Asked for at start-up: the server is not ready without it.
        # What the repository held when it was last asked to load, whether or not that loaded.
        self.last_tried: ModelSource | BrokenModel | None = None
        self.attempt: ModelSource | BrokenModel | None = None  # What it was then to serve.
        self._override: Override | None = None
        self._leaving: list[Generation] = []
        self._absent: dict[int | None, str] = {}  # Why a version, or all, is not being served.
        self._limits = limits
        self._timers = timers
        self._outbox = outbox
        self._cache = cache
        self._directory = directory
        self._ties = ties
        self._tables = tables
        self._metrics = metrics
        self._catalog = catalog
        self._on_change = on_change
        self._create_generation = create_generation

    @property
    def wanted(self) -> bool:
        if self.staged:
            return self.staged[-1].source is not None
        return bool(self.serving or self.pending or self.required)

    @property
    def loading(self) -> bool:
        return self.pending is not None or any(order.source for order in self.staged)

    @property
    def has_pending_load(self) -> bool:
        return self.pending is not None

    @property
    def behind(self) -> bool:
        """Whether what it last tried to load is not what it serves."""
        return self.attempt != self.source

    @property
    def release(self) -> str:
        return self.source.files.release if self.source else NO_RELEASE

    @property
    def placed(self) -> ModelSource | None:
        """What it serves, or will once it has loaded."""
        return self.pending.source if self.pending else self.source

    @property
    def uses(self) -> tuple[str, ...]:
        """The models that it needs as an ensemble, or will once it has loaded."""
        return self.placed.uses if self.placed else ()

    @property
    def override(self) -> Override | None:
        """The latest that it was given, unless that failed to load."""
        if self.staged:
            return self.staged[-1].override
        return self.switch.order_of(self.name).override if self.switch else self._override

    def overrides(self) -> list[Override]:
        """All that it may yet serve from, including the one that a failed load returns to."""
        orders = [*self.staged, *([self.switch.order_of(self.name)] if self.switch else ())]
        return [one for one in (self._override, *(order.override for order in orders)) if one]

    @property
    def traffic(self) -> tuple[tuple[int, int], ...]:
        """`shoal.traffic`, without the demoted versions unless no other can serve."""
        written = self.source.options.traffic if self.source else ()
        rest = tuple((one, weight) for one, weight in written if one not in self.demoted)
        usable = any(
            one in self.serving and not self.serving[one].unavailable_reason for one, _ in rest
        )
        return rest if usable else written

    def default_shares(self) -> dict[Generation, int]:
        return default_shares(self.serving, self.traffic)

    def generations(self) -> list[Generation]:
        fresh = self.pending.fresh.values() if self.pending else ()
        return [*self.serving.values(), *fresh, *self._leaving]

    def switch_awaited_by(self, generation: Generation) -> ModelSwitch | None:
        """The switch at which a generation will begin to serve. None if it has begun."""
        fresh = self.pending and self.pending.fresh.get(generation.version) is generation
        return self.switch if fresh else None

    def unsettled_for(self, switch: PendingSwitch | None) -> bool:
        """Whether an ensemble that is part of `switch` must wait before it takes this as a step."""
        if self.pending is None:
            return self.loading and not self.serving
        if self.switch is switch:
            return not self.pending.loaded
        return not (self.switch and self.switch.is_rollout)  # Which may last for hours.

    # What is asked of it.

    def require(self, by_name: bool) -> None:
        self.required, self.named = True, by_name

    def mark_named(self) -> None:
        self.named = True

    def stage(self, order: ChangeOrder) -> None:
        self.staged.append(order)
        self.wake()

    def unstage(self, order: ChangeOrder) -> None:
        self.staged.remove(order)
        self.wake()

    def note_tried(self, scanned: Found | None) -> None:
        self.last_tried = scanned

    def note_attempt(self, source: Found | None) -> None:
        self.attempt = source

    def demote(self, reasons: Mapping[int, str]) -> None:
        """Give these versions, and no others, no share of the requests that name no version."""
        if reasons != self.demoted:
            self.demoted = reasons
            self.wake()

    def cancel_switch(self, reason: str) -> None:
        if self.switch is not None:
            self.switch.cancel(reason)

    # What its switch tells it.

    def join_switch(self, switch: ModelSwitch) -> None:
        self.switch = switch

    def leave_switch(self) -> None:
        self.switch = None
        self.wake()

    def prepare(self, source: ModelSource) -> None:
        """Begin a load, unless the same one is under way. `start` then starts its workers."""
        self.attempt = source
        if self.pending is None or self.pending.source != source:
            self.drop_pending()
            self.pending = PendingLoad(source, self.serving)
            if source != self.source:
                for warning in source.warnings:
                    self._outbox.warning(warning, Subject(self.name))
        self._declare_ties()
        self.wake()

    def stop_old_workers(self, hands_over_nested: bool) -> bool:
        """For `stop_first`. Return whether they have all exited."""
        assert self.pending is not None
        for pool in pools_among(
            (*self.pending.replaced, *(one for one in self._leaving if one.pins))
        ):
            if not pool.paused:
                pool.pause(hands_over_nested)
        return not instances_of((*self.pending.replaced, *self._leaving))

    def start(self, counted_apart: bool) -> None:
        """With `counted_apart`, what the new generations do is left out of the statistics."""

        def create(source: ModelSource, version: int) -> Generation:
            old = None if counted_apart else self.serving.get(version)
            statistics = old.statistics if old else Statistics(self.name, version)
            return self._create_generation(source, version, statistics, self.wake)

        assert self.pending is not None
        self.pending.start(create)
        self.wake()

    def settle(self) -> None:
        """Its pending load has loaded. Make the new generations ready for requests."""
        assert self.pending is not None
        self.pending.settle()
        self.wake()

    def commit(self, order: ChangeOrder) -> Change:
        """Serve what it has loaded."""
        pending, self.pending = self.pending, None
        assert pending is not None and isinstance(order.unplaced, ModelSource)
        change = Change.UPDATED if self.serving else Change.LOADED
        if pending.source == self.source and not pending.fresh:
            change = Change.UNCHANGED
        self.source, self.unplaced, self._override = pending.source, order.unplaced, order.override
        pending.commit()
        for fresh in pending.fresh.values():
            fresh.statistics.load_ns = fresh.load_ns
            wanted = self._limits.metrics
            latencies.configure(fresh.statistics, wanted, fresh.source.config, fresh.hashed)
        self.reloads.succeeded += change is Change.UPDATED
        self._serve(pending.generations, change)
        return change

    def unload(self) -> Change:
        self.drop_pending()
        change = Change.UNLOADED if self.serving else Change.UNCHANGED
        self.required = self.named = False
        self.attempt = self.source = self.unplaced = self._override = None
        self._serve({}, change)
        for pool in pools_among(self._leaving):
            pool.model_unloaded()
        return change

    def drop_pending(self, trial: RouteTable | None = None) -> None:
        """Give up its load. If that has had requests, by the table `trial`, they may finish."""
        pending, self.pending = self.pending, None
        if pending is None:
            return
        pending.retire_added()
        for generation in pending.fresh.values():
            if trial is None:
                generation.abort("it was not loaded")
            else:
                generation.abandon(trial, self.successor)
        self._leaving += pending.fresh.values()
        self.wake()

    def note_failure(self, version: int | None, reason: str) -> str:
        """A load has failed, and whatever serves goes on serving. Returns the whole message."""
        self.reloads.failed += bool(self.serving)
        self._absent.pop(None, None)
        self._absent[version] = reason
        subject = f"model {self.name!r}" + ("" if version is None else f" version {version}")
        text = f"cannot load {subject}: {reason}"
        self._outbox.error(text, Subject(self.name, version))
        self._publish()
        self.wake()
        return text

    def outcome(self, change: Change, reason: str = "") -> Outcome:
        source = self.source
        backend, instances = (source.backend, len(source.instances)) if source else ("", 0)
        versions = tuple(self.serving)
        return Outcome(self.name, change, versions, backend, instances, reason, self.release)

    # The rest of its life.

    def server_stopping(self) -> None:
        """The server is stopping: load nothing that no request waits for, and delay no batch."""
        if self.switch is not None and not self.switch.has_stopped_workers:
            self.switch.cancel("the server is stopping")
        for pool in pools_among(self.serving.values()):
            pool.flush()
        for pool in pools_among(self.generations()):
            pool.server_stopping()

    def abort(self, reason: str) -> None:
        self.cancel_switch(reason)
        for generation in self.generations():
            generation.abort(reason)

    def wake(self) -> None:
        self._timers.wake(self)

    def advance(self, now_ns: int) -> None:
        for generation in [one for one in self._leaving if one.gone]:
            self._leaving.remove(generation)
            generation.dispose()
        if self.switch is not None:
            self._timers.wake(self.switch)
        # A later switch may be waiting for the very requests that are queued for paused workers.
        stays_paused = self.switch is not None and (
            self.switch.has_stopped_workers or (self.pending is not None and self.pending.started)
        )
        if not (stays_paused or instances_of(self._leaving)):
            for pool in pools_among(self.serving.values()):
                if pool.paused and not pool.closed:  # Its replacement failed.
                    pool.resume()
        self._metrics.keep_only(self.name, {one.version for one in self.generations()})
        self._publish()
        self._on_change(self)

    def index(self) -> list[IndexEntry]:
        states: dict[int | None, tuple[ModelState, str]] = {
            version: (ModelState.UNAVAILABLE, reason) for version, reason in self._absent.items()
        }
        for generation in self._leaving:
            if self._absent.get(generation.version) == _UNLOADED:
                states[generation.version] = ModelState.UNLOADING, ""
        if coming := self.coming():
            states |= dict.fromkeys(coming.fingerprints, (ModelState.LOADING, ""))
        for version, generation in self.serving.items():
            unavailable_reason = generation.unavailable_reason or ""
            states[version] = (
                (ModelState.UNAVAILABLE if unavailable_reason else ModelState.READY),
                unavailable_reason,
            )
        if self.serving or coming:
            states.pop(None, None)
        return [
            IndexEntry(self.name, version, *states[version])
            for version in sorted(states, key=lambda version: version or 0)
        ]

    def coming(self) -> ModelSource | None:
        """What it is loading, or taking a snapshot of."""
        if self.pending is not None:
            return self.pending.source
        sources = (order.source for order in self.staged)
        return next((one for one in sources if isinstance(one, ModelSource)), None)

    def failures(self) -> list[tuple[int | None, str]]:
        """The versions that its latest files failed to load, and why. Older ones may serve."""
        absent = self._absent.items() if self.behind and not self.loading else ()
        return [(version, reason) for version, reason in absent if reason != _UNLOADED]

    def statistics(self) -> list[Statistics]:
        for version, serving in self.serving.items():
            same = [one for one in self.generations() if one.version == version]
            serving.statistics.pending = sum(one.pending for one in same)
        return [generation.statistics for generation in self.serving.values()]

    def _serve(self, new: dict[int, Generation], change: Change) -> None:
        old = [one for one in self.serving.values() if new.get(one.version) is not one]
        self.serving = new
        self._leaving += old
        for generation in old:
            generation.mark_replaced(self._tables.current)
        if change is not Change.UNCHANGED:
            earlier = [version for version, why in self._absent.items() if why == _UNLOADED]
            gone = [one for one in earlier[-MAX_UNLOADED_VERSIONS:] if one not in new]
            gone += [one.version for one in old if one.version not in new]
            self._absent = dict.fromkeys(gone, _UNLOADED)
            detail = f": serving version {', '.join(map(str, new))}" if new else ""
            detail += f" of release {self.release}" if self.release else ""
            self._outbox.info(f"model {self.name!r} {change}{detail}", Subject(self.name))
            self._cache.invalidate(self.name)
        self._publish()
        self.wake()

        def finish() -> None:
            for generation in old:
                generation.drain(self.successor)

        self._catalog.when_seen(finish)

    def successor(self, old: Generation, job: Job) -> Generation | None:
        successor = self.serving.get(old.version)
        if successor is None and self.serving and not job.infer.pinned:
            return self.serving[max(self.serving)]
        return successor

    def _declare_ties(self) -> None:
        sources = (self.source, self.pending and self.pending.source)
        self._ties.declare(self.name, [source for source in sources if source])

    def _publish(self) -> None:
        versions = tuple(generation.catalog_entry() for generation in self.serving.values())
        loading = self.loading and not versions
        served = self.serving.values()
        healthy = all(one.healthy for one in served) if served else not self.required
        self._declare_ties()
        route = route_to(self.name, self.serving, self.default_shares()) if served else None
        self._tables.publish(self.name, route)
        self._directory.changed(self.name)
        self._cache.set_hashed(self.name, any(one.hashed for one in versions))
        replaced_versions = tuple(
            one.catalog_entry()
            for one in self._leaving
            if served and not one.closed and one.spec.sequences
        )
        entry = ModelEntry(versions, self.traffic, loading, replaced_versions)
        self._catalog.publish(self.name, entry, healthy)


def route_to(
    name: str, generations: Mapping[int, Generation], shares: Mapping[Generation, int]
) -> Route:
    targets = {version: generation.target() for version, generation in generations.items()}
    return Route(name, targets, {one.version: weight for one, weight in shares.items()})
