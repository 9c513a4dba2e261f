"""A named array."""

from typing import Any, Final

import numpy as np

from shoal.config.datatypes import BYTES
from shoal.errors import ShoalError
from shoal.ipc.shm.tensors import Array, datatype_of
from shoal.workers.backends.python.pb_utils import dlpack
from shoal.workers.backends.python.pb_utils.copy_on_write import MIN_BYTES
from shoal.workers.backends.python.pb_utils.datatypes import numpy_to_triton_type
from shoal.workers.backends.python.pb_utils.errors import TritonModelException, as_name, wrong_type
from shoal.workers.backends.python.pb_utils.runtime import runtime

_new: Final = object.__new__
_IMMUTABLE: Final = frozenset((bytes, str, np.bytes_, np.str_, int, float, bool))


class Tensor:
    __slots__ = ("__weakref__", "_array", "_name")

    def __init__(self, name: str, array: Array, /) -> None:
        # Exact types are the quickest to test for, and nearly always what a model passes.
        if type(array) is not np.ndarray:
            array = _plain_array(name, array)
        if type(name) is not str or not name:
            name = as_name(name, "a tensor's name")
        # Triton takes the values of such arrays at this point, so models reuse them afterwards.
        if array.dtype.kind not in "fiub" or not array.flags.c_contiguous:
            try:
                if datatype_of(array) == BYTES or not array.flags.c_contiguous:
                    array = array.copy()
            except ShoalError as error:
                raise TritonModelException(f"tensor {name!r}: {error.message}") from None
        self._name = name
        self._array = array

    @staticmethod
    def from_dlpack(name: str, source: object, /) -> "Tensor":
        """Wrap a DLPack capsule, or an object with `__dlpack__`, without a copy if contiguous."""
        name = as_name(name, "a tensor's name")
        capsule = dlpack.capsule_of(source)
        if dlpack.header(capsule).device_type not in dlpack.CUDA_DEVICE_TYPES:
            return Tensor(name, dlpack.to_array(capsule))
        from shoal.workers.backends.python.pb_utils.device_tensor import (
            DeviceTensor,  # It imports this module.
        )

        is_ordered = capsule is not source and hasattr(source, "__dlpack_device__")
        return DeviceTensor(name, capsule, is_ordered)

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def as_numpy(self) -> Array:
        """The same array on every call. BYTES inputs hold `bytes`; BF16 is `ml_dtypes.bfloat16`."""
        return self._array

    _on_host = as_numpy  # The values to send: unlike `as_numpy`, it works on a GPU's tensor too.

    def _snapshot(self) -> "Tensor":
        """The present values, in a tensor that no later write to this one's memory changes."""
        array = self._array
        if array.dtype.hasobject:
            return unchecked_tensor(self._name, _frozen_objects(array))
        if array.nbytes >= MIN_BYTES and (lender := runtime.lender) is not None:
            return lender.stage(self._name, array) or unchecked_tensor(self._name, array.copy())
        snapshot = _new(Tensor)  # `unchecked_tensor`, without the cost of calling it.
        snapshot._name = self._name
        snapshot._array = array.copy()
        return snapshot

    def to_dlpack(self) -> object:
        return dlpack.to_capsule(self.as_numpy())

    def __dlpack__(
        self,
        stream: object = None,
        *,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device not in (None, dlpack.CPU_DEVICE):
            raise BufferError(f"tensor {self._name!r} can only be exported to the CPU")
        return dlpack.to_capsule(self.as_numpy().copy() if copy else self.as_numpy())

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE

    def __reduce__(self) -> tuple[Any, ...]:
        # Going through `as_numpy` keeps a copy of an input from pointing into shared memory.
        return Tensor, (self._name, self.as_numpy())

    def __repr__(self) -> str:
        return f"<Tensor {self._name!r}: {self._array.dtype} {self.shape()}>"


def unchecked_tensor(name: str, array: Array) -> Tensor:
    """For the hot path, where both are known to be valid and the array is nobody else's."""
    tensor = _new(Tensor)
    tensor._name = name
    tensor._array = array
    return tensor


def _plain_array(name: object, array: object) -> Array:
    if not isinstance(array, np.ndarray):
        raise wrong_type(f"the data of tensor {name!r}", "a NumPy array", array)
    if hasattr(array, "filled") and np.ma.is_masked(array):
        raise TritonModelException(f"tensor {name!r} has masked elements; give it array.filled()")
    return np.asarray(array)


def _frozen_objects(array: Array) -> Array:
    """An element that could change, such as a dict, becomes the text that it would be sent as."""
    frozen = array.copy()
    elements = frozen.reshape(-1)
    if not _IMMUTABLE.issuperset(map(type, elements.tolist())):
        elements[:] = [one if isinstance(one, bytes) else str(one) for one in elements.tolist()]
    return frozen
