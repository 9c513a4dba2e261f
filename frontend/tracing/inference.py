"""Inference that samples its requests. A server that does not trace runs none of this."""

from collections.abc import Callable

from shoal.config.server.settings import Settings
from shoal.config.server.tracing import Tracing
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import Buffer
from shoal.frontend.inference.service import Call, CallerT, Decode, Inference, Respond, Submit
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.parameters import Headers
from shoal.frontend.scheduler_client.link import Link
from shoal.frontend.scheduler_client.session import Session
from shoal.frontend.tracing.tracer import Tracer


class TracingInference(Inference):
    def __init__(self, settings: Settings, link: Link, tracing: Tracing) -> None:
        super().__init__(settings, link)
        self._tracer = Tracer(tracing, settings.id)

    def start(
        self,
        model: str,
        version: str,
        headers: Headers,
        json_length: str | None,
        body: Buffer | Upload,
        respond: Respond,
        submit: Submit | None = None,
    ) -> Call:
        root = self._tracer.sample(self._link.session(), model, headers)
        if root is None:
            return super().start(model, version, headers, json_length, body, respond, submit)
        respond = root.noting_errors(respond)
        try:
            call = super().start(model, version, headers, json_length, body, respond, root.submit)
        except Exception as error:
            root.fail(error)
            raise
        root.watch(call)
        return call

    def begin(
        self,
        model: str,
        version: str,
        headers: Headers,
        decode: Decode,
        make_caller: Callable[[int, Session, ReplyPlan], CallerT],
        submit: Submit | None = None,
    ) -> CallerT:
        root = self._tracer.sample(self._link.session(), model, headers)
        if root is None:
            return super().begin(model, version, headers, decode, make_caller, submit)
        try:
            caller = super().begin(model, version, headers, decode, make_caller, root.submit)
        except Exception as error:
            root.fail(error)
            raise
        root.watch(caller)
        return caller

    def close(self) -> None:
        self._tracer.exporter.close()
