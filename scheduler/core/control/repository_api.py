"""Triton's model repository API: loading or unloading one model, and the index of all.

Clients match on the first words of its errors, so each of them begins as Triton's does.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Final

from msgspec.structs import replace

from shoal.config.model import BrokenModel, Override
from shoal.errors import Code, quote
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import LoadModel, UnloadModel
from shoal.ipc.reports.history import HistoryAction
from shoal.ipc.reports.models import Change, IndexEntry, Outcome
from shoal.scheduler.core.control.models import STOPPING, FinishChange, ModelControl, gather
from shoal.scheduler.core.control.registry import ModelRegistry
from shoal.scheduler.core.control.request_queue import ControlQueue, ControlRequest
from shoal.scheduler.core.events import Scan, Scanned
from shoal.scheduler.core.limits import ControlPolicy
from shoal.scheduler.core.memory.cache import ResponseCache
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.models.orders import ChangeOrder
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.releases.staging import OrderStaging
from shoal.scheduler.core.releases.tied_changes import TiedChanges

_NOT_IN_EXPLICIT_MODE: Final = Failure(
    "explicit model load / unload is not allowed if polling is enabled, or in mode "
    "none: it needs --model-control-mode=explicit",
    Code.UNAVAILABLE,
)
_UPLOADS_NOT_ALLOWED: Final = Failure(
    "uploading model files runs their code, so it needs --allow-model-upload=true", Code.INVALID_ARG
)


class RepositoryApi:
    """Carries out the loads and unloads that clients, operators and models' own code ask for.

    A request normally waits in the `ControlQueue` while its models are changing. One from a model's
    code (`calling_model`) never waits, because the change that is under way may be waiting for that
    very code.
    """

    def __init__(
        self,
        policy: ControlPolicy,
        models: Mapping[str, ModelLifecycle],
        registry: ModelRegistry,
        *,
        cache: ResponseCache,
        control: ModelControl,
        history: ReleaseHistory,
        staging: OrderStaging,
        tied: TiedChanges,
        queue: ControlQueue,
    ) -> None:
        self._policy = policy
        self._models = models
        self._registry = registry
        self._cache = cache
        self._control = control
        self._history = history
        self._staging = staging
        self._tied = tied
        self._queue = queue
        registry.watch(lambda model: queue.review())

    def load(
        self,
        command: LoadModel,
        finish: FinishChange,
        calling_model: str | None = None,
        others: Sequence[str] = (),
    ) -> None:
        """Load or reload a model. `others` are loaded from the repository in the same change.

        Tied models that have changed are loaded too, except for an upload or a `calling_model`.
        """
        if command.files and not self._policy.allow_upload:
            finish(_UPLOADS_NOT_ALLOWED)
            return
        if self._policy.mode != "explicit":
            finish(_NOT_IN_EXPLICIT_MODE)
            return
        name, names = command.name, [command.name, *others]
        includes_tied = not (calling_model or command.files)
        newly_tied: list[str] = []  # The models that a scan showed the new files to be tied to.

        def plan(ticket: int) -> Scan:
            # A load ends the earlier overrides of the models that it names, but not of their steps.
            overrides = self._registry.overrides(without=names)
            if command.config_json:
                overrides[name] = Override(command.config_json)
            if command.files:  # An upload is stored for the one model that its scan names.
                return Scan(ticket, (name,), False, overrides, command.files)
            tied = [*self._tied.to_scan(names), *newly_tied] if includes_tied else []
            to_read = self._control.with_rollback_partners([*names, *tied])
            return Scan(ticket, to_read, False, overrides)

        def scanned(scan: Scan, result: Scanned) -> None:
            overrides = scan.overrides
            if result.upload_directory:
                uploaded = Override(command.config_json, result.upload_directory)
                overrides = overrides | {name: uploaded}
            elif failure := self._check_known(names, result.listing):
                fail(failure)
                return
            named, tied = self._tied.named_and_tied(
                self._control.with_rollback_partners(names), result
            )
            unscanned = self._tied.unscanned(names, scan, result) if includes_tied else []
            if unscanned:
                newly_tied.extend(unscanned)
                self._queue.enqueue(request, named)  # The queue scans again when its turn comes.
            elif calling_model or self._queue.admit(request, named):
                for one in names:
                    self._registry.get_or_create(one).mark_requested_by_name()
                    self._cache.invalidate(one)  # A load does this even if no file has changed.
                unreadable = {one.name for one in result.models if isinstance(one, BrokenModel)}
                answer = partial(loaded, unreadable)
                self._control.apply(named, result, answer, overrides, calling_model, tied)

        def loaded(unreadable: set[str], result: list[Outcome] | Failure) -> None:
            if isinstance(result, list):
                result = [_in_tritons_words(outcome, unreadable) for outcome in result]
            finish(result)

        def fail(failure: Failure) -> None:
            self._queue.leave(request)
            finish(failure)

        def scan_failed(failure: Failure) -> None:
            fail(Failure(_unreadable_message(name, failure.message), failure.code))

        size_bytes = sum(map(len, command.files.values()))
        begin = partial(self._control.scan, plan, scanned, scan_failed, size_bytes)
        request = ControlRequest(name, begin, fail, size_bytes)
        begin()

    def unload(
        self, command: UnloadModel, finish: FinishChange, calling_model: str | None = None
    ) -> None:
        """Unload a model.

        A client's unload waits for a load that is under way. One from an operator or from a
        `calling_model` cancels that load.
        """
        name = command.name
        # An operator may do this in any mode, since the model has no files that could be removed.
        allowed_in_any_mode = command.by_operator and self._history.is_kept_only_by_rollback(name)
        if self._policy.mode != "explicit" and not allowed_in_any_mode:
            finish(_NOT_IN_EXPLICIT_MODE)
            return

        def scanned(scan: Scan, result: Scanned) -> None:
            names = [name] if name in self._models else []
            if command.dependents:
                names = self._registry.with_unshared_steps(names)
            if command.by_operator:
                self._queue.cancel_loads_of(name)
            elif not (calling_model or self._queue.admit(request, [name, *names])):
                return
            has_left_repository = not result.error and name not in result.listing
            if has_left_repository and self._history.is_kept_only_by_rollback(name):
                self._history.drop_rollback_hold(name)  # Otherwise a restart would load it again.
            report = gather(len(names), finish)
            orders = [
                ChangeOrder(one, None, None, report, action=HistoryAction.UNLOAD) for one in names
            ]
            self._staging.add(orders, self._control.carry_out, as_one_group=True)

        def fail(failure: Failure) -> None:
            self._queue.leave(request)
            finish(failure)

        begin = partial(self._control.scan_listing, scanned, fail)
        request = ControlRequest(name, begin, fail, is_load=False)
        begin()

    def index(self, finish: Callable[[list[IndexEntry] | Failure], None]) -> None:
        """List every model that is in the repository or has been loaded, with its versions."""

        def scanned(scan: Scan, result: Scanned) -> None:
            self._registry.forget_unused(result.listing)
            names = sorted({*result.listing, *self._models})
            known = {name: model.index() for name, model in self._models.items()}
            finish([entry for name in names for entry in known.get(name) or [IndexEntry(name)]])

        self._control.scan_listing(scanned, finish)

    def close(self) -> None:
        """Fail the requests that are waiting for their turn, because the server is stopping."""
        self._queue.fail_all(Failure(STOPPING, Code.UNAVAILABLE))

    def _check_known(self, names: Sequence[str], listing: Collection[str]) -> Failure | None:
        """Return the error for the first of these models that the server knows nothing of."""
        for name in names:
            if not (
                name in listing or name in self._models or self._history.rollback_hold_of(name)
            ):
                message = _unreadable_message(name, "it is not in the repository")
                return Failure(message, Code.INVALID_ARG)
        return None


def _unreadable_message(name: str, cause: str) -> str:
    return f"failed to load {quote(name)}, failed to poll from model repository: {cause}"


def _in_tritons_words(outcome: Outcome, unreadable: Collection[str]) -> Outcome:
    """Reword a failure from `ModelLifecycle.note_failure` as Triton would put it.

    `unreadable` names the models that the scan could not read.
    """
    if outcome.change is not Change.FAILED:
        return outcome
    name = outcome.model
    rest = outcome.reason.removeprefix(f"cannot load model {name!r}")
    if rest.startswith(" version "):
        version, _, cause = rest.partition(": ")
        reason = f"load failed for model {name!r}:{version} failed to load: {cause}"
    elif name in unreadable:
        reason = _unreadable_message(name, rest.removeprefix(": "))
    else:
        reason = f"failed to load {name!r}: {rest.removeprefix(': ')}"
    return replace(outcome, reason=reason)
