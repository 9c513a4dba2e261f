"""When the span of a whole request ends."""

import asyncio
from types import SimpleNamespace

from shoal.config.model import ModelSpec
from shoal.errors import ShoalError
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import OutputForm
from shoal.frontend.inference.http_call import HttpInferCall
from shoal.frontend.tracing.tracer import RootSpan
from shoal.ipc.messages.inference import Reply, TensorRef


def test_the_span_of_a_large_reply_lasts_until_it_is_encoded_and_shows_a_failure():
    def start_reply(job, reply, plan, session, cost, on_done):
        async def fail():
            on_done(ShoalError("it cannot be encoded"))

        return asyncio.create_task(fail())

    async def main():
        errors = asyncio.Queue()
        tracer = SimpleNamespace(
            untrack=lambda request: None, export=lambda _, span: errors.put_nowait(span.error)
        )
        session = SimpleNamespace(expect=lambda request, receiver: None)
        offloader = SimpleNamespace(runs_now=lambda cost: False, start_reply=start_reply)
        plan = ReplyPlan(ModelSpec("m", "python", 0, (), ()), "", None, OutputForm())
        call = HttpInferCall(b"", None, {}, lambda result: None, offloader, "m")
        root = RootSpan(tracer, session, "m", SimpleNamespace(parent=None, counted=False))
        call.on_submitted(1, session, plan).report_errors_to(root.note_error)
        root.watch(call)
        root.on_reply(Reply(1, [TensorRef("y", "UINT8", (1 << 20,), 0, 0, 1 << 20)]))
        return await errors.get()

    assert asyncio.run(main()) == "it cannot be encoded"
