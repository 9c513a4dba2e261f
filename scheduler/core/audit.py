"""The audit records of commands, signals and models' own calls that change the server.

A frontend writes those of its clients itself, since only it knows their addresses.
"""

from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import (
    AnyCommand,
    ChangeReply,
    CommandReply,
    GetGpus,
    LoadModel,
    LoadModels,
    Reload,
    Rollback,
    SetDraining,
    StartRollout,
    UnloadModel,
)
from shoal.ipc.reports.models import Change


def describe_change(command: AnyCommand) -> tuple[str, dict[str, str]] | None:
    """The action and its fields, or None if the command only reads."""
    match command:
        case LoadModel(name):
            return "load model", {"model": name}
        case LoadModels(names):
            return "load model", {"model": ",".join(names)}
        case UnloadModel(name):
            return "unload model", {"model": name}
        case Reload(names):
            return "reload", {"model": ",".join(names)} if names else {}
        case Rollback(name):
            return "roll back", {"model": name}
        case StartRollout(name):
            return "start rollout", {"model": name}
        case SetDraining(draining):
            return "drain" if draining else "undrain", {}
        case GetGpus(restore) if restore:
            return "restore GPU", {"gpu": restore}
    return None


def describe_outcome(result: CommandReply | Failure) -> str:
    if isinstance(result, Failure):
        return f"failed: {result.message}"
    outcomes = result.outcomes if isinstance(result, ChangeReply) else []
    failed = [one.model for one in outcomes if one.change is Change.FAILED]
    return f"failed: for {', '.join(failed)}" if failed else "done"
