"""Encodes the responses of a `ResponseStream` with jobs, and has the jobs of `/generate`."""

from collections.abc import Sequence
from typing import Any, Protocol

from shoal.frontend.client_shm.regions import Regions
from shoal.frontend.inference.bodies import inflated
from shoal.frontend.inference.codec.generate import decode_generate, encode_generate
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import Buffer, DecodedRequest
from shoal.frontend.inference.codec_jobs import DecodeJob, EncodeJob
from shoal.frontend.inference.costs import TRIVIAL_OUTPUT_BYTES, reply_cost
from shoal.frontend.inference.offloader import Offloader
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.segment_calls import TensorReader
from shoal.frontend.scheduler_client.session import SchedulerSession
from shoal.ipc.messages.inference import Reply


class StreamFormat(Protocol):
    """How one request's responses are written, in two steps.

    The job does all that grows with the response, and may run in a helper. `absorb` always runs in
    the frontend, so it may keep state from one response to the next.
    """

    def next_job(self) -> EncodeJob[Any]: ...

    def absorb(self, result: Any, data: bytes) -> Sequence[Buffer]:
        """Take in what the job gave. Return the parts of what to send, which may be nothing."""


class JobEncoder:
    """The `ResponseEncoder` for a `StreamFormat`."""

    def __init__(self, offloader: Offloader, plan: ReplyPlan, form: StreamFormat) -> None:
        self._offloader = offloader
        self._plan = plan
        self._format = form

    def runs_now(self, reply: Reply) -> bool:
        for tensor in reply.outputs:
            if tensor.size_bytes > TRIVIAL_OUTPUT_BYTES:
                return self._offloader.runs_now(reply_cost(reply, self._plan))
        return True

    def encode(self, reply: Reply, read: TensorReader) -> bytes:
        result, parts = self._format.next_job().encode(reply, self._plan, read)
        return b"".join(self._format.absorb(result, b"".join(parts)))

    async def encode_later(self, reply: Reply, session: SchedulerSession) -> bytes:
        job, cost = self._format.next_job(), reply_cost(reply, self._plan)
        result, data = await self._offloader.encode(job, reply, self._plan, session, cost)
        return await self._offloader.pacer.join(self._format.absorb(result, data))


class DecodeGenerate(DecodeJob):
    forwarded: dict[str, str]
    inflate_bytes: int

    def decode(self, body: Buffer, target: TargetVersion, regions: Regions) -> DecodedRequest:
        text = bytes(inflated(body, self.inflate_bytes))
        return decode_generate(text, self.forwarded, target.spec, target.checker)


class GenerateFormat(EncodeJob[None]):
    """The `StreamFormat` of `/generate`. It keeps no state, so it is its own job."""

    def encode(
        self, reply: Reply, plan: ReplyPlan, read: TensorReader
    ) -> tuple[None, Sequence[Buffer]]:
        return None, [encode_generate(plan.spec.name, plan.request_id, reply, read)]

    def next_job(self) -> EncodeJob[None]:
        return self

    def absorb(self, result: None, data: bytes) -> Sequence[Buffer]:
        return [data]
