from shoal.workers.backends.tensorrt.plan import DATATYPES
from tests.support.fakes.libraries import fake_libraries
from tests.support.fakes.plans import plan, tensor
from tests.workers.backends.contract.blueprints import TABLE, Ability, Subject

ELEMENTS = {datatype: name for name, datatype in DATATYPES.items()}
FORMULAS = {
    "lookup": [f"np.array({TABLE})[INPUT0]"],
    "miscount": ["np.concatenate([INPUT0, INPUT0])", "INPUT0[1:]"],
    "accumulate": ["PAST + INPUT0 + START", "PAST + INPUT0"],
}


def build(blueprint):
    formulas = FORMULAS.get(blueprint.operation) or [port.name for port in blueprint.inputs]
    pairs = [(port, "") for port in blueprint.inputs]
    pairs += zip(blueprint.outputs, formulas, strict=True)
    tensors = [tensor(one.name, one.shape, text, ELEMENTS[one.datatype]) for one, text in pairs]
    return {"1/model.plan": plan(*tensors)}


SUBJECT = Subject(
    "tensorrt-fake",
    'backend: "tensorrt"',
    build,
    datatypes=tuple(ELEMENTS),
    lacks={Ability.REFUSES: "an engine checks no values: a bad index is a fault of the GPU"},
    surroundings=fake_libraries,
)
