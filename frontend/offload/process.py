"""One helper process as its frontend sees it: starting it, talking to it, and killing it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import Any, Final, Generic

import msgspec
from msgspec import Struct

from shoal.frontend.offload.blocks import BlockRange, PackedBlock
from shoal.frontend.offload.jobs import (
    LENGTH,
    Buffer,
    Destination,
    HelperJob,
    JobDone,
    JobError,
    JobInput,
    JobStart,
    PackedStruct,
    PartsWritten,
    ResultT,
    framed,
)
from shoal.frontend.offload.pacing import SLICE_BYTES, BytesBuilder, slices
from shoal.frontend.scheduler_client.session import LOST, SchedulerSession
from shoal.ipc.messages.inference import TensorPiece, TensorRef
from shoal.ipc.shm.arena import MemoryFullError
from shoal.ipc.shm.blocks import OFFSET_BITS, OFFSET_MASK
from shoal.linux.syscalls import pidfd_open

# Private bytes, part of this frontend's arena, or an output of a reply that its session holds.
Input = Buffer | BlockRange | TensorRef

MODULE: Final = "shoal.frontend.offload"
# A helper gets only the variables that Python needs, since others may hold secrets.
_VARIABLE_PREFIXES: Final = ("PYTHON", "LD_", "LC_", "LANG", "HOME")

# If the arena has no room for a job's parts, up to this much is taken into private memory, in case
# room can be made. A megabyte of gzip could otherwise have a frontend take gigabytes, for nothing.
MAX_UNPLACED_BYTES: Final = 128 << 20

_decode_answer: Final = msgspec.msgpack.Decoder(JobDone | JobError | PartsWritten).decode


class JobOutput(Struct, Generic[ResultT]):
    """What a job has produced. Its parts are in `block` if that is set, and otherwise in `data`."""

    result: ResultT
    sizes_bytes: list[int]  # Of each part.
    data: bytes = b""  # The parts, end to end.
    block: PackedBlock | None = None  # The receiver must publish or close it.
    memory_error: str | None = None  # If set, the parts found no room and were dropped.

    def parts(self) -> list[Buffer]:
        if self.block is not None:
            return [part.view for part in self.block.parts]
        view, ends = memoryview(self.data), accumulate(self.sizes_bytes)
        return [view[end - size : end] for size, end in zip(self.sizes_bytes, ends, strict=True)]

    def close(self) -> None:
        if self.block is not None:
            self.block.close()


class HelperProcess:
    """A child that runs one job at a time. It can be sent one before it has finished starting."""

    def __init__(self, memory_bytes: int) -> None:
        """Raises `OSError`."""
        self._loop = asyncio.get_running_loop()
        self._block: PackedBlock | None = None  # The block that the helper may be writing to.
        variables = {k: v for k, v in os.environ.items() if k.startswith(_VARIABLE_PREFIXES)}
        self._socket, theirs = socket.socketpair()
        with theirs, ExitStack() as undo:
            undo.callback(self._socket.close)
            # This uses vfork, so it takes a millisecond however large the frontend is.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", MODULE, str(theirs.fileno()), str(memory_bytes)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=variables | {"OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C, or a SIGTERM to Gunicorn's group, must not end a job.
            )
            undo.callback(self._kill_and_reap)
            self._pidfd = pidfd_open(self._process.pid)
            undo.pop_all()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SLICE_BYTES)
        self._exited = asyncio.Event()
        self._loop.add_reader(self._pidfd, self._reap)
        # Watched all the time, because `sock_recv_into` would take six system calls for each wait.
        self._readable = asyncio.Event()
        self._loop.add_reader(self._socket.fileno(), self._readable.set)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    async def run(
        self,
        job: HelperJob[Any],
        inputs: Sequence[Input],
        session: SchedulerSession | None,
        into_block: bool,
    ) -> JobOutput[Any] | Exception:
        """Return the job's output or its error. If this raises, the helper must be stopped."""
        await self._send_job(job, inputs, session, into_block)
        done = await self._receive_answer()
        if isinstance(done, JobError):
            return done.as_error()
        output = JobOutput(done.result.unpack(), done.sizes_bytes)
        if into_block:
            assert session is not None
            await self._offer_block(session, output)
            if self._block is not None:
                return await self._finish_block(self._block, output)
            if output.memory_error is not None:
                return output
        output.data = await self._receive(sum(done.sizes_bytes))
        return output

    async def stop(self) -> str:
        """Kill the helper, wait until it has exited, and say how it ended."""
        self._process.kill()
        try:
            await self._exited.wait()
        finally:
            self.close()
        status = self._process.returncode
        return f"exited with status {status}" if status >= 0 else signal.strsignal(-status) or ""

    def close(self) -> None:
        """As `stop`, but blocking. That is brief unless the helper is in the middle of a job."""
        self._reap()
        self._socket.close()
        if self._block is not None:
            self._block.close()
            self._block = None

    def _reap(self) -> None:
        if not self._exited.is_set():
            self._loop.remove_reader(self._pidfd)
            self._loop.remove_reader(self._socket.fileno())
            os.close(self._pidfd)
            self._kill_and_reap()
            self._exited.set()
            self._readable.set()

    def _kill_and_reap(self) -> None:
        with self._process:  # Leaving closes the lifeline, and waits.
            self._process.kill()

    async def _send_job(
        self,
        job: HelperJob[Any],
        inputs: Sequence[Input],
        session: SchedulerSession | None,
        into_block: bool,
    ) -> None:
        files = _InputFiles()
        located = [files.locate(one) for one in inputs]
        start = JobStart(PackedStruct.of(job), located, len(files.segments), into_block)
        await self._send(framed(start))
        for segment, own in files.segments:
            if own is not None:
                await self._send_descriptor(own.descriptor)
                continue
            assert session is not None
            descriptor = session.memory.open_file(segment)
            try:
                await self._send_descriptor(descriptor)
            finally:
                os.close(descriptor)
        for one in inputs:
            if isinstance(one, bytes | memoryview):
                await self._send(one)

    async def _offer_block(self, session: SchedulerSession, output: JobOutput[Any]) -> None:
        """Allocate `_block` if the arena has room, and tell the helper where to put its parts."""
        reason = LOST.message
        if output.sizes_bytes and session.open:
            try:
                self._block = PackedBlock(session, output.sizes_bytes)
            except MemoryFullError as error:
                reason = error.message
        if self._block is None:
            if drop := sum(output.sizes_bytes) > MAX_UNPLACED_BYTES:
                output.memory_error = reason
            await self._send(framed(Destination(None, drop)))
            return
        parts = self._block.parts
        await self._send(framed(Destination([part.file_offset for part in parts])))
        await self._send_descriptor(parts[0].descriptor)

    async def _finish_block(self, block: PackedBlock, output: JobOutput[Any]) -> JobOutput[Any]:
        written = await self._receive_answer()
        self._block = None
        if written.error is None:
            block.is_filled, output.block = True, block
        else:
            block.close()
            output.memory_error = f"shared memory is full: {written.error}"
        return output

    async def _send(self, data: Buffer) -> None:
        view = memoryview(data)
        for part in slices(len(view)):
            if part.start:  # A helper that keeps up would otherwise get it all in one turn.
                await asyncio.sleep(0)
            await self._loop.sock_sendall(self._socket, view[part])

    async def _send_descriptor(self, descriptor: int) -> None:
        while True:
            with suppress(BlockingIOError):
                socket.send_fds(self._socket, [b"\0"], [descriptor])
                return
            writable = asyncio.Event()
            self._loop.add_writer(self._socket.fileno(), writable.set)
            try:
                await writable.wait()
            finally:
                self._loop.remove_writer(self._socket.fileno())

    async def _receive_answer(self) -> Any:
        (size_bytes,) = LENGTH.unpack(await self._receive(LENGTH.size))
        return _decode_answer(await self._receive(size_bytes))

    async def _receive(self, size_bytes: int) -> bytes:
        builder, done = BytesBuilder(size_bytes), 0
        while done < size_bytes:
            try:
                count = self._socket.recv_into(builder.view[done : done + SLICE_BYTES])
            except BlockingIOError:
                self._readable.clear()
                await self._readable.wait()
                continue
            if not count:
                raise ConnectionResetError
            if (done := done + count) < size_bytes:
                await asyncio.sleep(0)
        return builder.finish()


class _InputFiles:
    """Numbers the segments in which a job's inputs lie."""

    def __init__(self) -> None:
        # Each segment's id, and a range in it if it is this frontend's own.
        self.segments: list[tuple[int, BlockRange | None]] = []
        self._indexes: dict[int, int] = {}

    def locate(self, source: Input) -> JobInput:
        if isinstance(source, BlockRange):
            piece = TensorPiece(source.block.id, source.start, source.size_bytes, 0, 0)
            return JobInput(source.size_bytes, [self._in_file(piece, source)])
        if isinstance(source, TensorRef):
            whole = TensorPiece(source.block, source.offset, source.size_bytes, 0, 0)
            pieces = [self._in_file(piece, None) for piece in source.pieces or [whole]]
            return JobInput(source.size_bytes, pieces, source.datatype)
        return JobInput(len(source))

    def _in_file(self, piece: TensorPiece, own: BlockRange | None) -> TensorPiece:
        segment = piece.block >> OFFSET_BITS
        index = self._indexes.setdefault(segment, len(self.segments))
        if index == len(self.segments):
            self.segments.append((segment, own))
        offset = (piece.block & OFFSET_MASK) + piece.offset
        return msgspec.structs.replace(piece, block=index, offset=offset)
