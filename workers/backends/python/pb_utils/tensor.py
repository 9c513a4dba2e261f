"""`Tensor`, a named array, and its subclass for memory on a GPU."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from shoal.config.datatypes import BYTES
from shoal.errors import ShoalError
from shoal.ipc.shm.tensors import Array, datatype_of
from shoal.workers.backends.python.pb_utils import dlpack
from shoal.workers.backends.python.pb_utils.copy_on_write import MIN_BYTES
from shoal.workers.backends.python.pb_utils.datatypes import numpy_to_triton_type
from shoal.workers.backends.python.pb_utils.errors import TritonModelException, as_name, wrong_type

if TYPE_CHECKING:
    from shoal.workers.backends.python.pb_utils.device_memory import DeviceMemory

_new: Final = object.__new__
_IMMUTABLE: Final = frozenset((bytes, str, np.bytes_, np.str_, int, float, bool))

_stage: "Callable[[str, Array], Tensor | None] | None" = None


def stage_large_outputs_with(stage: "Callable[[str, Array], Tensor | None]") -> None:
    """Have `stage` copy each large array that is put in a response. It may decline with None."""
    global _stage
    _stage = stage


class Tensor:
    """A named array: an input or an output of a request."""

    __slots__ = ("__weakref__", "_array", "_name")

    def __init__(self, name: str, array: Array, /) -> None:
        # Exact types are the quickest to test for, and nearly always what a model passes.
        if type(array) is not np.ndarray:
            array = _plain_array(name, array)
        if type(name) is not str or not name:
            name = as_name(name, "a tensor's name")
        # Triton copies a BYTES or non-contiguous array at this point, so models expect to be able
        # to reuse one afterwards.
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
        # Imported late, so that a model which has no tensors on a GPU loads no code for CUDA.
        from shoal.workers.backends.python.pb_utils.device_memory import DeviceMemory

        is_ordered = capsule is not source and hasattr(source, "__dlpack_device__")
        return DeviceTensor(name, DeviceMemory(name, capsule, is_ordered))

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

    # `_on_host` gives the values to send. Unlike `as_numpy`, it also works for a tensor on a GPU.
    _on_host = as_numpy

    def _snapshot(self) -> "Tensor":
        """Return a tensor with the current values, which no later write to this one changes."""
        array = self._array
        if array.dtype.hasobject:
            return unchecked_tensor(self._name, _frozen_objects(array))
        if array.nbytes >= MIN_BYTES and _stage is not None:
            return _stage(self._name, array) or unchecked_tensor(self._name, array.copy())
        snapshot = _new(Tensor)  # This is `unchecked_tensor`, inlined to save a call.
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


class DeviceTensor(Tensor):
    """A tensor in a GPU's memory. It is copied to the host when it is put in a response or call."""

    __slots__ = ("_memory",)

    def __init__(self, name: str, memory: "DeviceMemory") -> None:
        self._name = name
        self._memory = memory

    def _on_host(self) -> Array:
        """Make a new copy each time, since the model may have written to the memory in between."""
        return self._memory.read()

    _array = property(_on_host)

    def _snapshot(self) -> Tensor:
        return unchecked_tensor(self._name, self._on_host())

    def shape(self) -> list[int]:
        return list(self._memory.view.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._memory.view.dtype)

    def is_cpu(self) -> bool:
        return False

    def as_numpy(self) -> Array:
        raise TritonModelException(
            f"tensor {self._name!r} is stored in GPU memory and cannot be converted to NumPy; "
            "take it with to_dlpack(), and copy it to the CPU"
        )

    def to_dlpack(self) -> object:
        return self.__dlpack__()

    def __dlpack__(
        self,
        stream: object = None,
        *,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device == dlpack.CPU_DEVICE and copy is not False:
            return dlpack.to_capsule(self._on_host())
        if copy or dl_device not in (None, self._memory.device):
            raise BufferError(f"tensor {self._name!r} can only be shared, or copied to the CPU")
        return self._memory.to_capsule(stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._memory.device

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._name, self._on_host())

    def __repr__(self) -> str:
        return f"<Tensor {self._name!r}: {self._memory.view.dtype} {self.shape()} on a GPU>"


def unchecked_tensor(name: str, array: Array) -> Tensor:
    """Make a tensor without checks or copies. The array must be valid, and not used elsewhere."""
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
    """Copy the array, turning any mutable element, such as a dict, into the text to be sent."""
    frozen = array.copy()
    elements = frozen.reshape(-1)
    if not _IMMUTABLE.issuperset(map(type, elements.tolist())):
        elements[:] = [one if isinstance(one, bytes) else str(one) for one in elements.tolist()]
    return frozen
