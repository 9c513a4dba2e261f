"""What stays in shared memory between requests: clients' regions, sequences' state, the cache."""

import http.client
import json
from contextlib import closing

import pytest

from shoal.frontend.client_shm.region_files import MAX_KEY_BYTES
from shoal.frontend.management.shared_memory import MAX_NAME_LENGTH
from shoal.ipc.messages.inference import MAX_SEQUENCE_ID_CHARACTERS
from shoal.ipc.reports.regions import MAX_REGIONS
from tests.support.clients.regions import shm_path_fixture
from tests.support.server import HOST, LIMIT_S, wait_for
from tests.system.limits.capped_server import FULL_SIZE, MIB, capped_server, evaluate, within

pytestmark = pytest.mark.slow

SHM_BYTES = 128 * MIB
STATE_BYTES, CACHE_BYTES = SHM_BYTES // 8, SHM_BYTES // 4
REGIONS = "/v2/systemsharedmemory"

shm_path = shm_path_fixture()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = [f"--shm-budget={SHM_BYTES}", "--allow-client-shm=true"]
    flags.append(f"--cache-config=local,size={100 * SHM_BYTES}")
    folder = tmp_path_factory.mktemp("shared")
    with capped_server(folder, *flags, evaluators=["stateful", "cached"]) as server:
        yield server


@pytest.fixture
def register(server):
    """A function that registers a region, and returns the error if there is one."""

    def register(name, key, size_bytes=1):
        body = json.dumps({"key": key, "byte_size": size_bytes})
        connection.request("POST", f"{REGIONS}/region/{name}/register", body)
        response = connection.getresponse()
        answer = response.read()
        assert response.status in (200, 400)
        return json.loads(answer)["error"] if response.status == 400 else None

    with closing(http.client.HTTPConnection(HOST, server.port, timeout=LIMIT_S)) as connection:
        yield register
    assert server.post(f"{REGIONS}/unregister").status == 200


@pytest.fixture
def longest_key(shm_path):
    path = shm_path()
    path = path.with_name(path.name.ljust(MAX_KEY_BYTES - 1, "a"))
    path.write_bytes(b"\7")
    yield f"/{path.name}"
    path.unlink()


def from_region(server, name, size_bytes):
    parameters = {"shared_memory_region": name, "shared_memory_byte_size": size_bytes}
    one = {"name": "x", "datatype": "UINT8", "shape": [size_bytes], "parameters": parameters}
    return server.infer("gated", one)


def test_there_may_be_as_many_regions_as_the_limit_with_the_longest_names_and_keys(
    server, register, longest_key
):
    *names, extra = (str(index).ljust(MAX_NAME_LENGTH, "a") for index in range(MAX_REGIONS + 1))
    (frontend,) = server.frontends()
    with within(server, 32 * MIB):
        assert {register(name, longest_key) for name in names} == {None}
        assert f"{MAX_REGIONS}" in register(extra, longest_key)
        assert len(server.get(f"{REGIONS}/status").json) == MAX_REGIONS
        assert from_region(server, names[-1], 1).outputs == {"y": [7]}
        assert server.post(f"{REGIONS}/unregister").status == 200
    assert frontend.num_fds() < 200


def test_a_longer_name_or_key_is_refused(server, register, longest_key):
    with within(server, 0):
        assert f"1 to {MAX_NAME_LENGTH}" in register("a" * (MAX_NAME_LENGTH + 1), longest_key)
        assert f"{MAX_KEY_BYTES}" in register("a", longest_key + "a")


def test_a_vast_region_is_not_read_beyond_the_budget(server, register, shm_path):
    path, size_bytes = shm_path(), 1 << 40
    with path.open("wb") as file:
        file.truncate(size_bytes)  # It has no pages.
    with within(server, 0):
        assert register("vast", f"/{path.name}", size_bytes) is None
        refusal = from_region(server, "vast", size_bytes)
        assert from_region(server, "vast", 1).outputs == {"y": [0]}
    assert refusal.status == 503
    assert "half of --shm-budget" in refusal.error


def keep(server, sequence, size_bytes, **flags):
    return evaluate(
        server, "stateful", f"zeros('new', {size_bytes})", sequence_id=sequence, **flags
    )


def test_the_state_of_sequences_takes_an_eighth_of_the_budget(server):
    room = STATE_BYTES // MIB
    with within(server, 3 * STATE_BYTES):
        replies = [keep(server, one, MIB, sequence_start=True) for one in range(1, 3 * room + 1)]
        assert [reply.status for reply in replies] == [200] * room + [503] * 2 * room
        assert "an eighth of --shm-budget" in replies[-1].error
        for one in range(1, room + 1):
            assert keep(server, one, 1, sequence_end=True).status == 200
    # A step has the old state, the model's copy of it and the new one, which is then copied too.
    with within(server, 5 * STATE_BYTES):
        assert keep(server, 1, STATE_BYTES, sequence_start=True).status == 200
        assert "an eighth of --shm-budget" in keep(server, 1, STATE_BYTES + 1).error


def test_the_id_of_a_sequence_may_be_as_long_as_its_limit(server):
    whole = {"sequence_start": True, "sequence_end": True}
    with within(server, 0):
        assert keep(server, "\N{FISH}" * MAX_SEQUENCE_ID_CHARACTERS, 1, **whole).status == 200
        refusal = keep(server, "a" * (MAX_SEQUENCE_ID_CHARACTERS + 1), 1, **whole)
    assert refusal.status == 400
    assert f"{MAX_SEQUENCE_ID_CHARACTERS} characters at most" in refusal.error


def is_hit(server, key, size_bytes):
    def hits():
        return server.statistics("cached")["inference_stats"]["cache_hit"]["count"]

    before = hits()
    fill(server, key, size_bytes)
    return hits() > before


def fill(server, key, size_bytes):
    """Get a response of this size from the cached model, retrying while shared memory is full.

    Each refusal makes other workers return their idle memory.
    """

    def is_answered():
        reply = evaluate(server, "cached", action, binary_data_output=True)
        assert reply.status == 200 or "shared memory is full" in reply.error
        return reply.status == 200

    action = f"zeros('zeros', {size_bytes}) # {key}"
    wait_for(is_answered, "room for the response")


@pytest.mark.parametrize("size_bytes", [MIB, *([1] if FULL_SIZE else [])])
def test_the_cache_keeps_the_newest_entries_in_a_quarter_of_the_budget(server, size_bytes):
    room = CACHE_BYTES // (size_bytes + 768 + 2 * 512)
    with within(server, 2 * CACHE_BYTES):
        for key in range(3 * room):
            fill(server, key, size_bytes)
        assert is_hit(server, 3 * room - room // 2, size_bytes)
        assert not is_hit(server, 2 * room - 1, size_bytes)


def test_a_response_that_is_larger_than_the_cache_is_answered_and_not_kept(server):
    with within(server, 4 * CACHE_BYTES):
        fill(server, "large", CACHE_BYTES + 1)
        assert not is_hit(server, "large", CACHE_BYTES + 1)
