"""A real server's metrics, through the death of its processes and a reload."""

import psutil

from tests.support.server import Server, wait_for
from tests.support.servers.action_models import SECOND_REVISION, Repository, ask, send

M = 'model="m",version="1"'
WORKER = 'model="m",model_instance="m_0",version="1"'


def test_no_counter_falls_when_a_worker_or_a_frontend_dies_or_the_model_is_reloaded(tmp_path):
    repository = Repository(tmp_path).add("m")
    with Server(repository) as server:
        worker = psutil.Process(ask(server, "m").pid)
        before = server.metrics()
        resident_bytes = before[f"shoal_worker_resident_memory_bytes{{{WORKER}}}"]
        assert 0.5 < resident_bytes / worker.memory_info().rss < 2
        cpu = f"shoal_worker_cpu_seconds_total{{{WORKER}}}"
        assert before[cpu] > 0
        assert 0 < before["shoal_shared_memory_used_bytes"] == server.shared_bytes()

        assert send(server, "m", "kill").status == 500
        worker = psutil.Process(ask(server, "m").pid)
        spent_s = sum(worker.cpu_times()[:2])
        assert server.metrics()[cpu] >= before[cpu] + spent_s - 0.001
        (frontend,) = server.frontends()
        frontend.kill()
        wait_for(lambda: not frontend.is_running(), "the frontend to be replaced")
        repository.write_code("m", SECOND_REVISION)
        assert server.command("reload").returncode == 0
        assert ask(server, "m").revision == "second"
        after = wait_for(lambda: cpu in (found := server.metrics()) and found)

    endings = ("_total", "_bucket", "_sum", "_count", "_us", "_success", "_failure")
    counters = [series for series in before if series.partition("{")[0].endswith(endings)]
    assert [series for series in counters if after[series] < before[series]] == []
    assert after[f"shoal_request_duration_seconds_count{{{M}}}"] == 3
    assert after[f"shoal_worker_restarts_total{{{M}}}"] == 1
    assert after["shoal_frontend_restarts_total"] == 1
    assert after['shoal_reloads_total{outcome="succeeded"}'] == 1
