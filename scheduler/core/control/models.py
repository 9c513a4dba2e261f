"""Start-up and reloads: scans the repository, and makes an order for each model that it finds."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Final

from shoal.config.model import BrokenModel, Override
from shoal.errors import Code, quote
from shoal.ipc.messages.base import Failure
from shoal.ipc.reports.models import Change, Outcome
from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.control.registry import ModelRegistry
from shoal.scheduler.core.control.scans import (
    MAX_WAITING_SCANS,
    TOO_MANY_REQUESTS,
    OnScanned,
    PlanScan,
    ScanQueue,
)
from shoal.scheduler.core.events import Reloading, Scan, Scanned, Started
from shoal.scheduler.core.limits import ControlPolicy
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.models.orders import ChangeOrder, ReportOutcome
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.pools.pool import pools_among
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.releases.planner import SwitchPlanner
from shoal.scheduler.core.releases.staging import OrderStaging
from shoal.scheduler.core.releases.tied_changes import TiedChanges

# Receives the result of a command that changes models: each model's outcome, or why it was refused.
FinishChange = Callable[[list[Outcome] | Failure], None]
OnFailure = Callable[[Failure], None]

STOPPING: Final = "the server is stopping"


class ModelControl:
    """Carries out start-up and reloads.

    Loads, polls, rollbacks and rollouts take the same steps from a scan to orders, so they use
    `scan`, `apply` and `orders_for` too.
    """

    def __init__(
        self,
        policy: ControlPolicy,
        models: Mapping[str, ModelLifecycle],
        registry: ModelRegistry,
        *,
        outbox: Outbox,
        catalog: CatalogPublisher,
        history: ReleaseHistory,
        scans: ScanQueue,
        staging: OrderStaging,
        planner: SwitchPlanner,
        tied: TiedChanges,
    ) -> None:
        self.closed = False  # Set once the server is stopping. Every load fails from then on.
        self._policy = policy
        self._models = models
        self._registry = registry
        self._outbox = outbox
        self._catalog = catalog
        self._history = history
        self._scans = scans
        self._staging = staging
        self._planner = planner
        self._tied = tied
        self._reloads_under_way = 0

    def start(self, on_first_scan: Callable[[Scanned], None]) -> None:
        """Load the models of start-up. The server is not ready until each has loaded or failed."""
        policy = self._policy
        everything = policy.mode != "explicit" or policy.startup_models == ("*",)
        names = () if everything else tuple(dict.fromkeys(policy.startup_models))

        def plan(ticket: int) -> Scan:
            return Scan(ticket, self.with_rollback_partners(names), everything)

        def scanned(scan: Scan, result: Scanned) -> None:
            # A rollback may keep a model serving whose files have left the repository.
            rolled_back = self._history.rollback_holds()
            found = {one.name: one for one in result.models}
            wanted = list(dict.fromkeys([*found, *(rolled_back if everything else ())]))
            orders = self.orders_for(wanted, result, gather(len(wanted), finish))
            for order in orders:
                self._models[order.name].require_for_readiness(everything or order.name in names)
                if order.desired_source is None and order.name not in rolled_back:
                    # The scan has a `BrokenModel` for it, which says that there is no such model.
                    order.desired_source = found[order.name]
            on_first_scan(result)
            self._staging.add(orders, self.carry_out)

        def finish(result: list[Outcome] | Failure) -> None:
            self._catalog.set_unready("starting", False)
            started = Started(result) if isinstance(result, list) else Started([], result.message)
            self._catalog.when_seen(lambda: self._outbox.do(started))

        self.scan(plan, scanned, finish)

    def reload(self, names: Sequence[str], finish: FinishChange) -> None:
        """Make the named models serve what the repository holds now.

        With no names, it reloads the whole repository or, in explicit mode, every loaded model.
        """
        explicit = self._policy.mode == "explicit"
        newly_tied: list[str] = []  # The models that a scan showed the new files to be tied to.

        def plan(ticket: int) -> Scan:
            if names:
                to_read = [*names, *self._tied.to_scan(names), *newly_tied]
            elif explicit:
                to_read = self._registry.wanted()
            else:
                return Scan(ticket, everything=True)
            overrides = self._registry.overrides()
            return Scan(ticket, self.with_rollback_partners(to_read), False, overrides)

        def scanned_all(scan: Scan, result: Scanned) -> None:
            to_change = [one.name for one in result.models]
            if scan.everything:  # A loaded model that the scan did not find is then unloaded.
                to_change += self._registry.wanted()
            self.apply(to_change, result, finished, scan.overrides)

        def scanned_named(scan: Scan, result: Scanned) -> None:
            if failure := self._check_reloadable(names, result.listing):
                finished(failure)
            elif unscanned := self._tied.unscanned(names, scan, result):
                newly_tied.extend(unscanned)
                self.scan(plan, scanned_named, finished)
            else:
                named, tied = self._tied.named_and_tied(self.with_rollback_partners(names), result)
                self.apply(named, result, finished, scan.overrides, tied=tied)

        def finished(result: list[Outcome] | Failure) -> None:
            self._reloads_under_way -= 1
            self._outbox.do(Reloading(self._reloads_under_way))
            finish(result)

        self._reloads_under_way += 1
        self._outbox.do(Reloading(self._reloads_under_way))
        self.scan(plan, scanned_named if names else scanned_all, finished)

    def close(self) -> None:
        """Load nothing more, because the server is stopping."""
        self.closed = True
        self._staging.fail_snapshots(STOPPING)

    def note_caller(self, name: str) -> None:
        """Record that the model's code has called a model which it had not called before."""
        self._history.note_calls(name)
        for pool in pools_among(self._models[name].generations()):
            pool.expect_calls()

    # The steps from a scan to a switch.

    def scan(
        self,
        plan: PlanScan,
        scanned: OnScanned,
        fail: OnFailure,
        size_bytes: int = 0,
        even_if_unreadable: bool = False,
    ) -> None:
        """Queue a scan, and then call either `scanned` or `fail`.

        It fails if too many requests are waiting, if the server is stopping, or if the repository
        cannot be read. `size_bytes` is the size of the files that are uploaded with it.
        """

        def checked(scan: Scan, result: Scanned) -> None:
            if self.closed:
                fail(Failure(STOPPING, Code.UNAVAILABLE))
            elif result.error and not even_if_unreadable:
                fail(Failure(result.error, Code.INVALID_ARG))
            else:
                self._registry.forget_unused(result.listing)
                scanned(scan, result)

        if self._is_overloaded():
            fail(TOO_MANY_REQUESTS)
        else:
            self._scans.request(plan, checked, size_bytes)

    def scan_listing(self, scanned: OnScanned, fail: OnFailure) -> None:
        """Queue a scan that lists the repository but reads no model.

        `scanned` is called even if the repository cannot be read, or the server is stopping.
        """
        if self._is_overloaded():
            fail(TOO_MANY_REQUESTS)
        else:
            self._scans.request(Scan, scanned)

    def apply(
        self,
        names: Iterable[str],
        result: Scanned,
        finish: FinishChange,
        overrides: dict[str, Override] | None = None,
        calling_model: str | None = None,
        tied: Sequence[str] = (),
    ) -> None:
        """Order the named models to serve what the scan found, and call `finish` when they do.

        The models of `tied` get orders too, but these are carried out only if the snapshots show
        that they must change together with a named model.
        """
        named = dict.fromkeys(names)

        def finished(result: list[Outcome] | Failure) -> None:
            if isinstance(result, list):  # Tied models that did not change are not worth a mention.
                result = [o for o in result if o.model in named or o.change is not Change.UNCHANGED]
            finish(result)

        def carry_out_needed(orders: list[ChangeOrder]) -> None:
            self.carry_out(self._tied.drop_unneeded(named, orders))

        report = gather(len(named) + len(tied), finished)
        orders = self.orders_for([*named, *tied], result, report, overrides)
        for order in orders:
            order.calling_model = calling_model
        if self._policy.mode == "explicit":
            self._fail_instead_of_unloading(orders, result)
        if tied:
            self._staging.add(orders, carry_out_needed, as_one_group=True)
        else:
            self._staging.add(orders, self.carry_out)

    def orders_for(
        self,
        names: Iterable[str],
        result: Scanned,
        report: ReportOutcome,
        overrides: dict[str, Override] | None = None,
    ) -> list[ChangeOrder]:
        """Make an order for each model: to serve what the scan found, or to unload if nothing."""
        found, listed = {one.name: one for one in result.models}, set(result.listing)
        orders = []
        for name in names:
            self._registry.get_or_create(name)
            override = (overrides or {}).get(name)
            was_uploaded = override is not None and bool(override.directory)
            source = found.get(name) if name in listed or was_uploaded else None
            orders.append(ChangeOrder(name, source, source, report, override))
        return orders

    def carry_out(self, orders: list[ChangeOrder]) -> None:
        """Begin the switches for orders that have left staging."""
        self.fail_loads_if_closed(orders)
        self._planner.carry_out(orders)

    def fail_loads_if_closed(self, orders: list[ChangeOrder]) -> None:
        """If the server is stopping, make every order fail that is not an unload."""
        for order in orders:
            if self.closed and order.desired_source is not None:
                order.desired_source = BrokenModel(order.name, STOPPING)

    def with_rollback_partners(self, names: Sequence[str]) -> tuple[str, ...]:
        """Add the models that were rolled back with these, whose rollback ends with theirs."""
        wanted = self._registry.wanted()
        partners = [
            name
            for name in self._history.rollback_partners(names)
            if name in wanted or self._history.is_kept_only_by_rollback(name)
        ]
        return tuple(dict.fromkeys([*names, *partners]))

    def _check_reloadable(self, names: Sequence[str], listing: Collection[str]) -> Failure | None:
        """Return the error for the first of these models that a reload may not load, if any."""
        wanted = self._registry.wanted()
        for name in names:
            if name in wanted:
                continue
            if name not in listing:
                return Failure(f"model {quote(name)} is not in the repository", Code.NOT_FOUND)
            if self._policy.mode == "explicit":
                message = f"model {quote(name)} is not loaded; use `shoal load`"
                return Failure(message, Code.NOT_FOUND)
        return None

    def _fail_instead_of_unloading(self, orders: list[ChangeOrder], result: Scanned) -> None:
        """In explicit mode only a request unloads. A model whose files have left serves on.

        Its order gets the `BrokenModel` that the scan has for it, and so fails.
        """
        found = {one.name: one for one in result.models}
        for order in orders:
            if order.desired_source is not None:
                continue
            if not self._history.is_kept_only_by_rollback(order.name):
                order.desired_source = found.get(order.name)

    def _is_overloaded(self) -> bool:
        return self._scans.full or self._staging.longest_backlog() >= MAX_WAITING_SCANS


def gather(count: int, finish: FinishChange) -> ReportOutcome:
    """Return a callback that collects `count` outcomes, and then passes them all to `finish`."""
    outcomes: list[Outcome] = []

    def report(outcome: Outcome) -> None:
        outcomes.append(outcome)
        if len(outcomes) == count:
            finish(sorted(outcomes, key=lambda one: one.model))

    if not count:
        finish(outcomes)
    return report
