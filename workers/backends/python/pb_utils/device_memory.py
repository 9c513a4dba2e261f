"""Holds and reads a tensor in a GPU's memory, which a model has handed over through DLPack.

This module is imported only when a model first does so, to keep CUDA out of other workers.
"""

import ctypes
import weakref
from typing import Final

import numpy as np

from shoal.ipc.shm.tensors import DTYPES, Array
from shoal.workers.backends.python.pb_utils import dlpack
from shoal.workers.backends.python.pb_utils.errors import TritonModelException
from shoal.workers.cuda.reading import DeviceView, read_to_host, wait_for_writes

_NO_ORDERING: Final = -1  # A consumer passes this as its stream if it does its own synchronization.
_TYPE_CODES: Final = {"INT": 0, "UINT": 1, "FP": 2, "BF": 4, "BOOL": 6}
_DTYPES: Final = {
    (_TYPE_CODES[name.rstrip("0123456789")], dtype.itemsize * 8): dtype
    for name, dtype in DTYPES.items()
    if not dtype.hasobject
}


class DeviceMemory:
    """Owns the memory of a DLPack capsule, and frees it when this object is collected."""

    def __init__(self, name: str, capsule: object, is_ordered: bool) -> None:
        """`is_ordered` says that the producer has made CUDA's default stream wait for the data."""
        header = dlpack.header(capsule)
        self.view = _view_of(header, name)
        self.device = (header.device_type, header.device_id)
        self._is_ordered = is_ordered
        # The deleter is not called at exit, when the producer's library may already be gone.
        weakref.finalize(self, dlpack.take_over(capsule)).atexit = False

    def read(self) -> Array:
        """Copy the current values to the host."""
        return read_to_host(self.view, self._is_ordered)

    def to_capsule(self, stream: object) -> object:
        """Share the memory with a consumer, which names its `stream` as for `__dlpack__`."""
        view = self.view
        if stream != _NO_ORDERING:
            wait_for_writes(view, self._is_ordered)
        capsule = dlpack.to_capsule(np.asarray(_PlaceholderArray(self)).view(view.dtype))
        header = dlpack.header(capsule)
        header.data = view.address
        header.device_type, header.device_id = self.device
        if header.strides:  # NumPy may give none if there is at most one element.
            for axis, stride in enumerate(view.strides_bytes):
                header.strides[axis] = stride // view.dtype.itemsize
        return capsule


class _PlaceholderArray:
    """One element of host memory, broadcast to a device tensor's shape. It keeps the tensor alive.

    NumPy makes a capsule of this, with a deleter that any thread may call, and the capsule is then
    pointed at the device. So no NumPy array ever has a device's address, which would crash the
    process if the array were printed.
    """

    def __init__(self, owner: DeviceMemory) -> None:
        view = owner.view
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
