"""Secrets, TLS and JSON logs under the units, run inside the sandbox as `scenario` is."""

import http.client
import json
import threading
from contextlib import closing, suppress
from pathlib import Path

from tests.support.clients.certificates import Certificates
from tests.support.server import HOST, SHOAL, in_thread, tensor, wait_for
from tests.support.servers.logging_models import FORGED_LOG_LINES
from tests.system.fleet.systemd.scenario import (
    FRONTEND,
    MODEL,
    TARGET,
    connect,
    install,
    run,
    run_steps,
)

SETTINGS = Path("/etc/shoal/shoal.toml")
PRIVATE = Path("/etc/shoal/private")  # Only root can read it.
CREDENTIALS = f"/run/credentials/{FRONTEND}"
KEY = {"api-key": "hush-hush"}
TALK = """
    def execute(self, requests, answer=execute):
        print("running", requests[0].request_id())
        if "\\n" in requests[0].request_id():
            raise ValueError(requests[0].request_id())
        return answer(self, requests)
"""


def configure(*lines):
    """Append lines to the settings file, saved as Notepad would: with a BOM and CRLF."""
    text = "\n".join([SETTINGS.read_text("utf-8-sig"), *lines, ""])
    SETTINGS.write_text(text, "utf-8-sig", newline="\r\n")


def infer(connection, id, headers=KEY):
    body = json.dumps({"id": id, "inputs": [tensor("seconds", "FP32", [1], [0])]})
    connection.request("POST", "/v2/models/stamp/infer", body.encode(), headers)
    response = connection.getresponse()
    response.read()
    return response.status


def journal():
    """Return the priority and the text of each entry that the services wrote."""
    names = "--identifier=shoal-scheduler", "--identifier=shoal-frontend"
    entries = map(json.loads, run("journalctl", "--all", "-ojson", *names).stdout.split("\n")[:-1])
    return [(int(entry["PRIORITY"]), entry["MESSAGE"]) for entry in entries]


def logged(priority, **fields):
    def found():
        records = [json.loads(text) for level, text in journal() if (level, text[0]) == wanted]
        return [one for one in records if fields.items() <= one.items()]

    wanted = priority, "{"
    return wait_for(found, f"a record with {fields}", limit_s=10)[-1]


def a_mistake_in_the_settings_is_an_error_in_the_journal():
    sound = SETTINGS.read_text()
    configure("acess-log = true")
    assert run("systemctl", "start", FRONTEND, check=False).returncode != 0
    run("systemctl", "stop", FRONTEND)
    assert wait_for(lambda: {level for level, text in journal() if "acess-log" in text}) == {3}
    SETTINGS.write_text(sound)


def the_frontends_get_secrets_that_only_root_can_read():
    PRIVATE.mkdir(0o700)
    (PRIVATE / "api.key").write_text(f"{KEY['api-key']}\r\n", "utf-8-sig")
    for name in ("cert.pem", "key.pem"):
        (PRIVATE / name).touch()
    lines = [f"LoadCredential={file.name}:{file}" for file in PRIVATE.iterdir()]
    drop_in = Path(f"/etc/systemd/system/{FRONTEND}.d/credentials.conf")
    drop_in.write_text("\n".join(["[Service]", *lines, ""]))
    configure(
        f'http-restricted-api = "inference,logging:api-key@{CREDENTIALS}/api.key"',
        'log-format = "json"',
        "access-log = true",
    )
    with (MODEL / "1/model.py").open("a") as source:
        source.write(TALK)
    run("systemctl", "daemon-reload")
    run("systemctl", "start", TARGET)
    with connect() as connection:
        assert (infer(connection, "out", {}), infer(connection, "in")) == (403, 200)
    assert json.loads(run(*SHOAL, "status", "--json", f"--config={SETTINGS}").stdout)["ready"]


def the_journal_has_each_record_whole_and_with_its_priority():
    with connect() as connection:
        assert infer(connection, FORGED_LOG_LINES) == 500
    logged(6, message="running in", request_id="in", model="stamp", stream="stdout")
    logged(6, message="access", status=403, model="stamp", method="POST")
    logged(6, request_id=FORGED_LOG_LINES, message="access", status=500)
    assert "Traceback" in logged(3, request_id=FORGED_LOG_LINES, model="stamp")["message"]
    for priority, text in journal():
        if "acess-log" not in text:
            assert priority == {"error": 3, "warning": 4, "info": 6}[json.loads(text)["level"]]
        assert KEY["api-key"] not in text


def a_connection_that_is_handed_over_is_still_checked_and_logged():
    with connect() as idle:
        assert infer(idle, "before") == 200
        run("systemctl", "restart", FRONTEND)
        assert (infer(idle, "after"), infer(idle, "after", {})) == (200, 403)
    before, after = (logged(6, message="access", request_id=id) for id in ("before", "after"))
    assert (after["client"], after["pid"] != before["pid"]) == (HOST, True)


def tls_ends_plain_connections_and_a_renewal_fails_no_busy_client():
    certificates = Certificates(PRIVATE)
    configure(
        "http-use-ssl = true",
        f'http-server-cert = "{CREDENTIALS}/cert.pem"',
        f'http-server-key = "{CREDENTIALS}/key.pem"',
    )
    with connect() as idle:
        assert infer(idle, "plain") == 200
        run("systemctl", "restart", FRONTEND)
        with suppress(ConnectionError, http.client.HTTPException):
            raise AssertionError(f"answered in the clear: {infer(idle, 'plain')}")

    seen, over = [], threading.Event()

    def call(keeps_alive):
        connection = http.client.HTTPSConnection(HOST, 8000, context=certificates.context())
        with closing(connection):
            while not over.wait(0.02):
                assert infer(connection, "") == 200
                if connection.sock:
                    seen.append(connection.sock.getpeercert(binary_form=True))
                if not keeps_alive:
                    connection.close()

    callers = [in_thread(call, keeps_alive) for keeps_alive in (False, True)]
    wait_for(lambda: len(seen) > 10, "replies")
    renewed = certificates.renew()
    run("systemctl", "restart", FRONTEND)
    wait_for(lambda: seen.count(renewed) > 10, "the new certificate")
    over.set()
    for caller in callers:
        caller.result()


def a_scrape_stays_plain_and_sees_the_other_services_workers():
    with connect(8002) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    assert 'shoal_worker_resident_memory_bytes{model="stamp"' in text
    assert "\nshoal_frontend_restarts_total 6\n" in text
    assert "\nnv_cpu_memory_total_bytes " in text


STEPS = [
    install,
    a_mistake_in_the_settings_is_an_error_in_the_journal,
    the_frontends_get_secrets_that_only_root_can_read,
    the_journal_has_each_record_whole_and_with_its_priority,
    a_connection_that_is_handed_over_is_still_checked_and_logged,
    tls_ends_plain_connections_and_a_renewal_fails_no_busy_client,
    a_scrape_stays_plain_and_sees_the_other_services_workers,
]

if __name__ == "__main__":
    run_steps(STEPS)
