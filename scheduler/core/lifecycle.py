"""One model: what it serves, what it is loading, and what is on its way out.

A `Switch` tells it when to load, and whether to keep the result. All of its versions change
together. The generations that they replace serve on until every frontend has seen the change, and
no request needs them.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from shoal.config.model import ENSEMBLE, BrokenModel, ModelSource, Override
from shoal.config.traffic import default_shares
from shoal.ipc.messages.catalog import ModelEntry
from shoal.ipc.reports.history import NO_RELEASE
from shoal.ipc.reports.models import Change, IndexEntry, ModelState, Outcome, Statistics
from shoal.ipc.reports.scrapes import ReloadCounts
from shoal.log.records import Subject
from shoal.scheduler.core import latencies
from shoal.scheduler.core.catalog import Catalog
from shoal.scheduler.core.ensembles.ensemble import Ensemble
from shoal.scheduler.core.generation import Generation
from shoal.scheduler.core.job import Job, RouteTable
from shoal.scheduler.core.pending_load import PendingLoad
from shoal.scheduler.core.pool import Pool
from shoal.scheduler.core.releases.orders import Order
from shoal.scheduler.core.routing.route import Route
from shoal.scheduler.core.services import Services

if TYPE_CHECKING:
    from shoal.scheduler.core.releases.switch import Switch

MAX_UNLOADED_VERSIONS = 100  # That the index lists from earlier changes of one model.
_UNLOADED = "unloaded"


class Model:
    def __init__(
        self, name: str, services: Services, catalog: Catalog, on_change: "Callable[[Model], None]"
    ) -> None:
        self.name = name
        self.serving: dict[int, Generation] = {}
        self.source: ModelSource | None = None  # What it serves, with its devices chosen.
        self.unplaced: ModelSource | None = None  # The same, as the release store gave it.
        self.staged: list[Order] = []  # Those that wait for a snapshot, or for their turn.
        self.pending: PendingLoad | None = None
        self.switch: Switch | None = None  # The one that it is part of, until that ends.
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
        self._services = services
        self._catalog = catalog
        self._on_change = on_change

    @property
    def wanted(self) -> bool:
        if self.staged:
            return self.staged[-1].source is not None
        return bool(self.serving or self.pending or self.required)

    @property
    def loading(self) -> bool:
        return self.pending is not None or any(order.source for order in self.staged)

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

    def switch_awaited_by(self, generation: Generation) -> "Switch | None":
        """The switch at which a generation will begin to serve. None if it has begun."""
        fresh = self.pending and self.pending.fresh.get(generation.version) is generation
        return self.switch if fresh else None

    def unsettled_for(self, switch: "Switch | None") -> bool:
        """Whether an ensemble that is part of `switch` must wait before it takes this as a step."""
        if self.pending is None:
            return self.loading and not self.serving
        if self.switch is switch:
            return not self.pending.loaded
        return not (self.switch and self.switch.rollout)  # Which may last for hours.

    # What its switch tells it.

    def prepare(self, source: ModelSource) -> None:
        """Begin a load, unless the same one is under way. `start` then starts its workers."""
        self.attempt = source
        if self.pending is None or self.pending.source != source:
            self.drop_pending()
            self.pending = PendingLoad(source, self.serving)
            if source != self.source:
                for warning in source.warnings:
                    self._services.outbox.warning(warning, Subject(self.name))
        self._declare_ties()
        self.wake()

    def stop_old_workers(self, hands_over_nested: bool) -> bool:
        """For `stop_first`. Return whether they have all exited."""
        assert self.pending is not None
        for generation in (*self.pending.replaced, *(one for one in self._leaving if one.pins)):
            if not generation.paused:
                generation.pause()
                generation.hands_over_nested = hands_over_nested and not generation.last_table
        return not any(one.instances for one in (*self.pending.replaced, *self._leaving))

    def start(self, counted_apart: bool) -> None:
        """With `counted_apart`, what the new generations do is left out of the statistics."""

        def create(source: ModelSource, version: int) -> Generation:
            old = None if counted_apart else self.serving.get(version)
            statistics = old.statistics if old else Statistics(self.name, version)
            kind = Ensemble if source.backend == ENSEMBLE else Pool
            return kind(source, version, statistics, self._services, self.wake)

        assert self.pending is not None
        self.pending.start(create)
        self.wake()

    def settle(self) -> None:
        """Its pending load has loaded. Make the new generations ready for requests."""
        assert self.pending is not None
        self.pending.settled = True
        for fresh in self.pending.fresh.values():
            fresh.update(self.pending.source)
            fresh.load_ns = self._services.agenda.now_ns - fresh.created_ns
        self.wake()

    def commit(self, order: Order) -> Change:
        """Serve what it has loaded."""
        pending, self.pending = self.pending, None
        assert pending is not None and isinstance(order.unplaced, ModelSource)
        change = Change.UPDATED if self.serving else Change.LOADED
        if pending.source == self.source and not pending.fresh:
            change = Change.UNCHANGED
        self.source, self.unplaced, self._override = pending.source, order.unplaced, order.override
        for generation, crew in pending.crews.items():
            generation.update(pending.source)
            generation.keep_only(crew)
        for fresh in pending.fresh.values():
            fresh.statistics.load_ns = fresh.load_ns
            wanted = self._services.limits.metrics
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
        for generation in self._leaving:
            generation.expect_no_more()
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
                generation.last_table, generation.abandoned = trial, True
                generation.drain(self.successor)
        self._leaving += pending.fresh.values()
        self.wake()

    def note_failure(self, version: int | None, reason: str) -> str:
        """A load has failed, and whatever serves goes on serving. Returns the whole message."""
        self.reloads.failed += bool(self.serving)
        self._absent.pop(None, None)
        self._absent[version] = reason
        subject = f"model {self.name!r}" + ("" if version is None else f" version {version}")
        text = f"cannot load {subject}: {reason}"
        self._services.outbox.error(text, Subject(self.name, version))
        self._publish()
        self.wake()
        return text

    def outcome(self, change: Change, reason: str = "") -> Outcome:
        source = self.source
        backend, instances = (source.backend, len(source.instances)) if source else ("", 0)
        versions = tuple(self.serving)
        return Outcome(self.name, change, versions, backend, instances, reason, self.release)

    # The rest of its life.

    def wind_down(self) -> None:
        """The server is stopping: load nothing that no request waits for, and delay no batch."""
        if self.switch is not None and not self.switch.has_stopped_workers:
            self.switch.cancel("the server is stopping")
        for generation in self.serving.values():
            generation.hurry()
        for generation in self.generations():
            generation.wind_down()

    def abort(self, reason: str) -> None:
        if self.switch is not None:
            self.switch.cancel(reason)
        for generation in self.generations():
            generation.abort(reason)

    def wake(self) -> None:
        self._services.agenda.wake(self)

    def advance(self, now_ns: int) -> None:
        for generation in [one for one in self._leaving if one.gone]:
            self._leaving.remove(generation)
            generation.dispose()
        if self.switch is not None:
            self._services.agenda.wake(self.switch)
        # A later switch may be waiting for the very requests that are queued for paused workers.
        stays_paused = self.switch is not None and (
            self.switch.has_stopped_workers or (self.pending is not None and self.pending.started)
        )
        if not (stays_paused or any(one.instances for one in self._leaving)):
            for generation in self.serving.values():
                if generation.paused and not generation.closed:  # Its replacement failed.
                    generation.resume()
        self._services.metrics.keep_only(self.name, {one.version for one in self.generations()})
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
            unavailable_reason = generation.unavailable_reason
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
            generation.last_table = self._services.tables.current
        if change is not Change.UNCHANGED:
            earlier = [version for version, why in self._absent.items() if why == _UNLOADED]
            gone = [one for one in earlier[-MAX_UNLOADED_VERSIONS:] if one not in new]
            gone += [one.version for one in old if one.version not in new]
            self._absent = dict.fromkeys(gone, _UNLOADED)
            detail = f": serving version {', '.join(map(str, new))}" if new else ""
            detail += f" of release {self.release}" if self.release else ""
            self._services.outbox.info(f"model {self.name!r} {change}{detail}", Subject(self.name))
            self._services.cache.invalidate(self.name)
        self._publish()
        self.wake()

        def finish() -> None:
            for generation in old:
                generation.drain(self.successor)

        self._catalog.when_seen(finish)

    def successor(self, old: Generation, job: Job) -> Generation | None:
        heir = self.serving.get(old.version)
        if heir is None and self.serving and not job.infer.pinned:
            return self.serving[max(self.serving)]
        return heir

    def _declare_ties(self) -> None:
        sources = (self.source, self.pending and self.pending.source)
        self._services.ties.declare(self.name, [source for source in sources if source])

    def _publish(self) -> None:
        versions = tuple(generation.entry() for generation in self.serving.values())
        loading = self.loading and not versions
        served = self.serving.values()
        healthy = all(one.healthy for one in served) if served else not self.required
        self._declare_ties()
        route = route_to(self.name, self.serving, self.default_shares()) if served else None
        self._services.tables.publish(self.name, route)
        self._services.directory.changed(self.name)
        self._services.cache.set_hashed(self.name, any(one.hashed for one in versions))
        lingering = tuple(
            one.entry() for one in self._leaving if served and not one.closed and one.spec.sequences
        )
        entry = ModelEntry(versions, self.traffic, loading, lingering)
        self._catalog.publish(self.name, entry, healthy)


def route_to(
    name: str, generations: Mapping[int, Generation], shares: Mapping[Generation, int]
) -> Route:
    targets = {version: generation.target() for version, generation in generations.items()}
    return Route(name, targets, {one.version: weight for one, weight in shares.items()})
