"""Adds tracing to `Inference`. A server that does not trace runs none of this."""

from collections.abc import Callable

from shoal.config.server.settings import Settings
from shoal.config.server.tracing import Tracing
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import Buffer
from shoal.frontend.inference.http_call import HttpInferCall
from shoal.frontend.inference.offloader import Offloader
from shoal.frontend.inference.service import Decode, Inference, ReceiverT, SubmitTraced
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.parameters import Headers
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.frontend.scheduler_client.session import SchedulerSession
from shoal.frontend.tracing.tracer import Tracer


class TracingInference(Inference):
    """Samples each request, and wraps a sampled one in a `RootSpan`."""

    def __init__(
        self, settings: Settings, link: SchedulerLink, offloader: Offloader, tracing: Tracing
    ) -> None:
        super().__init__(settings, link, offloader)
        self._tracer = Tracer(tracing, settings.id)

    def begin(
        self,
        model: str,
        version: str,
        headers: Headers,
        decode: Decode,
        make_receiver: Callable[[int, SchedulerSession, ReplyPlan], ReceiverT],
        body: Buffer | Upload = b"",
        submit: SubmitTraced | None = None,
    ) -> ReceiverT:
        root = self._tracer.sample(self._link.session(), model, headers)
        if root is None:
            return super().begin(model, version, headers, decode, make_receiver, body, submit)
        try:
            receiver = super().begin(
                model, version, headers, decode, make_receiver, body, root.submit
            )
        except Exception as error:
            root.fail(error)
            raise
        if isinstance(receiver, HttpInferCall):
            receiver.report_errors_to(root.note_error)
        root.watch(receiver)
        return receiver

    def close(self) -> None:
        self._tracer.close()
