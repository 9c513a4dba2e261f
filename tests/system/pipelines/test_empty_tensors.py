"""A tensor without elements goes through every backend, directly and in pipelines."""

import json

import pytest

from tests.support.backends import onnx_model, write_model
from tests.support.server import tensor
from tests.system.pipelines.models.scripted import pb_utils
from tests.system.pipelines.scripted_models import add_model, as_parameters, server_fixtures

SHAPES = {"0": [0], "1": [2, 0]}
SIGNATURE = "".join(
    f'{side} {{ name: "{side.upper()}{key}" data_type: TYPE_{datatype} dims: {dims} }}\n'
    for side in ("input", "output")
    for key, datatype, dims in [("0", "STRING", [-1]), ("1", "FP32", [-1, -1])]
)
GRAPH = """echo (string[A] INPUT0, float[B, C] INPUT1) => (string[A] OUTPUT0, float[B, C] OUTPUT1) {
    OUTPUT0 = Identity(INPUT0)
    OUTPUT1 = Neg(INPUT1)
}"""
BACKENDS = ["python", "onnxruntime", "identity"]


def two_steps(model):
    steps = ""
    for source, sink in [("INPUT", "link"), ("link", "OUTPUT")]:
        steps += f'step {{ model_name: "{model}" model_version: -1 '
        for key in SHAPES:
            steps += f'input_map {{ key: "INPUT{key}" value: "{source}{key}" }} '
            steps += f'output_map {{ key: "OUTPUT{key}" value: "{sink}{key}" }} '
        steps += "}\n"
    return f'platform: "ensemble"\n{SIGNATURE}ensemble_scheduling {{ {steps} }}'


def populate(root):
    add_model(root, "python", signature=SIGNATURE)
    add_model(root, "caller", signature=SIGNATURE)
    files = {"onnxruntime": {"1/model.onnx": onnx_model(GRAPH)}, "identity": {"1/empty": ""}}
    for backend in files:
        write_model(root / backend, f'backend: "{backend}"\n{SIGNATURE}', files[backend])
    for backend in BACKENDS:
        write_model(root / f"{backend}_twice", two_steps(backend), {})


running, server = server_fixtures(populate)


def echo(request):
    renamed = {one.name().replace("IN", "OUT"): one.as_numpy() for one in request.inputs()}
    return pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in renamed.items()])


def forward(request):
    parameters = json.loads(request.parameters())
    return pb_utils.InferenceRequest(
        inputs=request.inputs(),
        requested_output_names=[],
        model_name=parameters["callee"],
        parameters=parameters,
    ).exec()


def empty(side):
    return [tensor(f"{side}0", "BYTES", [0], []), tensor(f"{side}1", "FP32", [2, 0], [])]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("first_model", ["{}", "{}_twice", "caller"])
def test_empty_inputs_give_empty_outputs_of_the_same_shapes(server, backend, first_model):
    parameters = as_parameters({"python": echo, "caller": forward}) | {"callee": backend}
    reply = server.infer(first_model.format(backend), *empty("INPUT"), parameters=parameters)
    assert reply.json.get("outputs") == empty("OUTPUT"), reply.body
