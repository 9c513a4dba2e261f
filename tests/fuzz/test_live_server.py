"""A real server finds where each request ends, and refuses one whose end is in doubt."""

from itertools import islice, product

import pytest

from tests.fuzz import grpc_streams, streams
from tests.fuzz.live_server import answers, echo_server, send_frames
from tests.fuzz.mutation import mutants
from tests.support.clients import grpc_calls
from tests.support.clients.raw_http import ECHO, JSON_LENGTH, LIVE, Client, head, integers, post

pytestmark = pytest.mark.slow

BODY = integers(7)
CHUNKS = b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)
CHUNKED, KEEP_ALIVE = "Transfer-Encoding: chunked", "Connection: keep-alive"

# HTTP parsers disagree about these. Each comes with the statuses sent before the connection ends.
FOUND = {
    "chunks in HTTP/1.0": (head(ECHO, CHUNKED, KEEP_ALIVE, version="1.0") + CHUNKS, []),
    "no version": (b"GET /v2\r\n\r\n", []),
    "version 2.0": (head("/v2", KEEP_ALIVE, method="GET", version="2.0"), []),
    "another coding": (head(ECHO, "Transfer-Encoding: gzip, chunked") + CHUNKS, []),
    "a length of 5000 digits": (head(ECHO, "Content-Length: " + "9" * 5000), []),
    "an absolute URL": (post(f"http://test{ECHO}", BODY), [200, 200]),
    "a fragment": (post(f"{ECHO}#part", BODY), [404, 200]),
    "keep-alive and close": (post(ECHO, BODY, f"{KEEP_ALIVE}, close", version="1.0"), [200]),
    "a proxy's keep-alive": (post(ECHO, BODY, f"Proxy-{KEEP_ALIVE}", version="1.0"), [200]),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with echo_server(tmp_path_factory.mktemp("server")) as server:
        yield server


def statuses_of(server, data):
    return [status for status, _ in answers(server, data)]


@pytest.mark.parametrize(("request_bytes", "statuses"), FOUND.values(), ids=FOUND)
def test_a_request_that_parsers_disagree_on_gets_its_known_replies(server, request_bytes, statuses):
    assert statuses_of(server, request_bytes + LIVE) == statuses


def test_nothing_is_served_after_a_refusal_that_says_it_closes(server):
    with Client(server, post(ECHO, bytes(streams.MAX_BODY_BYTES + 1)) + LIVE) as client:
        reply = client.reply()
        assert (reply.status, reply.headers["Connection"]) == (413, "close")
        assert client.rest() == b""


def test_valid_pipelines_are_answered(server):
    for data in streams.SEEDS:
        assert answers(server, data), data


def test_a_request_with_conflicting_lengths_is_refused_and_ends_the_connection(server):
    right, longer = len(BODY), len(BODY + LIVE)
    lengths = [[], [0], [right], [longer], [right, right], [right, longer], [f"{right}, {right}"]]
    codings = [[], ["chunked"], ["identity"], ["chunked", "chunked"]]
    json_lengths = [[], [0], [right], [longer], [right, 0]]
    names = ("Content-Length", "Transfer-Encoding", JSON_LENGTH)
    for *values, body in product(lengths, codings, json_lengths, [BODY, CHUNKS]):
        fields = [
            f"{name}: {one}" for name, some in zip(names, values, strict=True) for one in some
        ]
        # The only clear framings are one plain length, one `chunked`, or neither.
        is_clear = values[:2] in ([[], ["chunked"]], *([some, []] for some in lengths[:4]))
        for order in {tuple(fields), tuple(reversed(fields))}:
            statuses = statuses_of(server, LIVE + head(ECHO, *order) + body + LIVE)
            assert statuses[:1] == [200], order
            assert is_clear or statuses == [200], order


def test_damaged_streams_are_answered_without_a_500_or_a_hang(server):
    for data in islice(mutants(streams.SEEDS, streams.WORDS), 150):
        answers(server, data)


def test_damaged_grpc_frames_harm_no_other_connection(server):
    for data in islice(mutants(grpc_streams.SEEDS, grpc_streams.WORDS), 150):
        send_frames(server, data)
    assert grpc_calls.answers(server.grpc_url, "ModelInfer", grpc_streams.echo_request(b"abc"))
    assert "Traceback" not in server.log
