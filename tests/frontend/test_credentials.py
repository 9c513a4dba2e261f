"""The TLS contexts that the flags make."""

import socket
import ssl

import pytest

from shoal.config.server.settings import Settings
from shoal.frontend.security.credentials import load_credentials
from tests.support.clients.certificates import Certificates
from tests.support.server import HOST, in_thread


@pytest.mark.parametrize(("service", "protocol"), [("http", "http/1.1"), ("grpc", "h2")])
def test_each_port_agrees_on_its_own_protocol(tmp_path, service, protocol):
    files = Certificates(tmp_path)
    fields = {"use_ssl": True, "server_cert": str(files.cert), "server_key": str(files.key)}
    credentials = load_credentials(Settings(**{f"{service}_{k}": v for k, v in fields.items()}))
    context = credentials.grpc_tls if service == "grpc" else credentials.tls
    client = files.context()
    client.set_alpn_protocols(["h2", "http/1.1"])
    near, far = socket.socketpair()
    accepting = in_thread(context.wrap_socket, far, server_side=True)
    with client.wrap_socket(near, server_hostname=HOST) as secured, accepting.result():
        assert secured.selected_alpn_protocol() == protocol


@pytest.mark.parametrize(("mutual", "mode"), [(False, ssl.CERT_NONE), (True, ssl.CERT_REQUIRED)])
def test_grpcs_root_certificate_counts_only_for_mutual_tls(tmp_path, mutual, mode):
    files = Certificates(tmp_path)
    settings = Settings(
        grpc_use_ssl=True,
        grpc_use_ssl_mutual=mutual,
        grpc_server_cert=str(files.cert),
        grpc_server_key=str(files.key),
        grpc_root_cert=str(files.root),
    )
    assert load_credentials(settings).grpc_tls.verify_mode == mode
