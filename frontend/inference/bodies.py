"""The body of an HTTP request that has arrived in full, and may be too large to inflate here."""

from types import TracebackType
from typing import Self

from shoal.frontend.inference.codec.compression import decompress
from shoal.frontend.inference.costs import MAX_INLINE_TEXT_BYTES, UNBOUNDED, Cost, request_cost
from shoal.frontend.inference.offloader import Offloader
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.offload.jobs import Buffer, HelperJob, ResultT
from shoal.frontend.offload.process import JobOutput
from shoal.frontend.statuses import HttpError


class RequestBody:
    """An `async with` block in which the body is charged to the budget, and after which it is gone.

    A compressed body is inflated on entry if it turns out small. Otherwise it stays compressed
    until a helper reads it, so that a queue of such bodies takes no more memory than was sent.
    """

    def __init__(
        self, offloader: Offloader, data: Buffer | Upload, is_compressed: bool, limit_bytes: int
    ) -> None:
        self.upload = offloader.uploads.keep(data)
        # If not 0, the body is still compressed, and may inflate to this size. See `inflated`.
        self.inflate_bytes = limit_bytes if is_compressed else 0
        self._offloader = offloader

    async def __aenter__(self) -> Self:
        try:
            if self.inflate_bytes and len(self.upload.view) <= MAX_INLINE_TEXT_BYTES:
                await self._offloader.pacer.wait()
                self._inflate_if_small()
        except BaseException:
            self.upload.close()
            raise
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.upload.take().close()

    @property
    def text_cost(self) -> Cost:
        """The cost of parsing all of the body."""
        if self.inflate_bytes:
            return UNBOUNDED
        return request_cost((), parsed_bytes=len(self.upload.view))

    async def read_inline(self) -> bytes:
        """Return a body whose cost needs no helper, once the loop has time to parse it."""
        if not self._offloader.runs_now(self.text_cost):
            await self._offloader.pacer.wait()
        return bytes(self.upload.view)

    async def read_in_helper(self, job: HelperJob[ResultT]) -> JobOutput[ResultT]:
        is_long = bool(self.inflate_bytes)
        return await self._offloader.helpers.run(job, [self.upload.lend()], is_long=is_long)

    def _inflate_if_small(self) -> None:
        try:
            data = decompress(self.upload.view, min(self.inflate_bytes, MAX_INLINE_TEXT_BYTES))
        except HttpError:
            if self.inflate_bytes <= MAX_INLINE_TEXT_BYTES:
                raise
        else:
            self.upload.close()
            self.upload, self.inflate_bytes = self._offloader.uploads.keep(data), 0


def inflated(body: Buffer, inflate_bytes: int) -> Buffer:
    """For a job: return the content of a `RequestBody`, given its `inflate_bytes`."""
    return decompress(body, inflate_bytes) if inflate_bytes else body
