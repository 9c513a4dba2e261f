"""A connection's replies do not depend on how the bytes arrive, and it leaks no memory."""

import asyncio

from shoal.config.server.settings import Settings
from shoal.frontend.http.worker.connection import SPILL_AFTER_S
from tests.fuzz import streams
from tests.fuzz.frontend import FakeServer, Wire
from tests.fuzz.mutation import chance_of, pieces_of

SEEDS, WORDS, FOUND = streams.SEEDS, streams.WORDS, []

_SIZE = {"http_max_input_size": streams.MAX_BODY_BYTES}
_OPEN = FakeServer(Settings(**_SIZE))
_GUARDED = FakeServer(Settings(**_SIZE, http_restricted_api=("inference:key=never-sent",)))


def check(data):
    escaped = []
    with asyncio.Runner() as runner:
        runner.get_loop().set_exception_handler(lambda loop, context: escaped.append(context))
        runner.get_loop().run_until_complete(_check(data))
    assert not escaped


async def _check(data):
    chance = chance_of(data)
    whole = await converse(_OPEN, [data])
    split = await converse(_OPEN, pieces_of(data, chance), chance)
    assert whole[:-1] == split[:-1]
    assert whole[-1:] == split[-1:] or (is_refusal(whole[-1]) and is_refusal(split[-1]))
    cut_short = pieces_of(data[: chance.randint(0, len(data))], chance)
    await converse(chance.choice([_OPEN, _GUARDED]), cut_short, chance, hang_up=True)
    assert not _GUARDED.session.submitted or b"never-sent" in data


def is_refusal(reply):
    """A request with two faults, such as its size and its syntax, may be refused for either."""
    status, last, _ = reply
    return last and status in (400, 413)


async def converse(server, pieces, chance=None, hang_up=False):
    wire = Wire(server)
    connection = wire.connection
    for piece in pieces:
        while piece and not wire.closed:
            if wire.paused:
                await settle(connection)
                assert wire.ended or not wire.paused, "reading never resumes"
                if wire.ended:
                    break
            piece = wire.deliver(piece)
        match chance and chance.randrange(40):
            case 0:
                connection.pause_writing()
            case 1:
                await settle(connection)
            case 2:
                connection.check_deadline(2 * SPILL_AFTER_S)
            case 3 | 4:
                await asyncio.sleep(0)
    if not hang_up:
        await settle(connection)
        connection.check_deadline(1e6)
        assert wire.ended, "no deadline ends the connection"
    wire.close()
    connection.connection_lost(None)
    await asyncio.sleep(0)
    while len(asyncio.all_tasks()) > 1:
        await asyncio.sleep(0)
    server.assert_holds_nothing()
    replies = streams.replies_in(wire.written) if not hang_up else []
    assert all(status != 500 for status, _, _ in replies)
    assert not any(last for _, last, _ in replies[:-1])
    # A request that stops within its method gets a 408 or just a close, as the reads fell.
    return [reply for reply in replies if reply[0] != 408]


async def settle(connection):
    connection.resume_writing()
    while connection.busy and not connection.transport.closed:
        await asyncio.sleep(0)
