from tests.workers.backends.contract.blueprints import TABLE, Ability, Subject

OPERATIONS = {
    "echo": "given",
    "lookup": f"[np.float32({TABLE})[given[0]]]",
    "accumulate": "[sum(given), given[0] + given[2]]",
}
SOURCE = """import numpy as np, triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests): return list(map(self.one, requests))
    def one(self, request):
        given = [pb.get_input_tensor_by_name(request, name).as_numpy() for name in {inputs}]
        return pb.InferenceResponse(list(map(pb.Tensor, {outputs}, {operation})))
"""


def build(blueprint):
    source = SOURCE.format(
        inputs=[port.name for port in blueprint.inputs],
        outputs=[port.name for port in blueprint.outputs],
        operation=OPERATIONS[blueprint.operation],
    )
    return {"1/model.py": source}


SUBJECT = Subject(
    "python",
    'backend: "python"',
    build,
    lacks={
        Ability.JOINS: "a model gets a list of requests",
        Ability.SIGNATURE: "code does not say what it takes",
    },
)
