"""A codec helper: runs its frontend's jobs, one at a time, until it is killed.

The arguments are the descriptor of its socket and its cap on memory. Its standard input is a
lifeline, so the kernel kills it when the frontend exits.
"""

import gc
import mmap
import os
import resource
import select
import socket
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, TypeVar

import msgspec

from shoal.errors import Code, ShoalError
from shoal.frontend.offload.jobs import (
    LENGTH,
    MAX_RESULT_BYTES,
    Buffer,
    Destination,
    JobDone,
    JobError,
    JobStart,
    PackedStruct,
    PartsWritten,
    encode_text,
    framed,
)
from shoal.frontend.offload.pacing import BytesBuilder
from shoal.ipc.lifeline import die_when_closed
from shoal.ipc.shm.blocks import MAX_SHARED_SEGMENT_BYTES
from shoal.ipc.shm.pieces import Assembler
from shoal.linux.heap import reuse_large_buffers

_KEPT_MAPPINGS: Final = 4
_KEEP_MAPPED_MS: Final = 500

_Message = TypeVar("_Message")


class _HelperMain:
    """The helper's side of the conversation that `jobs` describes."""

    def __init__(self, sock: socket.socket, memory_bytes: int) -> None:
        self._socket = sock
        self._memory_bytes = memory_bytes
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        # The latest segments by inode, oldest first. Bodies keep arriving in the same few.
        self._mapped: dict[int, memoryview] = {}

    def run_one(self) -> None:
        if self._mapped and not self._readable.poll(_KEEP_MAPPED_MS):
            self._mapped.clear()  # An idle helper must not keep a dead process's segments alive.
        start = self._receive_message(JobStart)
        inputs = self._receive_inputs(start)
        try:
            result, parts = start.job.unpack().run(inputs)
            done = JobDone(PackedStruct.of(result), list(map(len, parts)))
            assert len(done.result.fields) <= MAX_RESULT_BYTES, "the job's result is too large"
        except Exception as error:
            self._socket.sendall(framed(self._describe(error)))
            return
        self._socket.sendall(framed(done))
        destination = self._receive_message(Destination) if start.into_block else Destination(None)
        if destination.offsets:
            self._socket.sendall(framed(self._write(parts, destination.offsets)))
        elif not destination.drop:
            for part in parts:
                self._socket.sendall(part)

    def _describe(self, error: Exception) -> JobError:
        if isinstance(error, MemoryError):
            limit = f"{self._memory_bytes} bytes of memory, which is a codec helper's limit"
            error = ShoalError(f"converting the request's data needs over {limit}", Code.INTERNAL)
        if isinstance(error, ShoalError):
            return JobError.of(error)
        return JobError(encode_text(traceback.format_exc()[-MAX_RESULT_BYTES // 8 :]))

    def _receive_inputs(self, start: JobStart) -> list[Buffer]:
        """Map the inputs that lie in shared memory, and receive the others."""
        files = [self._map_next_file() for _ in range(start.files)]
        assemble = Assembler(lambda one: files[one.block][one.offset :][: one.size_bytes]).assemble
        return [
            assemble(one.datatype, one.pieces) if one.pieces else self._receive(one.size_bytes)
            for one in start.inputs
        ]

    def _map_next_file(self) -> memoryview:
        descriptor = self._receive_descriptor()
        try:
            inode = os.fstat(descriptor).st_ino
            view = self._mapped.pop(inode, None)
            view = view or memoryview(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ))
        finally:
            os.close(descriptor)
        if len(view) <= MAX_SHARED_SEGMENT_BYTES:
            self._mapped[inode] = view
            if len(self._mapped) > _KEPT_MAPPINGS:
                del self._mapped[next(iter(self._mapped))]
        return view

    def _write(self, parts: Sequence[Buffer], offsets: list[int]) -> PartsWritten:
        """Write through the descriptor, which makes a full /dev/shm an error and not SIGBUS."""
        descriptor = self._receive_descriptor()
        try:
            for part, offset in zip(parts, offsets, strict=True):
                view, done = memoryview(part), 0
                while done < len(view):
                    done += os.pwrite(descriptor, view[done:], offset + done)
        except OSError as error:
            return PartsWritten(error.strerror)
        finally:
            os.close(descriptor)
        return PartsWritten()

    def _receive_message(self, kind: type[_Message]) -> _Message:
        (size_bytes,) = LENGTH.unpack(self._receive(LENGTH.size))
        return msgspec.msgpack.decode(self._receive(size_bytes), type=kind)

    def _receive_descriptor(self) -> int:
        _, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not descriptors:
            raise EOFError
        return descriptors[0]

    def _receive(self, size_bytes: int) -> bytes:
        builder, done = BytesBuilder(size_bytes), 0
        while done < size_bytes:
            if not (count := self._socket.recv_into(builder.view[done:], 0, socket.MSG_WAITALL)):
                raise EOFError
            done += count
        return builder.finish()


def _cap_memory(memory_bytes: int) -> int:
    """Limit private memory, to less if the frontend already has a lower limit. Return the limit."""
    inherited, most = resource.getrlimit(resource.RLIMIT_DATA)
    if inherited != resource.RLIM_INFINITY:
        memory_bytes = min(memory_bytes, inherited)
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, most))
    return memory_bytes


def _give_way_to_others() -> None:
    """Both settings are only preferences, and a sandbox may refuse them."""
    with suppress(OSError):  # A helper that wakes does not take its core from the frontend.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with suppress(OSError):  # If the machine runs out of memory, the kernel kills a helper first.
        Path("/proc/self/oom_score_adj").write_text("1000")


def main() -> None:
    die_when_closed(sys.stdin.fileno())
    descriptor, memory_bytes = map(int, sys.argv[1:])
    runner = _HelperMain(socket.socket(fileno=descriptor), _cap_memory(memory_bytes))
    _give_way_to_others()
    reuse_large_buffers()
    gc.disable()  # A job may make millions of lists, which the collector would visit repeatedly.
    with suppress(EOFError, ConnectionError):  # The frontend has gone.
        while True:
            runner.run_one()
            gc.collect(0)


if __name__ == "__main__":
    main()
