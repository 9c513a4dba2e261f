"""A tensor in a GPU's memory, which a model has handed over through DLPack."""

import ctypes
import weakref
from typing import Any, Final

import numpy as np

from shoal.ipc.shm.tensors import DTYPES, Array
from shoal.workers.backends.python.pb_utils import dlpack
from shoal.workers.backends.python.pb_utils.datatypes import numpy_to_triton_type
from shoal.workers.backends.python.pb_utils.errors import TritonModelException
from shoal.workers.backends.python.pb_utils.tensor import Tensor, unchecked_tensor
from shoal.workers.cuda.reading import DeviceView, read_to_host, wait_for_writes

_NO_ORDERING: Final = -1  # As a consumer's stream: it sees to the order itself.
_TYPE_CODES: Final = {"INT": 0, "UINT": 1, "FP": 2, "BF": 4, "BOOL": 6}
_DTYPES: Final = {
    (_TYPE_CODES[name.rstrip("0123456789")], dtype.itemsize * 8): dtype
    for name, dtype in DTYPES.items()
    if not dtype.hasobject
}


class DeviceTensor(Tensor):
    __slots__ = ("_device", "_is_ordered", "_view")

    def __init__(self, name: str, capsule: object, is_ordered: bool) -> None:
        """`is_ordered` says that the producer has made CUDA's default stream wait for the data."""
        self._name = name
        header = dlpack.header(capsule)
        self._view = _view_of(header, self._name)
        self._device = (header.device_type, header.device_id)
        self._is_ordered = is_ordered
        # At exit, the producer's library may be gone before this is.
        weakref.finalize(self, dlpack.take_over(capsule)).atexit = False

    def _on_host(self) -> Array:
        """A new copy each time, since the model may have written to the memory in between."""
        return read_to_host(self._view, self._is_ordered)

    _array = property(_on_host)

    def _snapshot(self) -> Tensor:
        return unchecked_tensor(self._name, self._on_host())

    def shape(self) -> list[int]:
        return list(self._view.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._view.dtype)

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
        if copy or dl_device not in (None, self._device):
            raise BufferError(f"tensor {self._name!r} can only be shared, or copied to the CPU")
        view = self._view
        if stream != _NO_ORDERING:
            wait_for_writes(view, self._is_ordered)
        capsule = dlpack.to_capsule(np.asarray(_StandIn(self, view)).view(view.dtype))
        header = dlpack.header(capsule)
        header.data = view.address
        header.device_type, header.device_id = self._device
        if header.strides:  # NumPy may give none if there is at most one element.
            for axis, stride in enumerate(view.strides_bytes):
                header.strides[axis] = stride // view.dtype.itemsize
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._name, self._on_host())

    def __repr__(self) -> str:
        return f"<Tensor {self._name!r}: {self._view.dtype} {self.shape()} on a GPU>"


class _StandIn:
    """One element of host memory, in a tensor's shape, which keeps that tensor alive.

    NumPy makes a capsule of it, with a deleter that any thread may call, and the capsule is then
    pointed at the device. No array ever has a device's address: printing one would crash.
    """

    def __init__(self, owner: DeviceTensor, view: DeviceView) -> None:
        self._owner = owner
        self._element = ctypes.c_uint64()
        self.__array_interface__ = {
            "version": 3,
            "data": (ctypes.addressof(self._element), False),
            "typestr": f"<u{view.dtype.itemsize}",
            "shape": view.shape,
            "strides": (0,) * len(view.shape),
        }


def _view_of(header: dlpack.Header, name: str) -> DeviceView:
    dtype = _DTYPES.get((header.type_code, header.type_bits))
    if dtype is None or header.type_lanes != 1:
        raise TritonModelException(
            f"tensor {name!r} has no datatype that can be served: DLPack gives it the type code "
            f"{header.type_code}, with {header.type_bits} bits; convert it first"
        )
    shape = tuple(header.shape[: header.ndim])
    strides, dense = [0] * len(shape), 1
    for axis in reversed(range(len(shape))):
        strides[axis] = (header.strides[axis] if header.strides else dense) * dtype.itemsize
        dense *= shape[axis]
    address = (header.data or 0) + header.byte_offset
    return DeviceView(header.device_id, address, dtype, shape, tuple(strides))
