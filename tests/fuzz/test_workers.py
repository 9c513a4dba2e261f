"""The two worker classes agree on where each request ends."""

from itertools import islice, product

import pytest

from tests.fuzz import streams
from tests.fuzz.mutation import mutants
from tests.fuzz.workers import answers, both_servers, compare
from tests.support.clients.wire import ECHO, JSON_LENGTH, LIVE, Client, head, integers, post

pytestmark = pytest.mark.slow

BODY = integers(7)
CHUNKS = b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)
CHUNKED, KEEP_ALIVE = "Transfer-Encoding: chunked", "Connection: keep-alive"

# Each made them differ once. With it are the statuses that come before the connection ends.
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
def servers(tmp_path_factory):
    with both_servers(tmp_path_factory.mktemp("servers")) as servers:
        yield servers


@pytest.mark.parametrize(("request_bytes", "statuses"), FOUND.values(), ids=FOUND)
def test_what_once_parted_them_no_longer_does(servers, request_bytes, statuses):
    for server in servers:
        assert [status for status, _ in answers(server, request_bytes + LIVE)] == statuses


def test_nothing_is_served_after_a_refusal_that_says_it_closes(servers):
    for server in servers:
        with Client(server, post(ECHO, bytes(streams.MAX_BODY_BYTES + 1)) + LIVE) as client:
            reply = client.reply()
            assert (reply.status, reply.headers["Connection"]) == (413, "close")
            assert client.rest() == b""


def test_valid_pipelines_get_the_same_replies(servers):
    for data in streams.SEEDS:
        assert compare(servers, data), data
        assert answers(servers[0], data)


def test_conflicting_lengths_get_the_same_replies(servers):
    right, longer = len(BODY), len(BODY + LIVE)
    lengths = [[], [0], [right], [longer], [right, right], [right, longer], [f"{right}, {right}"]]
    codings = [[], ["chunked"], ["identity"], ["chunked", "chunked"]]
    json_lengths = [[], [0], [right], [longer], [right, 0]]
    names = ("Content-Length", "Transfer-Encoding", JSON_LENGTH)
    for *values, body in product(lengths, codings, json_lengths, [BODY, CHUNKS]):
        fields = [
            f"{name}: {one}" for name, some in zip(names, values, strict=True) for one in some
        ]
        for order in {tuple(fields), tuple(reversed(fields))}:
            assert compare(servers, LIVE + head(ECHO, *order) + body + LIVE), order


def test_damaged_streams_never_get_different_replies(servers):
    for data in islice(mutants(streams.SEEDS, streams.WORDS), 150):
        compare(servers, data)
