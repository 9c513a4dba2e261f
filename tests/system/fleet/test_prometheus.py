"""What is in deploy/ for Prometheus and Grafana, against the real promtool and Prometheus."""

import http.client
import json
import re
import shutil
import subprocess
from contextlib import closing
from urllib.parse import urlencode

import psutil
import pytest

from shoal.config.sections.metrics import FIRST_RESPONSE
from tests.support.gpu.fake_driver import FakeGpus
from tests.support.paths import ROOT
from tests.support.server import HOST, LIMIT_S, Server, wait_for
from tests.support.servers.action_models import Repository, ask, send, steady_calls

pytestmark = pytest.mark.fleet

DEPLOY = ROOT / "deploy"
ALERTS = (DEPLOY / "alerts.yml").read_text()
DASHBOARD = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
SELECTOR = re.compile(r"\b(?:up\b|(?:nv|shoal)_\w+)(?:\{[^}]*\})?")

ODD_TEXT = 'a"} 1\nforged{b="\\'
CONFIG = f"""response_cache {{ enable: true }}
metric_tags {{ key: "team" value: {json.dumps(ODD_TEXT)} }}
model_metrics {{ metric_control {{
  metric_identifier {{ family: "{FIRST_RESPONSE}" }} histogram_options {{ buckets: [1, 2.5] }} }} }}
"""


def promtool(*arguments, text=None):
    argv = ["promtool", *map(str, arguments)]
    done = subprocess.run(argv, input=text, capture_output=True, text=True, timeout=LIMIT_S)
    return done.returncode, done.stdout + done.stderr


def page_of(server):
    return server.request("GET", "/metrics", port=server.metrics_port).body.decode()


class Prometheus:
    """A client of a running Prometheus's HTTP API."""

    def __init__(self, process):
        def listening():
            assert process.poll() is None, "Prometheus exited"
            sockets = psutil.Process(process.pid).net_connections("tcp")
            return [one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN]

        (self._port,) = wait_for(listening, "Prometheus to listen")

    def get(self, route, **query):
        """Return the reply's data, or None while Prometheus is starting."""
        with closing(http.client.HTTPConnection(HOST, self._port, timeout=LIMIT_S)) as connection:
            connection.request("GET", f"/api/v1/{route}?{urlencode(query)}")
            response = connection.getresponse()
            body = response.read()
        assert response.status in (200, 503), body
        return json.loads(body)["data"] if response.status == 200 else None

    def query(self, text):
        """Return the query's series, without those whose value is NaN."""
        data = self.get("query", query=text)
        return [one for one in data["result"] if one["value"][1] != "NaN"] if data else []


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    repository = Repository(folder).add("plain").add("tagged", CONFIG)
    gpus = FakeGpus(folder)
    gpus.add()
    flags = [f"--metrics-config={kind}_latencies=true" for kind in ("histogram", "summary")]
    with Server(repository, "--cache-config=local,size=1048576", *flags, env=gpus.env) as server:
        server.gpus = gpus
        ask(server, "tagged")
        ask(server, "tagged")
        assert send(server, "plain", "raise no").status == 500
        wait_for(lambda: "nv_gpu_utilization" in page_of(server), "a reading of the GPU")
        yield server


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """A Prometheus that uses the shipped files, with only the port and the intervals changed."""
    folder = tmp_path_factory.mktemp("prometheus")
    shutil.copy(DEPLOY / "alerts.yml", folder)
    config = (DEPLOY / "prometheus.yml").read_text().replace("15s", "1s")
    assert config.count(f'"{HOST}:8002"') == 1
    (folder / "prometheus.yml").write_text(config.replace(":8002", f":{server.metrics_port}"))
    argv = ["prometheus", f"--config.file={folder}/prometheus.yml"]
    argv += [f"--storage.tsdb.path={folder}/data", f"--web.listen-address={HOST}:0"]
    with subprocess.Popen(argv) as process:
        try:
            running = Prometheus(process)
            with steady_calls(server, "plain"):
                wait_for(lambda: running.query("sum_over_time(up[1m]) >= 3"), "three scrapes")
            yield running
        finally:
            process.kill()


def test_the_configuration_and_the_rules_are_valid():
    status, said = promtool("check", "config", "--lint-fatal", DEPLOY / "prometheus.yml")
    assert status == 0, said
    assert f"{ALERTS.count('- alert:')} rules found" in said


def test_each_alert_fires_and_stays_quiet():
    status, said = promtool("test", "rules", DEPLOY / "alerts.test.yml")
    assert status == 0, said
    tested = re.findall(r"- alertname: (\w+)", (DEPLOY / "alerts.test.yml").read_text())
    assert set(tested) == set(re.findall(r"- alert: (\w+)", ALERTS))


def test_only_tritons_names_break_prometheus_conventions(server):
    status, said = promtool("check", "metrics", text=page_of(server))
    assert status == 3, said  # It could be parsed, and there are lints.
    assert [line for line in said.splitlines() if not line.startswith("nv_")] == []


def test_the_manual_lists_every_metric_and_alert(server):
    manual = (ROOT / "docs/operate/monitoring.md").read_text()
    names = re.findall(r"# TYPE (\w+)", page_of(server)) + re.findall(r"- alert: (\w+)", ALERTS)
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_every_query_of_the_dashboard_has_data(prometheus):
    def filled(query):
        return re.sub(r"\$(server|model)", ".*", query.replace("$__rate_interval", "1m"))

    assert len(QUERIES) > len(DASHBOARD["panels"]) / 2
    assert [query for query in QUERIES if not prometheus.query(filled(query))] == []
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert prometheus.get(f"label/{label}/values", **{"match[]": filled(selector)})


def test_every_series_that_an_alert_names_has_data(prometheus):
    rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
    assert len(rules) == ALERTS.count("- alert:")
    for rule in rules:
        selectors = SELECTOR.findall(rule["query"])
        assert selectors
        assert [one for one in selectors if not prometheus.query(one)] == []
        prometheus.query(rule["query"])  # It asserts that the labels on both sides can be matched.


def test_a_tag_arrives_as_it_was_written(prometheus):
    (series,) = prometheus.query(f'{FIRST_RESPONSE}_bucket{{model="tagged",le="2.5"}}')
    assert series["metric"]["_team"] == ODD_TEXT
    assert prometheus.query('nv_cache_hit_summary_per_model_count{model="tagged"} == 1')


def test_a_gpus_fault_sets_off_its_alert(server, prometheus):
    (gpu,) = server.gpus.uuids
    alert = f'ALERTS{{alertname="ShoalGpuQuarantined",gpu_uuid="{gpu}"}}'
    assert not prometheus.query(alert)
    server.gpus.xid(gpu, 79)
    assert wait_for(lambda: prometheus.query(alert), "the alert to be pending")
