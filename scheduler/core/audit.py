"""The audit records of commands, signals and models' own calls that change the server.

A frontend writes those of its clients itself, since only it knows their addresses.
"""

from shoal.ipc import messages
from shoal.ipc.messages import Command, Failure
from shoal.ipc.reports import Change, Outcome


def describe_change(command: Command) -> tuple[str, dict[str, str]] | None:
    """The action and its fields, or None if the command only reads."""
    match command:
        case messages.LoadModel(name):
            return "load model", {"model": name}
        case messages.LoadModels(names):
            return "load model", {"model": ",".join(names)}
        case messages.UnloadModel(name):
            return "unload model", {"model": name}
        case messages.Reload(names):
            return "reload", {"model": ",".join(names)} if names else {}
        case messages.Rollback(name):
            return "roll back", {"model": name}
        case messages.StartRollout(name):
            return "start rollout", {"model": name}
        case messages.SetDraining(draining):
            return "drain" if draining else "undrain", {}
        case messages.GetGpus(restore) if restore:
            return "restore GPU", {"gpu": restore}
    return None


def describe_outcome(failure: Failure | None, outcomes: list[Outcome]) -> str:
    if failure is not None:
        return f"failed: {failure.message}"
    failed = [one.model for one in outcomes if one.change is Change.FAILED]
    return f"failed: for {', '.join(failed)}" if failed else "done"
