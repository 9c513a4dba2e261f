"""Turns start-up, reloads and the repository API into orders for models."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Final

from shoal.config.model import BrokenModel, Override
from shoal.errors import Code, quote
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import LoadModel, UnloadModel
from shoal.ipc.reports.history import NO_RELEASE, HistoryAction
from shoal.ipc.reports.models import Change, IndexEntry, Outcome
from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.control.load_errors import in_tritons_words, unreadable
from shoal.scheduler.core.control.request_queue import TOO_MANY, ControlQueue, ControlRequest
from shoal.scheduler.core.control.scans import MAX_WAITING_SCANS, Scans
from shoal.scheduler.core.events import Reloading, Scan, Scanned, Started
from shoal.scheduler.core.limits import ControlPolicy
from shoal.scheduler.core.memory.cache import ResponseCache
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.models.orders import ChangeOrder, Report
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.pools.pool import pools_among
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.releases.staging import OrderStaging
from shoal.scheduler.core.releases.switches import Switches
from shoal.scheduler.core.releases.tied_changes import TiedChanges

Finish = Callable[[list[Outcome] | Failure], None]
ModelFactory = Callable[[str, Callable[[ModelLifecycle], None]], ModelLifecycle]
OnScan = Callable[[Scan, Scanned], None]

STOPPING: Final = "the server is stopping"
_MAX_REMEMBERED_MODELS: Final = 1024  # That are neither loaded nor in the repository.


class ModelControl:
    def __init__(
        self,
        policy: ControlPolicy,
        models: dict[str, ModelLifecycle],
        create_model: ModelFactory,
        *,
        outbox: Outbox,
        cache: ResponseCache,
        catalog: CatalogPublisher,
        history: ReleaseHistory,
        scans: Scans,
        staging: OrderStaging,
        switches: Switches,
        tied: TiedChanges,
        queue: ControlQueue,
    ) -> None:
        self.closed = False
        self._policy = policy
        self._models = models
        self._create_model = create_model
        self._outbox = outbox
        self._cache = cache
        self._catalog = catalog
        self._history = history
        self._scans = scans
        self._staging = staging
        self._switches = switches
        self._tied = tied
        self._queue = queue
        self._watchers: list[Callable[[ModelLifecycle], None]] = []
        self._reloads = 0  # Under way.

    def watch_models(self, callback: Callable[[ModelLifecycle], None]) -> None:
        """Call back whenever anything about a model has changed."""
        self._watchers.append(callback)

    def start(self, then: Callable[[Scanned], None]) -> None:
        policy = self._policy
        everything = policy.mode != "explicit" or policy.startup_models == ("*",)
        names = () if everything else tuple(dict.fromkeys(policy.startup_models))

        def scanned(scan: Scan, result: Scanned) -> None:
            holds = self._history.holds()
            found = {one.name: one for one in result.models}
            wanted = list(dict.fromkeys([*found, *(holds if everything else ())]))
            orders = self.orders_for(wanted, result, gather(len(wanted), finish))
            for order in orders:
                self._models[order.name].require(by_name=everything or order.name in names)
                if order.source is None and order.name not in holds:
                    order.source = found[order.name]  # It says that there is no such model.
            then(result)
            self._staging.add(orders, self._carry_out)

        def finish(result: list[Outcome] | Failure) -> None:
            self._catalog.set_unready("starting", False)
            started = Started(result) if isinstance(result, list) else Started([], result.message)
            self._catalog.when_seen(lambda: self._outbox.do(started))

        self._scan(lambda ticket: Scan(ticket, self._with_held(names), everything), scanned, finish)

    def reload(self, names: Sequence[str], finish: Finish) -> None:
        """With no names, all: the whole repository or, in explicit mode, the loaded models."""
        explicit = self._policy.mode == "explicit"
        newly_tied: list[str] = []

        def plan(ticket: int) -> Scan:
            if not (explicit or names):
                return Scan(ticket, everything=True)
            chosen = [*names, *self._tied.to_scan(names), *newly_tied] if names else self.wanted()
            return Scan(ticket, self._with_held(chosen), False, self._overrides())

        def scanned(scan: Scan, result: Scanned) -> None:
            wanted = self.wanted()
            for name in names:
                if name not in wanted and (explicit or name not in result.listing):
                    place = (
                        "loaded; use `shoal load`"
                        if name in result.listing
                        else "in the repository"
                    )
                    finished(Failure(f"model {quote(name)} is not {place}", Code.NOT_FOUND))
                    return
            if not names:
                found = [*(one.name for one in result.models), *(wanted if scan.everything else ())]
                self.apply(found, result, finished, scan.overrides)
            elif more := self._tied.unscanned(names, scan, result):
                newly_tied.extend(more)
                self._scan(plan, scanned, finished)
            else:
                named, tied = self._tied.divide(self._with_held(names), result)
                self.apply(named, result, finished, scan.overrides, tied=tied)

        def finished(result: list[Outcome] | Failure) -> None:
            self._reloads -= 1
            self._outbox.do(Reloading(self._reloads))
            finish(result)

        self._reloads += 1
        self._outbox.do(Reloading(self._reloads))
        self._scan(plan, scanned, finished)

    def load(
        self, command: LoadModel, finish: Finish, asked_by: str = "", others: Sequence[str] = ()
    ) -> None:
        """`others` are loaded from the repository in the same change.

        `asked_by` is the model whose code asks. A change that is under way may be waiting for that
        very code, so its request waits for no turn, and takes no tied model along.
        """
        name, names = command.name, [command.name, *others]
        if command.files and not self._policy.allow_upload:
            reason = "uploading model files runs their code, so it needs --allow-model-upload=true"
            finish(Failure(reason, Code.INVALID_ARG))
            return
        takes_tied = not (asked_by or command.files)
        newly_tied: list[str] = []

        def plan(ticket: int) -> Scan:
            # What an earlier load gave these models ends. An ensemble's steps keep theirs.
            overrides = {one: given for one, given in self._overrides().items() if one not in names}
            if command.config_json:
                overrides[name] = Override(command.config_json)
            if command.files:  # An upload is stored for the one model that its scan names.
                return Scan(ticket, (name,), False, overrides, command.files)
            tied = [*self._tied.to_scan(names), *newly_tied] if takes_tied else []
            return Scan(ticket, self._with_held([*names, *tied]), False, overrides)

        def scanned(scan: Scan, result: Scanned) -> None:
            overrides = scan.overrides
            if result.upload_directory:
                overrides = overrides | {
                    name: Override(command.config_json, result.upload_directory)
                }
            for one in names:
                known = one in self._models or self._history.hold_on(one)
                if not (one in result.listing or known or result.upload_directory):
                    fail(Failure(unreadable(one, "it is not in the repository"), Code.INVALID_ARG))
                    return
            named, tied = self._tied.divide(self._with_held(names), result)
            if takes_tied and (more := self._tied.unscanned(names, scan, result)):
                newly_tied.extend(more)
                self._queue.wait(request, named)
            elif asked_by or self._queue.take(request, named):
                for one in names:
                    self._model(one).mark_named()
                    self._cache.invalidate(one)  # Even if its files are as they were.
                unread = {one.name for one in result.models if isinstance(one, BrokenModel)}
                self.apply(named, result, partial(loaded, unread), overrides, asked_by, tied)

        def loaded(unread: set[str], result: list[Outcome] | Failure) -> None:
            if isinstance(result, list):
                result = [in_tritons_words(outcome, unread) for outcome in result]
            finish(result)

        def fail(failure: Failure) -> None:
            self._queue.leave(request)
            finish(failure)

        def scan_failed(failure: Failure) -> None:
            fail(Failure(unreadable(name, failure.message), failure.code))

        size_bytes = sum(map(len, command.files.values()))
        begin = partial(self._scan, plan, scanned, scan_failed, size_bytes)
        request = ControlRequest(name, begin, fail, size_bytes)
        if self._explicit(finish):
            begin()

    def unload(self, command: UnloadModel, finish: Finish, asked_by: str = "") -> None:
        """A client's unload waits for a load that is under way. An operator's cancels it.

        So does one from the code of the model `asked_by`, which that load may be waiting for.
        """

        def begin() -> None:
            if self._has_room(fail):
                self._scans.request(Scan, scanned)

        def scanned(scan: Scan, result: Scanned) -> None:  # Even if the repository is unreadable.
            names = [command.name] if command.name in self._models else []
            names = self._with_steps(names) if command.dependents else names
            if command.by_operator:
                self._queue.cancel_for(command.name)
            elif not (asked_by or self._queue.take(request, [command.name, *names])):
                return
            has_left = not result.error and command.name not in result.listing
            if has_left and self._held_as_absent(command.name):
                self._history.drop_hold(command.name)  # Or a restart would bring it back.
            report = gather(len(names), finish)
            orders = [
                ChangeOrder(name, None, None, report, action=HistoryAction.UNLOAD) for name in names
            ]
            self._staging.add(orders, self._carry_out, whole=True)

        def fail(failure: Failure) -> None:
            self._queue.leave(request)
            finish(failure)

        request = ControlRequest(command.name, begin, fail, is_load=False)
        # In other modes, nothing else could remove a model that only a rollback keeps.
        only_way = command.by_operator and self._held_as_absent(command.name)
        if only_way or self._explicit(finish):
            begin()

    def index(self, finish: Callable[[list[IndexEntry] | Failure], None]) -> None:
        def scanned(scan: Scan, result: Scanned) -> None:
            self._forget_strays(result.listing)
            names = sorted({*result.listing, *self._models})
            known = {name: model.index() for name, model in self._models.items()}
            finish([entry for name in names for entry in known.get(name) or [IndexEntry(name)]])

        if self._has_room(finish):
            self._scans.request(Scan, scanned)

    def close(self) -> None:
        """The server is stopping: nothing more is loaded."""
        self.closed = True
        self._queue.fail_all(Failure(STOPPING, Code.UNAVAILABLE))
        self._staging.fail_snapshots(STOPPING)

    def note_caller(self, name: str) -> None:
        """The model's code has been seen to call a model that it had not called before."""
        self._history.note_calls(name)
        for pool in pools_among(self._models[name].generations()):
            pool.expect_calls()

    def wanted(self) -> list[str]:
        return [name for name, model in self._models.items() if model.wanted]

    def apply(
        self,
        names: Iterable[str],
        result: Scanned,
        finish: Finish,
        overrides: dict[str, Override] | None = None,
        asked_by: str = "",
        tied: Sequence[str] = (),
    ) -> None:
        """Make these models what the scan found them to be, with those of `tied` that follow."""
        named = dict.fromkeys(names)

        def finished(result: list[Outcome] | Failure) -> None:
            if isinstance(result, list):
                result = [o for o in result if o.model in named or o.change is not Change.UNCHANGED]
            finish(result)

        def carry_out_needed(orders: list[ChangeOrder]) -> None:
            self._carry_out(self._tied.needed(named, orders))

        report = gather(len(named) + len(tied), finished)
        orders = self.orders_for([*named, *tied], result, report, overrides)
        found = {one.name: one for one in result.models}
        for order in orders:
            order.asked_by = asked_by
            # In explicit mode only a request unloads, so a model whose files have left fails.
            missing = order.source is None and not self._held_as_absent(order.name)
            if missing and self._policy.mode == "explicit" and order.name in found:
                order.source = found[order.name]
        self._staging.add(orders, carry_out_needed if tied else self._carry_out, whole=bool(tied))

    def orders_for(
        self,
        names: Iterable[str],
        result: Scanned,
        report: Report,
        overrides: dict[str, Override] | None = None,
    ) -> list[ChangeOrder]:
        found, listed = {one.name: one for one in result.models}, set(result.listing)
        orders = []
        for name in names:
            override = (overrides or {}).get(name)
            scanned = (
                found.get(name) if name in listed or (override and override.directory) else None
            )
            orders.append(ChangeOrder(self._model(name).name, scanned, scanned, report, override))
        return orders

    def scan_models(
        self,
        names: Callable[[], Sequence[str]],
        scanned: OnScan,
        fail: Callable[[Failure], None],
        even_if_unreadable: bool = False,
        without_overrides: Collection[str] = (),
    ) -> None:
        """`names` is called when the scan's turn comes."""

        def plan(ticket: int) -> Scan:
            overrides = self._overrides()
            for name in without_overrides:
                overrides.pop(name, None)
            return Scan(ticket, tuple(names()), False, overrides)

        self._scan(plan, scanned, fail, even_if_unreadable=even_if_unreadable)

    def unless_stopping(self, orders: list[ChangeOrder]) -> list[ChangeOrder]:
        """Once the server is stopping, loads among them fail."""
        for order in orders:
            if self.closed and order.source is not None:
                order.source = BrokenModel(order.name, STOPPING)
        return orders

    def _carry_out(self, orders: list[ChangeOrder]) -> None:
        self._switches.carry_out(self.unless_stopping(orders))

    def _overrides(self) -> dict[str, Override]:
        return {name: model.override for name, model in self._models.items() if model.override}

    def _with_held(self, names: Sequence[str]) -> tuple[str, ...]:
        """Add those that were rolled back with them: a change to one's files frees all."""
        wanted = self.wanted()
        others = self._history.held_with(names)
        more = [name for name in others if name in wanted or self._held_as_absent(name)]
        return tuple(dict.fromkeys([*names, *more]))

    def _held_as_absent(self, name: str) -> bool:
        """Whether a rollback serves it though its files have left the repository."""
        hold = self._history.hold_on(name)
        return hold is not None and NO_RELEASE in hold.instead_of

    def _with_steps(self, names: list[str]) -> list[str]:
        """Add the models that were loaded only for these, and that no other ensemble needs."""
        while True:
            staying = [self._models[name] for name in self.wanted() if name not in names]
            needed = {used for model in staying for used in model.uses}
            freed = {used for name in names for used in self._models[name].uses} - needed
            more = [model.name for model in staying if model.name in freed and not model.named]
            if not more:
                return names
            names = names + more

    def _scan(
        self,
        plan: Callable[[int], Scan],
        scanned: OnScan,
        fail: Callable[[Failure], None],
        size_bytes: int = 0,
        even_if_unreadable: bool = False,
    ) -> None:
        def checked(scan: Scan, result: Scanned) -> None:
            if self.closed:
                fail(Failure(STOPPING, Code.UNAVAILABLE))
            elif result.error and not even_if_unreadable:
                fail(Failure(result.error, Code.INVALID_ARG))
            else:
                self._forget_strays(result.listing)
                scanned(scan, result)

        if self._has_room(fail):
            self._scans.request(plan, checked, size_bytes)

    def _explicit(self, finish: Finish) -> bool:
        if self._policy.mode != "explicit":
            reason = (  # Clients match on the first part, which is Triton's.
                "explicit model load / unload is not allowed if polling is enabled, or in mode "
                "none: it needs --model-control-mode=explicit"
            )
            finish(Failure(reason, Code.UNAVAILABLE))
        return self._policy.mode == "explicit"

    def _has_room(self, finish: Callable[[Failure], None]) -> bool:
        if full := self._scans.full or len(self._staging) >= MAX_WAITING_SCANS:
            finish(TOO_MANY)
        return not full

    def _model(self, name: str) -> ModelLifecycle:
        if name not in self._models:
            self._models[name] = self._create_model(name, self._model_changed)
        return self._models[name]

    def _model_changed(self, model: ModelLifecycle) -> None:
        self._queue.review()
        for callback in self._watchers:
            callback(model)

    def _forget_strays(self, listing: Iterable[str]) -> None:
        if len(self._models) > _MAX_REMEMBERED_MODELS:
            for name in sorted(self._models.keys() - listing):
                model = self._models[name]
                if not (model.wanted or model.staged or model.switch or model.generations()):
                    del self._models[name]


def gather(count: int, finish: Finish) -> Report:
    """Return a report that calls `finish` once it has been given `count` outcomes."""
    outcomes: list[Outcome] = []

    def report(outcome: Outcome) -> None:
        outcomes.append(outcome)
        if len(outcomes) == count:
            finish(sorted(outcomes, key=lambda one: one.model))

    if not count:
        finish(outcomes)
    return report
