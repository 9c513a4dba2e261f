"""How an oversized request is cut into pieces, and when their outputs can be joined again.

These rules keep no state, so `shoal.testing` uses them too.
"""

from collections import Counter
from collections.abc import Sequence

from shoal.errors import Code, ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.inference import TensorRef


def piece_rows(rows: int, max_rows: int) -> list[range]:
    """Return the rows of each piece of a request."""
    return [range(start, min(start + max_rows, rows)) for start in range(0, rows, max_rows)]


def piece_failure(rows: range, failure: Failure) -> Failure:
    """Return the failure of a whole request, given that of its piece with these rows."""
    return Failure(f"in rows {rows[0]} to {rows[-1]}: {failure.message}", failure.code)


def check_rejoinable(
    label: str, pieces: Sequence[range], outputs: Sequence[Sequence[TensorRef]]
) -> None:
    """Raise `ShoalError` unless each piece gave the same outputs, with one row for each of its own.

    `pieces` has the rows of each piece, and `outputs` has its outputs. `label` names the model.
    """
    firsts: dict[str, TensorRef] = {}
    for rows, tensors in zip(pieces, outputs, strict=True):
        for tensor in tensors:
            first = firsts.setdefault(tensor.name, tensor)
            expected = (len(rows), *first.shape[1:])
            if (tensor.datatype, tensor.shape) != (first.datatype, expected):
                found = f"{tensor.datatype} {list(tensor.shape)} from row {rows.start}"
                wanted = f"{first.datatype} {list(expected)}"
                raise _mismatch(label, tensor.name, f"is {found}, not {wanted}")
    for name, count in Counter(tensor.name for tensors in outputs for tensor in tensors).items():
        if count < len(pieces):
            raise _mismatch(label, name, "was given for some rows only")


def _mismatch(label: str, name: str, problem: str) -> ShoalError:
    message = f"{label} cannot rejoin the request that it split: output {name!r} {problem}"
    return ShoalError(message, Code.INTERNAL)
