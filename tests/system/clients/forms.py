"""One blocking interface to tritonclient's four forms: HTTP and gRPC, with and without asyncio."""

import asyncio
import inspect
import queue
from contextlib import contextmanager
from importlib import import_module

import pytest
from google.protobuf.message import Message
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.server import LIMIT_S

FORMS = ["http", "http.aio", "grpc", "grpc.aio"]


class Client:
    """Has the methods of `InferenceServerClient`, but returns each protobuf as a dict."""

    def __init__(self, form, server):
        self.module = import_module(f"tritonclient.{form}")
        self.grpc = form.startswith("grpc")
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._asyncio = form.endswith("aio")
        url = server.grpc_url if self.grpc else server.url

        async def connect():
            return self.module.InferenceServerClient(url)

        self._client = self._runner.run(connect())

    def __getattr__(self, name):
        def call(*args, **kwargs):
            result = getattr(self._client, name)(*args, **kwargs)
            return plain(self._runner.run(result) if inspect.iscoroutine(result) else result)

        return call

    def disconnect(self):
        self.close()
        self._runner.close()

    def inputs(self, **arrays):
        return [
            self.module.InferInput(
                name, array.shape, np_to_triton_dtype(array.dtype)
            ).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]

    def output(self, name, **options):
        return self.module.InferRequestedOutput(name, **options)

    @contextmanager
    def refusal(self, http, grpc, mentions=""):
        """Expect the block to fail with whichever of these two statuses suits the client's
        protocol.
        """
        with pytest.raises(InferenceServerException) as caught:
            yield
        assert caught.value.status() == (f"StatusCode.{grpc}" if self.grpc else str(http))
        assert mentions in caught.value.message()

    def stream(self, requests, **options):
        """Send `requests` on one stream and close it. Return each result or error, in order."""
        if self._asyncio:
            return self._runner.run(self._stream_asyncio(requests, options))
        arrived = queue.SimpleQueue()
        self._client.start_stream(
            lambda result, error: arrived.put(error or result), LIMIT_S, **options
        )
        try:
            for request in requests:
                self._client.async_stream_infer(**request)
        finally:
            self._client.stop_stream()
        return [arrived.get() for _ in range(arrived.qsize())]

    async def _stream_asyncio(self, requests, options):
        async def send():
            for request in requests:
                yield dict(request)

        responses = self._client.stream_infer(send(), LIMIT_S, **options)
        return [error or result async for result, error in responses]


def plain(value):
    """Return a protobuf as HTTP would show it: with defaults, enums by name and integers as
    numbers.
    """
    if not isinstance(value, Message):
        return value
    document = {}
    for field in value.DESCRIPTOR.fields:
        if field.has_presence and not value.HasField(field.name):
            continue
        item = getattr(value, field.name)
        if field.enum_type:
            document[field.name] = field.enum_type.values_by_number[item].name
        elif field.message_type and field.message_type.GetOptions().map_entry:
            document[field.name] = {key: plain(one) for key, one in item.items()}
        else:
            document[field.name] = (
                [plain(one) for one in item] if field.is_repeated else plain(item)
            )
    return document
