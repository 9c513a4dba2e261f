"""The TLS layer delivers a client's records over many turns, and reads no more meanwhile."""

import asyncio
import ssl
from contextlib import suppress

import pytest

from shoal.config.server.settings import Settings
from shoal.frontend.security.tls import with_tls
from tests.support.clients.certificates import Certificates
from tests.support.server import HOST


class Tcp:
    """A transport whose other end is a TLS client."""

    def __init__(self, certificates, inner):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificates.cert, certificates.key)
        self.paused, self.incoming, self.outgoing = False, ssl.MemoryBIO(), ssl.MemoryBIO()
        self.write = self.incoming.write
        self.client = certificates.context().wrap_bio(self.incoming, self.outgoing, False, HOST)
        self.layer = with_tls(lambda: inner, context, Settings())()
        self.layer.connection_made(self)

    async def shake_hands(self):
        for _ in range(2):
            with suppress(ssl.SSLWantReadError):
                self.client.do_handshake()
            self.layer.data_received(self.outgoing.read())
            while self.paused:
                await asyncio.sleep(0)

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def is_closing(self):
        return False

    def abort(self):
        pytest.fail("the connection was aborted")


class Sink(asyncio.BufferedProtocol):
    def __init__(self, rests):
        self.rests, self.received_bytes, self.buffer = rests, 0, memoryview(bytearray(100))

    def connection_made(self, transport):
        self.transport = transport

    def get_buffer(self, sizehint):
        return self.buffer

    def buffer_updated(self, nbytes):
        self.received_bytes += nbytes
        if self.rests:  # As a gRPC connection does when it has more frames than fit in a turn.
            self.transport.pause_reading()
            asyncio.get_running_loop().call_soon(self.transport.resume_reading)


@pytest.mark.parametrize(("rests", "records"), [(False, 20_000), (True, 50)])
def test_nothing_more_is_read_until_all_records_are_delivered(tmp_path, rests, records):
    async def run():
        sink = Sink(rests)
        tcp = Tcp(Certificates(tmp_path), sink)
        await tcp.shake_hands()
        for _ in range(records):
            tcp.client.write(b"a")
        tcp.layer.data_received(tcp.outgoing.read())
        assert 0 < sink.received_bytes < records
        while tcp.paused:
            await asyncio.sleep(0)
        assert sink.received_bytes == records

    asyncio.run(run())
