"""The flags for restrictions and TLS, and the files that they name."""

import ssl

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from shoal.config.server.flags import read_settings
from shoal.config.server.restrictions import ApiGroup, parse_restriction
from shoal.errors import ShoalError
from shoal.frontend.security.access import RestrictedError
from shoal.frontend.security.credentials import load_credentials

FLAG = "--http-restricted-api="
PAIR = "--http-server-cert=cert --http-server-key=key"


def credentials(*flags):
    return load_credentials(read_settings(flags, {})[0])


def error(*flags):
    with pytest.raises(ShoalError) as caught:
        credentials(*flags)
    assert "hunter2" not in caught.value.message
    return caught.value.message


@pytest.mark.parametrize("secret", ["a=b:c,d", "@/etc/key", "file:/etc/key", "Bearer é"])
def test_whatever_follows_the_equals_sign_is_the_secret_itself(secret):
    restriction = parse_restriction(f"health,trace:Key={secret}")
    assert (restriction.groups, restriction.header) == (("health", "trace"), "Key")
    assert restriction.read_secret() == secret.encode()
    assert secret not in repr(restriction)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["hunter2"], "expected GROUPS:HEADER=SECRET"),
        (["key=hunter2"], "expected GROUPS:HEADER=SECRET"),
        (["health:=hunter2"], "expected GROUPS:HEADER=SECRET"),
        ([""], "expected GROUPS:HEADER=SECRET"),
        (["health:key="], "the secret is empty"),
        (["health:key= "], "the secret is empty"),
        (["health:key=hunter2\nmore"], "one line"),
        (["health:key: hunter2=x"], "header's name"),
        (["health:key@hunter2"], "the secret's file for health cannot be read: No such file"),
        (["Health:key=hunter2"], "unknown restricted api 'Health'; the groups are health, "),
        (["key=hunter2:a=b"], "unknown restricted api;"),
        (["trace:a=hunter2", "health,trace:b=hunter2"], "'trace' can not be specified in multiple"),
    ],
)
def test_a_bad_restriction_is_refused_without_its_secret(values, message):
    assert message in error(*(FLAG + value for value in values))


@pytest.mark.parametrize(
    "content",
    [b"s3 cret", b"s3 cret\n", b"\xef\xbb\xbfs3 cret\r\n", "s3 cret\r\n\r\n".encode("utf-16")],
)
def test_a_secrets_file_is_found_beside_the_settings_however_it_was_saved(tmp_path, content):
    (tmp_path / "a@key").write_bytes(content)
    (tmp_path / "shoal.toml").write_text('http-restricted-api = "trace:key@a@key"')
    access = credentials(f"--config={tmp_path}/shoal.toml").access
    access.check(ApiGroup.TRACE, [(b"KEY", b"s3 cret")])
    with pytest.raises(RestrictedError):
        access.check(ApiGroup.TRACE, [(b"KEY", b"s3")])


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"\xef\xbb\xbf\r\n", "is empty"), (b"hunter2\nhunter2\n", "one line")],
)
def test_a_file_without_exactly_one_secret_is_refused(tmp_path, content, message):
    (tmp_path / "key").write_bytes(content)
    assert message in error(f"{FLAG}health:key@{tmp_path}/key")


@pytest.fixture
def files(tmp_path, monkeypatch):
    authority = trustme.CA()
    ours, other = authority.issue_cert("localhost"), authority.issue_cert("localhost")
    key = ours.private_key_pem.bytes()
    locked = serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"hunter2"),
    )
    contents = {"cert": ours.cert_chain_pems[0].bytes(), "root": authority.cert_pem.bytes()}
    contents |= {"key": key, "other": other.private_key_pem.bytes(), "locked": locked, "empty": b""}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (PAIR, "would be served in the clear"),
        (f"{PAIR} --http-use-ssl=0", "would be served in the clear"),
        ("--http-root-cert=root", "would be served in the clear"),
        ("--http-use-ssl=1", "needs --http-server-cert and --http-server-key"),
        ("--http-use-ssl=1 --http-server-cert=cert", "needs --http-server-key"),
        (f"{PAIR} --http-use-ssl-mutual=1", "needs --http-root-cert"),
        (f"{PAIR} --http-use-ssl=1 --http-root-cert=root", "no client would be asked"),
        (f"{PAIR} --http-use-ssl=0 --http-use-ssl-mutual=1 --http-root-cert=root", "needs TLS"),
        (f"{PAIR} --http-use-ssl=1 --http-server-cert=gone", "gone: No such file"),
        (f"{PAIR} --http-use-ssl=1 --http-server-cert=key", "key holds no certificate"),
        (f"{PAIR} --http-use-ssl=1 --http-server-key=cert", "cert holds no private key"),
        (f"{PAIR} --http-use-ssl=1 --http-server-key=other", "other is not the key of"),
        (f"{PAIR} --http-use-ssl=1 --http-server-key=locked", "locked has a passphrase"),
        (f"{PAIR} --http-use-ssl-mutual=1 --http-root-cert=empty", "empty holds no certificate"),
    ],
)
def test_tls_that_is_half_given_or_has_a_bad_file_is_refused(files, flags, message):
    assert message in error(*flags.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_certificates_are_read_however_they_were_saved(files, encoding):
    for file in files.iterdir():
        file.write_text(file.read_text(), encoding, newline="\r\n")
    context = credentials(*PAIR.split(), "--http-use-ssl-mutual=1", "--http-root-cert=root").tls
    assert context.verify_mode is ssl.CERT_REQUIRED
    assert len(context.get_ca_certs()) == 1
    assert context.minimum_version >= ssl.TLSVersion.TLSv1_2


def test_clients_are_not_asked_for_certificates_if_that_is_said_outright(files):
    flags = f"{PAIR} --http-use-ssl=1 --http-use-ssl-mutual=0 --http-root-cert=root"
    assert credentials(*flags.split()).tls.verify_mode is ssl.CERT_NONE
