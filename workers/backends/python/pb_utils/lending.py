"""Tensors that lie in shared memory during a batch, and become the model's own if it keeps them.

A model may write to its inputs and keep them, but they arrive as views of shared memory that is
soon reused. A small input is simply copied. A large one is lent: it is copied when the model first
reads it, or when the loan ends if the model still refers to it. Even then the kernel does the
copying, and puts it off for as long as it can. The large outputs of a response that was staged (see
`shoal.workers.staging`) are lent in the same way.

A forked child has no shared memory. So before a fork every loan ends, and no other is ever made.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

from shoal.ipc.shm.tensors import Array
from shoal.workers.backends.interface import Request
from shoal.workers.backends.python.pb_utils.copy_on_write import MIN_BYTES, CopyOnWrite
from shoal.workers.backends.python.pb_utils.tensor import Tensor, unchecked_tensor
from shoal.workers.process.forks import before_every_fork

if TYPE_CHECKING:
    from shoal.workers.staging import Staging

_lenders: Final["weakref.WeakSet[Lender]"] = weakref.WeakSet()  # Those that have lent something.
_watching_forks = False


class _LentTensor(Tensor):
    __slots__ = ("_is_view", "_lender")

    def __init__(self, name: str, view: Array, lender: "Lender") -> None:
        self._name = name
        self._array = view
        self._is_view = True
        self._lender = lender

    def as_numpy(self) -> Array:
        if self._is_view:  # Tested first, since a fork may be born with the lock held.
            with self._lender.lock:
                if self._is_view:
                    self._array = self._lender.pages.private(self._array)
                    self._is_view = False
        return self._array

    _on_host = as_numpy

    def _snapshot(self) -> Tensor:
        if self._is_view:
            with self._lender.lock:
                if self._is_view:  # Nothing can change these values, so they need no copy.
                    return self._lender.lend(self._name, self._array)
        return super()._snapshot()


class Lender:
    def __init__(self) -> None:
        # NumPy lets other threads run while it copies. The lock gives threads that read one input
        # the same copy, and keeps a loan from ending halfway through a copy.
        self.lock = threading.RLock()
        self.pages = CopyOnWrite()
        self._lent: list[_LentTensor] = []
        self._is_watched = False  # Whether it is in `_lenders`.
        self._has_forked = self._has_copied_all = False
        self._staging: Staging | None = None
        self._requests: Sequence[Request] = ()
        self._staged: list[str] = []

    def lend(self, name: str, view: Array) -> Tensor:
        if view.nbytes >= MIN_BYTES and not self._has_forked:
            if not self._is_watched:
                _watch_forks(self)
            with self.lock:
                if not self._has_forked:
                    self._lent.append(_LentTensor(name, view, self))
                    return self._lent[-1]
        return unchecked_tensor(name, view.copy())

    def start_staging(self, staging: "Staging", requests: Sequence[Request]) -> None:
        """For the responses to this batch, until the next `recall`."""
        self._requests, self._staging = requests, staging

    def stage(self, name: str, array: Array) -> Tensor | None:
        """A copy of a large output in shared memory, if a reply is likely to use it."""
        if self._staging is None or self._has_forked:
            return None
        if not self._is_watched:
            _watch_forks(self)  # First, so that a fork waits for the lock.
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

    def recall(self) -> None:
        """End every loan. Afterwards nothing that the model can reach is in shared memory."""
        # This and `stage` each write before they read, so at least one of them sees the other.
        self._staging, self._requests = None, ()
        if not self._is_watched:  # Most models never have a large tensor.
            return
        with self.lock:
            self._staged.clear()
            unread = []
            while self._lent:  # Whatever outlives this, the model still refers to.
                if self._lent[-1]._is_view:
                    unread.append(weakref.ref(self._lent[-1]))
                del self._lent[-1]
            for reference in unread:
                if (kept := reference()) is not None:
                    kept.as_numpy()
            if self.pages.loans:
                self.pages.settle()

    def before_fork(self) -> None:
        if self._has_copied_all:  # Then this may be a child, which was born with the lock held.
            return
        with self.lock:
            self._has_forked = True
            self.pages.give_up()
            for tensor in self._lent:
                tensor.as_numpy()
            self._has_copied_all = True


def _watch_forks(lender: Lender) -> None:
    """Not until the first loan, so that a fork in `initialize` costs a model nothing."""
    global _watching_forks
    _lenders.add(lender)
    if not _watching_forks:
        _watching_forks = True
        before_every_fork(_before_fork)
    lender._is_watched = True


def _before_fork() -> None:
    for lender in list(_lenders):
        lender.before_fork()
