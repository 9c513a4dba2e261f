"""Implicit state: tensors that a worker wrote, held until their sequence's next request."""

from collections.abc import Collection, Hashable

from shoal.config.scheduling import StateSpec
from shoal.ipc.messages.inference import TensorRef
from shoal.scheduler.core.memory.ledger import Ledger


class StateBudget:
    """Holds the state of all sequences of all models, within one share of the shared memory."""

    def __init__(self, budget_bytes: int, ledger: Ledger) -> None:
        self.budget_bytes = budget_bytes
        self.used_bytes = 0
        self._ledger = ledger

    def update(self, state: dict[str, TensorRef], new: list[TensorRef]) -> bool:
        """Put the `new` tensors in `state`, in place of those with the same names.

        If that would exceed the budget, free the new tensors instead and return False.
        """
        updated = state | {tensor.name: tensor for tensor in new}
        growth_bytes = _size_bytes(updated.values()) - _size_bytes(state.values())
        if self.used_bytes + growth_bytes > self.budget_bytes:
            self._ledger.discard(new)
            return False
        self.used_bytes += growth_bytes
        self._ledger.hold(new)
        self._ledger.release([state[tensor.name] for tensor in new if tensor.name in state])
        state |= updated
        return True

    def clear(self, state: dict[str, TensorRef]) -> None:
        self.used_bytes -= _size_bytes(state.values())
        self._ledger.release(state.values())
        state.clear()


def shapes_of(
    state: dict[str, TensorRef], declared: tuple[StateSpec, ...], batched: bool
) -> Hashable:
    """The shapes of a sequence's state. Requests share a batch only if these are equal."""
    return tuple(
        state[one.input_name].shape[batched:] if one.input_name in state else one.initial_dims
        for one in declared
    )


def _size_bytes(tensors: Collection[TensorRef]) -> int:
    """A hold keeps a whole block, so count each block in full, and once."""
    return sum({tensor.block: tensor.block_bytes for tensor in tensors}.values())
