"""`--http-restricted-api`, on every route that the router has."""

import asyncio
import json
import re
from itertools import product

import pytest
import tritonclient.http as triton
from falcon.inspect import inspect_app
from tritonclient.utils import InferenceServerException

from shoal.config.server.restrictions import ApiGroup
from shoal.config.server.settings import Settings
from shoal.frontend.http.app import Application
from shoal.frontend.http.routes.guard import GROUPS
from shoal.frontend.http.routes.health import LiveResource
from tests.support.clients.raw_http import JSON_LENGTH, Client, chunked, exchange, head, post
from tests.support.server import tensor, wait_for
from tests.support.servers.frontend_models import serving

INFER = "/v2/models/stats/infer"  # The model answers with its parameters.
BODY = json.dumps({"inputs": [tensor("x", "INT32", [1], [1])]}).encode()
KEYS = {group: (f"Key-{group}", f"hunter2 of {group}") for group in ApiGroup}
KEY = ": ".join(KEYS["inference"])
# What Triton's documentation and source say, written apart from the server's own table.
TRITONS = {
    r"/v2/health/\w+|MODEL/ready": "health",
    r"/v2|MODEL": "metadata",
    r"MODEL/(infer|generate|generate_stream)": "inference",
    r"/v2/(system|cuda)sharedmemory/.*": "shared-memory",
    r"MODEL/config": "model-config",
    r"/v2/repository/.*": "model-repository",
    r"(/v2/models|MODEL)/stats": "statistics",
    r"(/v2|MODEL)/trace/setting": "trace",
    r"/v2/logging": "logging",
    # Triton's server has no such routes. Each is in the group of the Triton route most like it.
    r"/v1/models.*": "metadata",
    r"/v1/(completions|chat/completions|embeddings)": "inference",
}


def routes():
    """A path to a model that is not there, and Triton's group, for each of the router's routes."""
    for route in inspect_app(Application(Settings())._api).routes:
        short = re.sub(r"^/v2/models/{model}(/versions/{version})?", "MODEL", route.path)
        (group,) = (group for pattern, group in TRITONS.items() if re.fullmatch(pattern, short))
        yield re.sub(r"{\w+}", "7", route.path), group


def refusing_status(path):
    return 401 if path.startswith("/v1/") else 403


def refusal(group):
    return f"This API is restricted, expecting header '{KEYS[group][0]}'"


async def status_of(app, path):
    """Of a request without a key, straight from the application."""
    scope = {"type": "http", "asgi": {"version": "3.0"}, "http_version": "1.1", "method": "PUT"}
    scope |= {"path": path, "raw_path": path.encode(), "query_string": b"", "headers": []}
    events = []

    async def receive():
        return {"type": "http.request"}

    async def send(event):
        events.append(event)

    await app(scope | {"server": ("127.0.0.1", 8000)}, receive, send)
    return events[0]["status"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Each group has a key of its own. They come by a variable, and one of them from a file."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "key").write_text(KEYS["trace"][1] + "\r\n", "utf-8-sig")
    values = {group: f"{group}:{header}={secret}" for group, (header, secret) in KEYS.items()}
    values["trace"] = f"trace:Key-trace@{folder}/key"
    flags = ["--http-header-forward-pattern=.*", "--log-verbose=1"]
    env = {"SHOAL_HTTP_RESTRICTED_API": json.dumps(list(values.values()))}
    with serving(folder, ["stats"], *flags, env=env, ready=False) as server:
        health = dict([KEYS["health"]])
        wait_for(lambda: server.request("GET", "/v2/health/ready", None, health).status == 200)
        yield server
        assert "hunter2" not in server.log


def test_every_route_has_a_group_and_nothing_is_served_past_the_router():
    api = inspect_app(Application(Settings())._api)
    assert [route.path for route in api.routes if route.path not in GROUPS] == []
    assert api.sinks == api.static_routes == []


def test_a_route_without_a_group_answers_nobody():
    app = Application(Settings(http_restricted_api=("logging:key=value",)))
    app._api.add_route("/v2/new", LiveResource())
    assert asyncio.run(status_of(app, "/v2/new")) == 403


@pytest.mark.parametrize("restricted", ApiGroup)
def test_one_restriction_closes_its_own_routes_and_no_others(restricted):
    app = Application(Settings(http_restricted_api=(f"{restricted}:key=value",)))
    for path, group in routes():
        expected = refusing_status(path) if group == restricted else 405
        assert asyncio.run(status_of(app, path)) == expected, path


def test_every_route_opens_to_its_own_groups_key_and_to_no_other(server):
    for (path, group), method in product(routes(), ["GET", "POST", "OPTIONS", "HEAD", "DELETE"]):
        others = {header: secret for one, (header, secret) in KEYS.items() if one != group}
        for headers in ({}, others | {KEYS[group][0]: next(iter(others.values()))}):
            reply = server.request(method, path, None, headers)
            assert reply.status == refusing_status(path), (method, path)
            if method != "HEAD" and path.startswith("/v1/"):
                assert (
                    reply.error["message"] == f"The API key is missing or wrong. {refusal(group)}"
                )
            elif method != "HEAD":
                assert reply.error == refusal(group)
        assert server.request(method, path, None, dict([KEYS[group]])).status not in (401, 403)


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ([KEY], 200),
        (["kEY-INFERENCE:   hunter2 of inference  "], 200),
        ([KEY, "Key-inference: wrong"], 200),  # As in Triton, the first one counts.
        (["Key-inference: wrong", KEY], 403),
        (["Key-inference:"], 403),
        ([KEY[:-1]], 403),
        ([KEY + "x"], 403),
        ([KEY.upper()], 403),
        ([KEY.replace("-", "_")], 403),
        (["Connection: Upgrade", "Upgrade: h2c"], 403),
        (["Content-Encoding: gzip"], 403),  # Not 400: the body is never looked at.
    ],
)
def test_the_header_must_be_exact_but_for_the_case_of_its_name(server, fields, status):
    assert exchange(server, post(INFER, BODY, *fields)).status == status


@pytest.mark.parametrize(
    "target",
    [
        "/v2/models/stats/%69nfer",
        "/v2%2Fmodels%2fstats%2Finfer",
        "/v2/models/stats/versions/1/infer",
        f"/{INFER}",
        f"{INFER}/",
        f"{INFER}?/v2/health/live",
        f"{INFER}#x",
        f"{INFER}%00",
        "/v2/models//infer",
        "/v2/models/../infer",
        f"/v2/health/live/../../..{INFER}",
        f"http://127.0.0.1{INFER}",
        INFER[1:],
        "*",
    ],
)
def test_no_spelling_of_a_path_gets_past(server, target):
    others = [": ".join(pair) for group, pair in KEYS.items() if group != "inference"]
    with_key = exchange(server, post(target, BODY, KEY, *others)).status
    without = exchange(server, post(target, BODY, *others)).status
    assert without == 403 or without == with_key in (400, 404)


def test_each_request_of_a_connection_is_checked_by_itself(server):
    allowed, smuggled = post(INFER, BODY, KEY), post(INFER, post(INFER, BODY, KEY))
    with Client(server, allowed + smuggled + head(INFER, method="HEAD") + allowed) as client:
        statuses = [client.reply(has_body).status for has_body in (True, True, False, True)]
    assert statuses == [200, 403, 403, 200]


def test_a_key_in_a_trailer_is_no_key(server):
    assert exchange(server, chunked(INFER, [BODY], trailer=f"{KEY}\r\n".encode())).status == 403


@pytest.mark.parametrize("field", [f"{JSON_LENGTH}: 2", "Expect: 100-continue"])
def test_a_refusal_does_not_wait_for_the_body_and_stores_none_of_it(server, field):
    before = server.shared_bytes()
    with Client(server, head(INFER, "Content-Length: 8000000", field)) as client:
        assert client.reply().error == refusal("inference")
        assert server.shared_bytes() <= before


def test_a_client_that_sends_a_large_body_anyway_hears_the_refusal(server):
    assert server.post(INFER, bytes(8 << 20)).error == refusal("inference")


def test_no_secret_reaches_a_model(server):
    headers = dict(KEYS.values()) | {"tenant": "a"}
    for path, body in ((INFER, BODY), ("/v2/models/stats/generate", {"x": 1})):
        reply = server.post(path, body, headers)
        assert b"tenant" in reply.body
        assert b"hunter2" not in reply.body
    (worker,) = server.workers()
    assert "hunter2" not in repr((worker.environ(), worker.cmdline()))


def test_the_metrics_port_is_not_restricted_and_serves_no_api(server):
    assert server.metrics()
    assert server.request("POST", INFER, BODY, port=server.metrics_port).status == 404


def test_tritonclient_gets_in_with_its_headers(server):
    with triton.InferenceServerClient(server.url) as client:
        with pytest.raises(InferenceServerException, match="This API is restricted"):
            client.get_server_metadata()
        assert client.get_server_metadata(dict([KEYS["metadata"]]))["name"] == "shoal"
