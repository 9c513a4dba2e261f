"""A real server that sees no GPU: KIND_GPU, --cpu-fallback and host policies."""

import os
from contextlib import closing

from tests.support.server import LIMIT_S, Server
from tests.support.servers.action_models import ask

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
ON_GPU = 'instance_group { kind: KIND_GPU host_policy: "last" }'


def test_a_model_for_a_gpu_runs_on_the_cpu_only_when_told_to(repository):
    with closing(Server(repository.add("m", ON_GPU), command="scheduler", env=NO_GPU)) as server:
        assert server.process.wait(LIMIT_S) == 1
        assert "m/config.pbtxt:4:16: there is no usable GPU" in server.log
        assert "--cpu-fallback=true" in server.log

    core = max(os.sched_getaffinity(0))
    flags = "--cpu-fallback=true", f"--host-policy=last,cpu-cores={core}"
    with Server(repository, *flags, env=NO_GPU) as server:
        assert os.sched_getaffinity(ask(server, "m").pid) == {core}
        assert os.sched_getaffinity(server.pid) == os.sched_getaffinity(0)
        assert "model 'm' runs on the CPU: there is no usable GPU" in server.log
        assert server.get("/v2/models/m/config").json["instance_group"][0]["kind"] == "KIND_CPU"


def test_a_policy_with_cores_that_the_server_lacks_stops_the_start(repository):
    flag = "--host-policy=far,cpu-cores=8191"
    with closing(Server(repository, flag, command="scheduler")) as server:
        assert server.process.wait(LIMIT_S) == 1
        assert "--host-policy 'far' names the cores 8191, and the server may use" in server.log
        assert "Traceback" not in server.log
