"""deploy/haproxy.cfg, run by the real HAProxy."""

import errno
import json
import re
import socket
import subprocess
from contextlib import ExitStack, closing

import numpy as np
import pytest
import tritonclient.http as triton

from shoal.config.server.settings import Settings
from tests.support.clients.certificates import Certificates
from tests.support.paths import ROOT
from tests.support.server import HOST, LIMIT_S, tensor, wait_for
from tests.system.fleet.balancer import CONFIG, DRAIN, Fleet

pytestmark = pytest.mark.fleet


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with ExitStack() as stack:
        yield Fleet(tmp_path_factory.mktemp("fleet"), stack)


@pytest.fixture
def fleet(running):
    running.wait_until_up()
    return running


def number(pattern):
    return int(re.search(rf"(?m)^ +{pattern}", CONFIG)[1])


def refuses(port):
    with socket.socket() as sock:
        return sock.connect_ex((HOST, port)) == errno.ECONNREFUSED


def sequence(id, start=False, end=False):
    return {"sequence_id": id, "sequence_start": start, "sequence_end": end}


@pytest.mark.parametrize("env", [{}, {"NOTIFY_SOCKET": ""}], ids=["by hand", "under systemd"])
def test_the_file_is_valid_as_shipped_and_draws_no_warning(env, tmp_path):
    (tmp_path / "haproxy.cfg").write_text(CONFIG)
    argv = ["env", *(f"{key}=" for key in env), "haproxy", "-dW", "-c", "-f", "haproxy.cfg"]
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_files_limits_agree_with_the_servers_defaults():
    defaults, connections = Settings(), number(r"maxconn (\d+)")
    purge_s = number(r"default-server pool-purge-delay (\d+)s") * (connections.bit_length() + 1)
    assert max(purge_s, number(r"timeout http-keep-alive (\d+)s")) < defaults.http_keep_alive_secs
    assert number(r"timeout http-request (\d+)s") == defaults.http_read_timeout_secs
    assert connections < defaults.http_max_connections
    notice_s = number(r"default-server check inter (\d+)s") * number(r"default-server.* fall (\d+)")
    assert notice_s < int(DRAIN.partition("=")[2])


def test_a_rolling_restart_under_load_fails_no_request(fleet):
    with fleet.load("even", clients=8) as counts:
        wait_for(lambda: counts["a"] > 20 and counts["b"] > 20, "traffic to both")
        for name in "ab":  # The next is stopped at once, before HAProxy can know that one is back.
            fleet.servers[name].process.terminate()
            assert fleet.servers[name].process.wait(LIMIT_S) == 0
            fleet.start(name)
        before = counts.copy()
        wait_for(lambda: all(counts[name] > before[name] + 20 for name in "ab"), "both again")


def test_the_slower_server_gets_a_lower_weight_and_less_traffic(fleet):
    def weights_differ():
        view = fleet.view()
        return int(view["b"]["weight"]) + 8 < int(view["a"]["weight"]) < 80

    with fleet.load("uneven", clients=8) as counts:
        wait_for(weights_differ, "the weights to part")
        before = counts.copy()
        wait_for(lambda: (counts - before).total() > 100, "more requests")
    since = counts - before
    assert since["a"] > 2 * since["b"] > 0


def test_the_manuals_lines_for_mutual_tls_and_a_restricted_health_check_work(tmp_path):
    certificates = Certificates(tmp_path)
    manual = (ROOT / "docs/operate/haproxy.md").read_text()
    lines = "".join(re.findall(r"(?m)^(?:http-check send|default-server ssl) .*\n", manual))
    lines = lines.replace("/etc/haproxy/shoal-ca.pem", str(certificates.root))
    lines = lines.replace("/etc/haproxy/shoal-client.pem", str(certificates.client))
    flags = "--http-restricted-api=health,statistics:admin-key=SECRET", *certificates.flags(True)
    with ExitStack() as stack:
        fleet = Fleet(tmp_path, stack, flags, lines)
        wait_for(lambda: {fleet.view()[name]["check_code"] for name in "ab"} == {"200"}, "checks")
        with fleet.load("even", clients=4) as counts:
            wait_for(lambda: counts["a"] > 20 and counts["b"] > 20, "traffic to both")
            fleet.servers["a"].process.terminate()
            assert fleet.servers["a"].process.wait(LIMIT_S) == 0
        with fleet.connect() as connection:
            connection.request("GET", "/v2/models/stats")
            assert connection.getresponse().status == 403


def test_a_model_is_routed_to_the_servers_that_have_it(fleet):
    for model in ("llm", "llm/versions/1", "ll%6D"):
        assert {fleet.infer(model) for _ in range(10)} == {"b"}
    wait_for(lambda: fleet.infer("even") == "a", "another model on the other server")


@pytest.mark.parametrize(
    ("prompt", "headers"),
    [("a", {}), ("a" * 20_000, {"X-Model": "diffusion"})],
    ids=["body", "header"],
)
def test_openais_requests_are_routed_by_their_model_too(fleet, prompt, headers):
    body = json.dumps({"prompt": prompt, "model": "diffusion"})
    for _ in range(6):
        for request in (
            ("POST", "/v1/completions", body, headers),
            ("GET", "/v1/models/diffusion"),
        ):
            with fleet.connect() as connection:
                connection.request(*request)
                assert connection.getresponse().status == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_chunk_is_passed_on_at_once_and_hanging_up_reaches_the_model(fleet, stream):
    body = {"model": "diffusion", "prompt": f"endless {stream}", "stream": stream}
    with fleet.connect() as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        fleet.servers["b"].wait_for_log(f"began endless {stream}")
        if stream:
            with connection.getresponse() as response:
                assert b'"text":"first"' in response.readline()
    fleet.servers["b"].wait_for_log(f"cancelled endless {stream}")


def spread(start):
    """Start sequences until both servers have some. Return each one's server, by number."""
    homes = {}
    while min(list(homes.values()).count(name) for name in "ab") < 2:
        assert len(homes) < 40, homes
        homes[len(homes)] = start(len(homes))
    return homes


@pytest.mark.parametrize(
    "name",
    [lambda n: 10**15 + n, lambda n: 2**64 - 1 - n * 2**56, lambda n: f"{'long' * 200}{n}"],
    ids=["integers", "huge integers", "strings"],
)
def test_tritonclients_sequences_stay_on_their_servers(fleet, name):
    x = triton.InferInput("x", [1, 100_000], "INT32")  # The JSON is still short.
    x.set_data_from_numpy(np.ones((1, 100_000), np.int32))
    with closing(triton.InferenceServerClient(f"{HOST}:{fleet.port}")) as client:

        def step(number, **flags):
            result = client.infer("chat", [x], sequence_id=name(number), **flags)
            return result.as_numpy("server").item().decode()

        homes = spread(lambda number: step(number, sequence_start=True))
        for number, home in homes.items():
            assert [step(number), step(number), step(number, sequence_end=True)] == [home] * 3


def test_the_header_keeps_a_sequence_whose_body_is_too_long_to_read(fleet):
    inputs = [tensor("x", "INT32", [1, 20_000], [1] * 20_000)]

    def step(number, **flags):
        id = f"long, {number}"
        parameters = sequence(id, **flags)
        return fleet.infer("chat", {"X-Sequence-Id": id}, inputs=inputs, parameters=parameters)

    for number, home in spread(lambda number: step(number, start=True)).items():
        assert [step(number), step(number), step(number, end=True)] == [home] * 3


def test_a_sequence_stays_on_its_server_through_generate(fleet):
    def step(number, **flags):
        with fleet.connect() as connection:
            body = json.dumps({"x": 1, **sequence(f"generate {number}", **flags)})
            connection.request("POST", "/v2/models/chat/generate", body)
            return json.load(connection.getresponse())["server"]

    for number, home in spread(lambda number: step(number, start=True)).items():
        assert [step(number), step(number), step(number, end=True)] == [home] * 3


def test_a_sequence_id_of_zero_ties_nothing_to_a_server(fleet):
    assert {fleet.infer("even", parameters={"sequence_id": 0}) for _ in range(40)} == {"a", "b"}


def test_a_drained_server_keeps_its_sequences_and_gets_no_new_ones(fleet):
    def step(number, **flags):
        return fleet.infer("chat", parameters=sequence(1000 + number, **flags))

    homes = spread(lambda number: step(number, start=True))
    fleet.servers["a"].command("drain")
    try:
        fleet.wait_until("a", "DOWN")
        assert {number: step(number, end=True) for number in homes} == homes
        assert {step(100 + number, start=True, end=True) for number in range(6)} == {"b"}
    finally:
        fleet.servers["a"].command("undrain")


def test_a_request_is_still_served_when_every_server_drains(fleet):
    for server in fleet.servers.values():
        server.command("drain")
    try:
        wait_for(lambda: not any(fleet.view()[name]["status"].startswith("UP") for name in "ab"))
        assert fleet.infer("even") == "a"
    finally:
        for server in fleet.servers.values():
            server.command("undrain")


def test_a_killed_servers_requests_go_to_the_other_before_any_check_has_noticed(fleet):
    processes = fleet.servers["a"].descendants()
    for process in (fleet.servers["a"].process, *processes):
        process.kill()
    # A process's sockets stay open until its last thread has gone.
    wait_for(lambda: refuses(fleet.servers["a"].port), "its port to close")
    assert {fleet.infer("even") for _ in range(20)} == {"b"}
    fleet.start("a")
