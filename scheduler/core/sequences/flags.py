"""Reads what a request says about its sequence."""

from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START, Infer

SequenceId = int | str


def id_of(infer: Infer) -> SequenceId:
    """The request's sequence id, or 0 if it has none."""
    return infer.details.correlation_id if infer.details else 0


def starts(infer: Infer) -> bool:
    return bool(infer.details and infer.details.flags & SEQUENCE_START)


def ends(infer: Infer) -> bool:
    return bool(infer.details and infer.details.flags & SEQUENCE_END)


def did_not_run(reason: str) -> str:
    """Why a sequence is aborted, given why one of its requests was refused or lost."""
    return f"a request of it did not run ({reason})"
