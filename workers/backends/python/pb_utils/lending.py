"""Lends a model tensors that lie in shared memory, and copies those that it keeps too long.

A model may write to its inputs and keep them, but they arrive as views of shared memory that is
soon reused. A small input is simply copied. A large one is *lent*: it is made private only when the
model first reads it, or when the batch ends if the model still refers to it. Even then
`copy_on_write` usually avoids the copy. A response's large outputs, which are copied straight to
shared memory (see `shoal.workers.outputs.staging`), are lent in the same way.

A forked child has no shared memory. So before a fork every loan is ended, and no more are made.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Final, Protocol

from shoal.ipc.shm.tensors import Array
from shoal.workers.backends.interface import Request
from shoal.workers.backends.python.pb_utils.copy_on_write import MIN_BYTES, CopyOnWriteInputs
from shoal.workers.backends.python.pb_utils.tensor import Tensor, unchecked_tensor
from shoal.workers.process.forks import before_every_fork

# The lenders that have lent something, and so must act before a fork.
_lenders: Final["weakref.WeakSet[TensorLender]"] = weakref.WeakSet()
_watching_forks = False


class OutputStager(Protocol):
    def stage(self, name: str, array: Array) -> Array | None:
        """Return a copy of the output in shared memory, or None if it cannot be put there."""


class _LentTensor(Tensor):
    """A tensor that is a view of shared memory until its array is first asked for."""

    __slots__ = ("_is_view", "_lender")

    def __init__(self, name: str, view: Array, lender: "TensorLender") -> None:
        self._name = name
        self._array = view
        self._is_view = True
        self._lender = lender

    def as_numpy(self) -> Array:
        # Test before locking, because a forked child may inherit the lock in its held state.
        if self._is_view:
            with self._lender.lock:
                if self._is_view:
                    self._array = self._lender.pages.private_array(self._array)
                    self._is_view = False
        return self._array

    _on_host = as_numpy

    def _snapshot(self) -> Tensor:
        if self._is_view:
            with self._lender.lock:
                if self._is_view:  # Nothing can change these values, so they need no copy.
                    return self._lender.lend(self._name, self._array)
        return super()._snapshot()


class TensorLender:
    """Makes the tensors of one model's batches, and ends their loans after each batch."""

    def __init__(self) -> None:
        # NumPy lets other threads run while it copies. The lock gives threads that read one input
        # the same copy, and keeps a loan from ending halfway through a copy.
        self.lock = threading.RLock()
        self.pages = CopyOnWriteInputs()
        self._lent: list[_LentTensor] = []
        self._is_watched = False  # Whether this lender is in `_lenders`.
        self._has_forked = self._has_copied_all = False
        self._staging: OutputStager | None = None
        self._requests: Sequence[Request] = ()
        self._staged: list[str] = []  # The name of each output that was staged in this batch.

    def lend(self, name: str, view: Array) -> Tensor:
        """Return a tensor of `view` that the model may write to and keep."""
        if view.nbytes >= MIN_BYTES and not self._has_forked:
            if not self._is_watched:
                _watch_forks(self)
            with self.lock:
                if not self._has_forked:
                    self._lent.append(_LentTensor(name, view, self))
                    return self._lent[-1]
        return unchecked_tensor(name, view.copy())

    def start_staging(self, staging: OutputStager, requests: Sequence[Request]) -> None:
        """Stage the large outputs of this batch's responses, until the next `end_loans`."""
        self._requests, self._staging = requests, staging

    def stage(self, name: str, array: Array) -> Tensor | None:
        """Copy a large output to shared memory, or return None if no reply is likely to use it."""
        if self._staging is None or self._has_forked:
            return None
        if not self._is_watched:
            _watch_forks(self)  # This comes first, so that a fork waits for the lock below.
        with self.lock:
            wanted = 0
            for request in self._requests:
                wanted += name in request.outputs
            if (staging := self._staging) is None or self._staged.count(name) >= wanted:
                return None
            if (staged := staging.stage(name, array)) is None:
                return None
            self._staged.append(name)
            return self.lend(name, staged)

    def end_loans(self) -> None:
        """End every loan. Afterwards nothing that the model can reach is in shared memory."""
        # This method and `stage` each write their own field before they read the other's, so
        # without the lock at least one of them sees what the other did.
        self._staging, self._requests = None, ()
        if not self._is_watched:  # Most models never have a large tensor.
            return
        with self.lock:
            self._staged.clear()
            unread = []
            # Drop our references. A tensor that survives is one that the model has kept.
            while self._lent:
                if self._lent[-1]._is_view:
                    unread.append(weakref.ref(self._lent[-1]))
                del self._lent[-1]
            for reference in unread:
                if (kept := reference()) is not None:
                    kept.as_numpy()
            if self.pages.loans:
                self.pages.end_batch()

    def before_fork(self) -> None:
        # This may be a forked child, which inherited the lock in its held state.
        if self._has_copied_all:
            return
        with self.lock:
            self._has_forked = True
            self.pages.switch_to_copies()
            for tensor in self._lent:
                tensor.as_numpy()
            self._has_copied_all = True


def _watch_forks(lender: TensorLender) -> None:
    """Have forks end this lender's loans.

    This waits until the first loan, so that a fork in `initialize` does not turn lending off.
    """
    global _watching_forks
    _lenders.add(lender)
    if not _watching_forks:
        _watching_forks = True
        before_every_fork(_before_fork)
    lender._is_watched = True


def _before_fork() -> None:
    for lender in list(_lenders):
        lender.before_fork()
