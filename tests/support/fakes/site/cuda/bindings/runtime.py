"""A strict stand-in for `cuda.bindings.runtime`. Its state, and what tests may do, is `_gpu`.

Device memory is host memory. Work on a stream really waits for a synchronise. What CUDA reports
is returned as an error; what it would let pass, to corrupt memory, raises `_Misuse`.
"""

import ctypes as _ctypes
import enum as _enum
import functools as _functools
import mmap as _mmap
import pathlib as _pathlib

import numpy as _np

cudaDeviceScheduleSpin = 1
cudaDeviceScheduleBlockingSync = 4
cudaHostRegisterPortable = 1
cudaHostRegisterReadOnly = 8
cudaStreamDefault = 0


class cudaError_t(_enum.IntEnum):
    cudaSuccess = 0
    cudaErrorInvalidValue = 1
    cudaErrorMemoryAllocation = 2
    cudaErrorInsufficientDriver = 35
    cudaErrorNoDevice = 100
    cudaErrorInvalidDevice = 101
    cudaErrorIllegalAddress = 700
    cudaErrorHostMemoryAlreadyRegistered = 712
    cudaErrorNotSupported = 801
    cudaErrorStreamCaptureInvalidated = 901


class cudaMemcpyKind(_enum.IntEnum):
    cudaMemcpyHostToDevice = 1
    cudaMemcpyDeviceToHost = 2


class cudaStreamCaptureMode(_enum.IntEnum):
    cudaStreamCaptureModeGlobal = 0
    cudaStreamCaptureModeThreadLocal = 1


class _Misuse(AssertionError):
    pass


class _Failure(Exception):
    pass


class _Stream:
    def __init__(self, priority):
        self.priority = priority
        self.pending = []
        self.recording = None  # A list, during a capture.
        self.spoiled = False


class _Gpu:
    def __init__(self):
        self.count = 1
        self.free_bytes = 1 << 30
        self.failures = {}  # A call's name → the name of the error that it is to give.
        self.sticky = None  # The name of an error that every call gives from now on.
        self.last_error = cudaError_t.cudaSuccess
        self.flags = 0
        self.calls = []  # Their names.
        self.misuses = []  # Kept too, in case the product catches the exception.
        self.allocations = {}  # Address → bytes.
        self.registered = {}  # Address → (size, flags).
        self.copies = []  # (kind, host address, size, whether the host side was pinned).
        self.streams = {}
        self.graphs = {}
        self._kept = []  # No address is given twice, so that a stale one always shows.

    @property
    def idle(self):
        return not any(stream.pending for stream in self.streams.values())

    def require(self, condition, problem):
        if not condition:
            self.misuses.append(problem)
            raise _Misuse(problem)

    def allocate(self, size):
        mapping = _mmap.mmap(-1, size + 256)
        memory = _np.frombuffer(mapping, _np.uint8)[256:]  # No better aligned than promised.
        memory[:] = 0xA5
        self._kept.append(mapping)
        self.allocations[memory.ctypes.data] = memory
        self.free_bytes -= size
        return memory.ctypes.data

    def memory(self, address, size):
        """The bytes there, which must lie within one live allocation."""
        for start, memory in self.allocations.items():
            if start <= address and address + size <= start + len(memory):
                return memory[address - start : address - start + size]
        return self.require(False, f"{size} bytes at {address:#x} are not allocated on the device")

    def stream(self, handle):
        self.require(int(handle) in self.streams, f"{handle} is not a stream")
        return self.streams[int(handle)]

    def enqueue(self, handle, work):
        stream = self.stream(handle)
        (stream.pending if stream.recording is None else stream.recording).append(work)

    def drain(self, handle):
        stream = self.stream(handle)
        self.require(stream.recording is None, "a stream was synchronised during its capture")
        while stream.pending and not self.sticky:
            stream.pending.pop(0)()
        stream.pending.clear()

    def is_pinned(self, address, size):
        for start, (length, _) in self.registered.items():
            if start < address + size and address < start + length:
                inside = start <= address and address + size <= start + length
                self.require(inside, "a copy is partly in pinned memory")
                return True
        return False


_gpu = _Gpu()


def _permissions(address, size):
    """Of the host memory there, or None if any of it is not mapped."""
    end = address + size
    for line in _pathlib.Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        low, high = (int(bound, 16) for bound in span.split("-"))
        if low <= address < high:
            if end <= high:
                return permissions
            address = high
    return None


def _api(results=0):
    def wrap(function):
        @_functools.wraps(function)
        def call(*arguments):
            name = function.__name__
            _gpu.require(_gpu.calls or name == "cudaGetDeviceCount", f"{name} came first")
            _gpu.calls.append(name)
            try:
                if failure := _gpu.sticky or _gpu.failures.get(name):
                    raise _Failure(failure)
                values = function(*arguments)
                if _gpu.sticky:
                    raise _Failure(_gpu.sticky)
            except _Failure as failure:
                if _gpu.sticky:
                    for stream in _gpu.streams.values():
                        stream.pending.clear()
                _gpu.last_error = cudaError_t[str(failure)]
                return (_gpu.last_error, *[None] * results)
            return (cudaError_t.cudaSuccess, *(values or ()))

        return call

    return wrap


def cudaGetLastError():
    error, _gpu.last_error = _gpu.last_error, cudaError_t.cudaSuccess
    return (cudaError_t[_gpu.sticky] if _gpu.sticky else error,)


def cudaGetErrorString(error):
    return cudaError_t.cudaSuccess, f"error {int(error)}".encode()


@_api(1)
def cudaGetDeviceCount():
    if not _gpu.count:
        raise _Failure("cudaErrorNoDevice")
    return (_gpu.count,)


@_api()
def cudaSetDeviceFlags(flags):
    _gpu.flags = flags


@_api()
def cudaSetDevice(device):
    if not 0 <= device < _gpu.count:
        raise _Failure("cudaErrorInvalidDevice")


@_api(2)
def cudaDeviceGetStreamPriorityRange():
    return 0, -5


@_api(1)
def cudaStreamCreateWithPriority(flags, priority):
    _gpu.require(flags == cudaStreamDefault, "a non-blocking stream races work on stream 0")
    handle = 0x5000 + len(_gpu.calls)
    _gpu.streams[handle] = _Stream(priority)
    return (handle,)


@_api()
def cudaStreamDestroy(stream):
    _gpu.require(not _gpu.stream(stream).pending, "a busy stream was destroyed")
    del _gpu.streams[stream]


@_api()
def cudaStreamSynchronize(stream):
    _gpu.drain(stream)


@_api(1)
def cudaMalloc(size):
    for stream in _gpu.streams.values():
        _gpu.require(stream.recording is None, "memory was allocated during a capture")
    if size > _gpu.free_bytes:
        raise _Failure("cudaErrorMemoryAllocation")
    return (_gpu.allocate(size) if size else 0,)


@_api()
def cudaFree(devPtr):
    _gpu.require(devPtr in _gpu.allocations, f"{devPtr:#x} is not an allocation")
    _gpu.require(_gpu.idle, "memory was freed while a stream had work")
    _gpu.free_bytes += len(_gpu.allocations.pop(devPtr))


@_api()
def cudaHostRegister(ptr, size, flags):
    permissions = _permissions(ptr, size)
    _gpu.require(permissions, "memory that is not mapped was pinned")
    if "w" not in permissions and not flags & cudaHostRegisterReadOnly:
        raise _Failure("cudaErrorInvalidValue")
    for start, (length, _) in _gpu.registered.items():
        _gpu.require(ptr + size <= start or start + length <= ptr, "memory was pinned twice")
    _gpu.registered[ptr] = size, flags


@_api()
def cudaHostUnregister(ptr):
    _gpu.require(ptr in _gpu.registered, "memory that is not pinned was unpinned")
    size, _ = _gpu.registered.pop(ptr)
    _gpu.require(_permissions(ptr, size), "memory was unmapped while it was pinned")


@_api()
def cudaMemcpyAsync(dst, src, count, kind, stream):
    _gpu.require(isinstance(kind, cudaMemcpyKind), f"{kind!r} is not a cudaMemcpyKind")
    host, device = (src, dst) if kind == cudaMemcpyKind.cudaMemcpyHostToDevice else (dst, src)
    _gpu.memory(device, count)
    pinned = _gpu.is_pinned(host, count)
    _gpu.copies.append((kind, host, count, pinned))

    def copy():
        _gpu.memory(device, count)
        _gpu.require(_gpu.is_pinned(host, count) or not pinned, "unpinned during a copy")
        _ctypes.memmove(dst, src, count)

    _gpu.enqueue(stream, copy)


@_api()
def cudaMemsetAsync(devPtr, value, count, stream):
    _gpu.enqueue(stream, lambda: _gpu.memory(devPtr, count).fill(value))


@_api()
def cudaStreamBeginCapture(stream, mode):
    _gpu.require(isinstance(mode, cudaStreamCaptureMode), f"{mode!r} is not a capture mode")
    _gpu.require(_gpu.stream(stream).recording is None, "a capture was begun twice")
    _gpu.stream(stream).recording = []


@_api(1)
def cudaStreamEndCapture(stream):
    stream = _gpu.stream(stream)
    _gpu.require(stream.recording is not None, "no capture was begun")
    work, stream.recording = stream.recording, None
    if stream.spoiled:
        stream.spoiled = False
        raise _Failure("cudaErrorStreamCaptureInvalidated")
    return (_new_graph("graph", work),)


@_api(1)
def cudaGraphInstantiate(graph, flags):
    return (_new_graph("executable", _graph("graph", graph)),)


@_api()
def cudaGraphLaunch(graphExec, stream):
    for work in _graph("executable", graphExec):
        _gpu.enqueue(stream, work)


@_api()
def cudaGraphDestroy(graph):
    _graph("graph", graph)
    del _gpu.graphs[graph]


@_api()
def cudaGraphExecDestroy(graphExec):
    _graph("executable", graphExec)
    del _gpu.graphs[graphExec]


def _new_graph(kind, work):
    handle = kind, len(_gpu.calls)
    _gpu.graphs[handle] = work
    return handle


def _graph(kind, handle):
    _gpu.require(handle in _gpu.graphs and handle[0] == kind, f"{handle} is not a live {kind}")
    return _gpu.graphs[handle]
