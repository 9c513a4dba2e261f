from shoal.config.datatypes import DATATYPES
from tests.support.backends import onnx_model
from tests.workers.backends.contract.blueprints import TABLE, Subject

ELEMENTS = {"FP32": "float", "FP64": "double", "BYTES": "string"}
BODIES = {
    "lookup": f"""<float[4] table = {{{", ".join(map(str, TABLE))}}}>
        {{ OUTPUT0 = Gather(table, INPUT0) }}""",
    "miscount": """<int64[1] from = {1}, int64[1] to = {1000}>
        { OUTPUT0 = Concat<axis=0>(INPUT0, INPUT0) OUTPUT1 = Slice(INPUT0, from, to) }""",
    "accumulate": "{ NEXT = Add(PAST, INPUT0) OUTPUT0 = Add(NEXT, START) }",
}


def build(blueprint):
    if blueprint.operation == "echo":
        pairs = zip(blueprint.inputs, blueprint.outputs, strict=True)
        body = f"{{ {' '.join(f'{to.name} = Identity({given.name})' for given, to in pairs)} }}"
    else:
        body = BODIES[blueprint.operation]
    graph = f"g ({declared(blueprint.inputs)}) => ({declared(blueprint.outputs)}) {body}"
    return {"1/model.onnx": onnx_model(graph)}


def declared(ports):
    return ", ".join(
        f"{ELEMENTS.get(port.datatype, DATATYPES[port.datatype].numpy_name)}"
        f"[{', '.join(map(str, port.shape))}] {port.name}"
        for port in ports
    )


SUBJECT = Subject("onnxruntime", 'backend: "onnxruntime"', build)
