"""When gRPC is on, what is said about its guards, and which of its flags are refused."""

import pytest

from shoal.config.server.flags import read_settings
from shoal.config.server.grpc import grpc_warnings
from shoal.config.server.options import header_pattern
from shoal.errors import ShoalError

SECRET = "--http-restricted-api=trace,logging:key=hunter2"
HTTP_TLS = "--http-use-ssl=1 --http-server-cert=c --http-server-key=k"
HTTP_MUTUAL = f"{HTTP_TLS} --http-use-ssl-mutual=1 --http-root-cert=r"
FILES = "--grpc-server-cert=c --grpc-server-key=k"


def read(flags):
    return read_settings(flags.split(), {})[0]


@pytest.mark.parametrize(
    ("flags", "serves", "warning"),
    [
        ("", True, ""),
        ("--allow-grpc=false", False, ""),
        (SECRET, False, "--allow-grpc=true"),
        (HTTP_TLS, False, "gRPC is off"),
        (f"{SECRET} --allow-grpc=false", False, ""),
        (f"{SECRET} --allow-http=false", True, ""),
        (f"{SECRET} --allow-grpc=true", True, "trace,logging needs no secret"),
        (f"{SECRET} --grpc-infer-thread-count=2", True, "less guarded"),
        (f"{SECRET} --grpc-restricted-protocol=trace:k=v", True, ": logging needs no secret"),
        (f"{SECRET} --grpc-restricted-protocol=logging,trace,health:k=v", True, ""),
        (f"{HTTP_TLS} --grpc-port=8001", True, "in the clear"),
        (f"{HTTP_TLS} --grpc-use-ssl=1 {FILES}", True, ""),
        (f"{HTTP_MUTUAL} --grpc-use-ssl=1 {FILES} --grpc-root-cert=r", True, "no certificate"),
        (f"{HTTP_MUTUAL} --grpc-use-ssl-mutual=1 {FILES} --grpc-root-cert=r", True, ""),
    ],
)
def test_grpc_does_not_quietly_open_a_guarded_server(flags, serves, warning):
    settings = read(flags)
    warnings = list(grpc_warnings(settings))
    assert settings.serves_grpc() is serves
    assert [warning in one for one in warnings] == ([True] if warning else [])
    assert "hunter2" not in str(warnings)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--grpc-use-ssl=1", "needs --grpc-server-cert and --grpc-server-key"),
        (f"--grpc-use-ssl-mutual=1 {FILES}", "needs --grpc-root-cert"),
        (FILES, "in the clear"),
        (f"--grpc-use-ssl-mutual=0 {FILES}", "in the clear"),
        ("--grpc-port=8000", "--http-port is 8000 too"),
        ("--grpc-port=8002", "--metrics-port is 8002 too"),
        ("--grpc-port=9 --agent-port=9", "--agent-port is 9 too"),
        ("--grpc-restricted-protocol=helth:k=hunter2", "unknown restricted protocol 'helth'"),
        ("--grpc-restricted-protocol=health,health:k=hunter2", "protocol 'health' can not be"),
        ("--grpc-restricted-protocol=health:k!=hunter2", "not one that gRPC allows"),
        ("--grpc-restricted-protocol=health:k=hunter2\u00e9", "printable ASCII"),
        ("--grpc-header-forward-pattern=(", "not a regular expression"),
        ("--grpc-keepalive-time=-1", "expected a whole number"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, cause):
    with pytest.raises(ShoalError, match=cause) as caught:
        read(flags)
    assert "hunter2" not in caught.value.message


def test_tritons_looser_sets_of_tls_flags_are_accepted():
    assert not read(f"--grpc-use-ssl=0 {FILES}").grpc_uses_tls()
    mutual = f"--grpc-use-ssl=0 --grpc-use-ssl-mutual=1 {FILES} --grpc-root-cert=r"
    assert read(mutual).grpc_uses_tls()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize(("prefix", "wanted"), [("", ["X_a", "x_a"]), ("(?-i)", ["X_a"])])
def test_a_forwarding_pattern_takes_tritons_prefix_for_letter_case(protocol, prefix, wanted):
    settings = read(f"--{protocol}-header-forward-pattern={prefix}X_.*")
    pattern = header_pattern(getattr(settings, f"{protocol}_header_forward_pattern"))
    assert list(filter(pattern.search, ["X_a", "x_a", "y"])) == wanted
