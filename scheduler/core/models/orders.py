"""What is asked of one model by a reload, a load, an unload, a rollback or a rollout."""

from collections.abc import Callable

from msgspec import Struct

from shoal.config.model import BrokenModel, ModelSource, Override
from shoal.ipc.reports.history import NO_RELEASE, UNREADABLE, HistoryAction, RollbackHold
from shoal.ipc.reports.models import Outcome

Found = ModelSource | BrokenModel
Report = Callable[[Outcome], None]


class Rewind(Struct, frozen=True):
    """One model's part in a rollback."""

    release: str
    undo_from: int | None  # Its history is undone from this switch on. None adds to it instead.


class ChangeOrder(Struct, eq=False):
    name: str
    scanned: Found | None  # What the repository holds. None if the model is not there.
    source: Found | None  # What is to serve, which starts as the same. None unloads.
    report: Report
    override: Override | None = None
    action: HistoryAction = HistoryAction.LOAD
    rewind: Rewind | None = None
    asked_by: str = ""  # The model whose code asked for it, if one did.
    # The rest is filled in on its way.
    in_repository: str | None = None  # The release that `scanned` turned out to be.
    hold: RollbackHold | None = None  # The one that is in force once it has been carried out.
    unplaced: Found | None = None  # `source`, before its devices were chosen.
    number: int = 0  # Of its switch, in the history.
    companions: "list[ChangeOrder]" = []  # First loads with its number, which do not wait for it.


def release_of(found: Found | None) -> str:
    if found is None:
        return NO_RELEASE
    return found.files.release if isinstance(found, ModelSource) else UNREADABLE
