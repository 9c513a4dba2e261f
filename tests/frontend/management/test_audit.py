"""Who may change the log and trace settings, and the log line that every change leaves."""

import json

import pytest
from tritonclient.grpc import service_pb2 as pb

from shoal.config.server.restrictions import GRPC, HTTP
from shoal.config.server.settings import Settings
from shoal.frontend.management.audit import Action, AuditedCall, CallOrigin, SettingsPolicy
from shoal.frontend.security.access import RestrictedError
from tests.frontend.sized import write_sized_models
from tests.support.clients.grpc_calls import channel, outcome
from tests.support.clients.raw_http import exchange, head
from tests.support.server import HOST, Server

ELSEWHERE = "192.0.2.7"  # Only ever a value: nothing connects to it.
PROXIED = {"x-forwarded-for": ELSEWHERE}


def may_change(address, headers=(), wire=HTTP, action=Action.LOG_SETTINGS, **flags):
    call = AuditedCall(action, CallOrigin.at(address and (address, 5000), headers))
    try:
        SettingsPolicy(Settings(**flags), wire).admit(call, {"log_info": False})
    except RestrictedError:
        return False
    return True


@pytest.mark.parametrize("wire", [HTTP, GRPC])
def test_only_this_machine_may_change_settings_by_default(wire):
    assert all(may_change(one, wire=wire) for one in ("127.0.0.1", "::1", "::ffff:127.0.0.1"))
    others = ELSEWHERE, f"::ffff:{ELSEWHERE}", "2001:db8::1", None
    assert not any(may_change(one, wire=wire) for one in others)


@pytest.mark.parametrize(
    "name",
    [b"X-Forwarded-For", b"forwarded", b"X-Real-IP", b"X-Forwarded-Proto", b"Via", b"Origin"],
)
def test_a_forwarding_header_makes_a_client_remote_and_never_local(name):
    assert not may_change(HOST, [(name, b"127.0.0.1")])
    assert not may_change(ELSEWHERE, [(name, b"127.0.0.1")])


def test_a_secret_opens_only_its_own_group_and_protocol_and_the_flag_opens_all():
    secret = {"http_restricted_api": ("logging:key=value",)}
    assert may_change(ELSEWHERE, **secret)
    assert not may_change(ELSEWHERE, wire=GRPC, **secret)
    assert not may_change(ELSEWHERE, action=Action.TRACE_SETTINGS, **secret)
    assert may_change(ELSEWHERE, wire=GRPC, allow_remote_settings=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = [f"--log-{level}=false" for level in ("warning", "error")]
    flags += ["--model-control-mode=explicit"]
    flags += ["--http-restricted-api=shared-memory:key=hunter2"]
    flags += ["--grpc-restricted-protocol=shared-memory:key=hunter2"]
    with Server(write_sized_models(tmp_path_factory.mktemp("models")), *flags, grpc=True) as server:
        silence = {"log_info": False, "log_format": "json"}
        assert server.post("/v2/logging", silence).status == 200
        yield server
        assert "hunter2" not in server.log


@pytest.fixture
def audited(server):
    """Gives the action, the outcome and the subject of each record since the test began."""
    start = len(server.log)

    def read():
        records = [json.loads(line) for line in server.log[start:].splitlines()]
        records = [one for one in records if one["message"].startswith("audit: ")]
        assert {one["client"] for one in records} <= {HOST}
        return [
            (
                *one["message"].split(": ")[1:3],
                *(one[key] for key in ("model", "region", "forwarded_for") if key in one),
            )
            for one in records
        ]

    return read


@pytest.mark.slow
def test_through_a_proxy_settings_are_read_but_not_changed(server, audited):
    log, trace = pb.LogSettingsRequest(), pb.TraceSettingRequest()
    log.settings["log_info"].bool_param = True
    trace.settings["trace_rate"].value.append("5")
    for path, change in {
        "logging": {"log_info": True},
        "trace/setting": {"trace_rate": "5"},
    }.items():
        before = server.request("GET", f"/v2/{path}", None, PROXIED).json
        reply = server.post(f"/v2/{path}", change, PROXIED)
        assert (reply.status, "--allow-remote-settings" in reply.error) == (403, True)
        assert server.post(f"/v2/{path}", {}, PROXIED).json == before
    with channel(server.grpc_url) as client:
        for call, change in {"LogSettings": log, "TraceSetting": trace}.items():
            metadata = list(PROXIED.items())
            assert outcome(client, call, change.SerializeToString(), metadata)[0] == "UNAVAILABLE"
            assert outcome(client, call, b"", metadata)[0] == "OK"
    actions = [Action.LOG_SETTINGS, Action.TRACE_SETTINGS] * 2
    assert audited() == [(action, "refused", ELSEWHERE) for action in actions]


@pytest.mark.slow
def test_every_change_over_http_is_logged_with_logging_turned_off(server, audited):
    server.post("/v2/repository/models/whole/load")
    server.post("/v2/models/whole/trace/setting", {"trace_rate": "5"})
    server.post("/v2/repository/models/whole/unload")
    server.post("/v2/repository/index")
    server.post("/v2/logging", b"{")
    server.post("//v2/systemsharedmemory/region/r/%72egister", {})
    server.post("/v2/cudasharedmemory/unregister", None, {"key": "hunter2"})
    exchange(server, head("/v2/repository/models/big/load", f"Content-Length: {1 << 30}"))
    assert audited() == [
        (Action.LOAD, "started", "whole"),
        (Action.LOAD, "done", "whole"),
        (Action.TRACE_SETTINGS, "done", "whole"),
        (Action.UNLOAD, "done", "whole"),
        (Action.LOG_SETTINGS, "failed"),
        (Action.REGISTER, "refused", "r"),
        (Action.UNREGISTER, "done"),
        (Action.LOAD, "failed", "big"),
    ]


@pytest.mark.slow
def test_every_change_over_grpc_is_logged_with_logging_turned_off(server, audited):
    absent = pb.RepositoryModelLoadRequest(model_name="absent").SerializeToString()
    region = pb.SystemSharedMemoryRegisterRequest(name="r").SerializeToString()
    log = pb.LogSettingsRequest()
    log.settings["log_error"].bool_param = False
    with channel(server.grpc_url) as client:
        outcome(client, "RepositoryModelLoad", absent)
        outcome(client, "RepositoryIndex")
        outcome(client, "LogSettings", log.SerializeToString())
        outcome(client, "SystemSharedMemoryUnregister")
        secret = [("triton-grpc-protocol-key", "hunter2")]
        outcome(client, "SystemSharedMemoryRegister", region, secret)
    assert audited() == [
        (Action.LOAD, "started", "absent"),
        (Action.LOAD, "failed", "absent"),
        (Action.LOG_SETTINGS, "done"),
        (Action.UNREGISTER, "refused"),
        (Action.REGISTER, "failed", "r"),
    ]
