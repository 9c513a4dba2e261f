"""Writes repositories of `models/doubler.py`, and looks at a server that runs them."""

import json
import shutil
from pathlib import Path

from tests.support.server import tensor

_SIGNATURE = """
backend: "python"
input { name: "X" data_type: TYPE_INT32 dims: 1 }
output { name: "Y" data_type: TYPE_INT32 dims: 1 }
output { name: "PLACE" data_type: TYPE_STRING dims: 1 }
"""


def write_doublers(repository, **configs):
    for name, config in configs.items():
        (repository / name / "1").mkdir(parents=True)
        shutil.copy(
            Path(__file__).with_name("models") / "doubler.py", repository / name / "1/model.py"
        )
        (repository / name / "config.pbtxt").write_text(_SIGNATURE + config)
    return repository


def send(server, model, order="", x=1):
    return server.infer(model, tensor("X", "INT32", [1], [x]), parameters={"order": order})


def place(server, model, x=1):
    """Where a request ran. Its answer must be right."""
    outputs = send(server, model, x=x).outputs
    assert outputs["Y"] == [2 * x]
    return json.loads(outputs["PLACE"][0])


def listed(server, *flags):
    """What `shoal gpus` says about each device, by UUID."""
    result = server.command("gpus", "--json", *flags)
    assert result.returncode == 0, result.stderr
    return {device["uuid"]: device for device in json.loads(result.stdout)["devices"]}


def metric(server, name, uuid, **labels):
    pairs = ",".join(f'{key}="{value}"' for key, value in {"gpu_uuid": uuid, **labels}.items())
    return server.metrics().get(f"{name}{{{pairs}}}")


def healthy(server, uuid):
    return metric(server, "shoal_gpu_healthy", uuid) == 1
