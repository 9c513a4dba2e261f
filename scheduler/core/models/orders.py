"""An order is what a reload, a load, an unload, a rollback or a rollout asks of one model."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from shoal.config.model import BrokenModel, ModelSource, Override
from shoal.ipc.reports.history import NO_RELEASE, UNREADABLE, HistoryAction, RollbackHold
from shoal.ipc.reports.models import Outcome

# What a scan made of one model's files: a source that can be loaded, or the reason for none.
ScannedModel = ModelSource | BrokenModel
# Receives the outcome of one order.
ReportOutcome = Callable[[Outcome], None]


class RollbackTarget(Struct, frozen=True):
    """Where a rollback takes one model."""

    release: str  # The release to serve. `NO_RELEASE` unloads the model.
    # The model's history entries from this switch number on are marked as undone. With None,
    # nothing is undone, and the release is recorded like an ordinary load.
    undo_from_switch: int | None


class ChangeOrder(Struct, eq=False):
    """A request that one model should serve a certain source, or nothing.

    `control` makes an order, `releases.staging.OrderStaging` settles its release,
    `releases.planner.SwitchPlanner` chooses its devices and its switch, and the `Switch` carries it
    out. It is a plain record, and each of them writes to it while it has it.
    """

    name: str  # The model's name.
    # What the scan found in the repository, or None if the model is not there.
    repository_source: ScannedModel | None
    # What the model should serve. None unloads it, and a `BrokenModel` fails the order. It starts
    # as `repository_source`. Staging replaces it with its snapshot, or with the release that a
    # rollback asks for, and the planner adds the devices.
    desired_source: ScannedModel | None
    report: ReportOutcome  # Called with the outcome when the order has succeeded or failed.
    override: Override | None = None  # The configuration or files that a load request sent.
    action: HistoryAction = HistoryAction.LOAD  # The kind of command that made the order.
    rollback: RollbackTarget | None = None  # Set by `ReleaseCommands`, only for a rollback.
    calling_model: str | None = None  # Set if a model's own code asked for the load.

    # The release that the repository holds. Staging sets it once the snapshot has been taken.
    repository_release: str | None = None
    # The rollback hold that will be in force after the order. Staging carries an existing one over,
    # and the planner makes one for a new rollback.
    rollback_hold: RollbackHold | None = None
    # `desired_source` as it was before the planner chose its devices.
    unplaced_source: ScannedModel | None = None
    # The number under which the history records the change. It is 0 until the planner sets it.
    switch_number: int = 0
    # If this is a first load, the planner lists here the first loads that are tied to it, itself
    # included. They do not wait for each other, but share a number so that they roll back together.
    tied_first_loads: "list[ChangeOrder]" = []


def release_of(model: ScannedModel | None) -> str:
    """Return the id of a scanned model's release, or `NO_RELEASE` or `UNREADABLE`."""
    if model is None:
        return NO_RELEASE
    return model.files.release if isinstance(model, ModelSource) else UNREADABLE


def desired_sources(orders: Iterable[ChangeOrder]) -> list[ModelSource]:
    """Return the sources that the orders would load, leaving out unloads and broken models."""
    return [one.desired_source for one in orders if isinstance(one.desired_source, ModelSource)]
