from functools import cache

import pytest

from shoal.config.datatypes import DATATYPES
from tests.support.model_files.torch_models import compiled, eager, export, saved, scripted
from tests.workers.backends.contract.blueprints import (
    MAX_LENGTH,
    MAX_ROWS,
    NUMERIC,
    TABLE,
    Ability,
    Subject,
)

RESULTS = {
    "lookup": "self.table[INPUT0]",
    "miscount": "torch.cat([INPUT0, INPUT0]), INPUT0[1:]",
    "accumulate": "PAST + INPUT0 + START, PAST + INPUT0",
}


def source_of(blueprint):
    types = {
        port.name: "List[str]" if port.datatype == "BYTES" else "Tensor"
        for port in blueprint.inputs
    }
    arguments = ", ".join(f"{name}: {kind}" for name, kind in types.items())
    results = RESULTS.get(blueprint.operation, ", ".join(types))
    return f"def forward(self, {arguments}):\n    return {results}\n"


def program_of(blueprint):
    import torch

    # `miscount` slices its rows, and export then finds bounds of its own for them.
    rows = torch.export.Dim("N", max=MAX_ROWS)
    sizes = {
        "N": torch.export.Dim.DYNAMIC if blueprint.operation == "miscount" else rows,
        "K": torch.export.Dim("K", max=MAX_LENGTH),
    }
    examples = tuple(
        torch.zeros(
            [{"N": 4, "K": 5}.get(size, size) for size in port.shape],
            dtype=getattr(torch, DATATYPES[port.datatype].numpy_name),
        )
        for port in blueprint.inputs
    )
    shapes = [list(map(sizes.get, port.shape)) for port in blueprint.inputs]
    return export(eager(source_of(blueprint), table=TABLE), examples, dynamic_shapes=shapes)


@cache
def build_script(blueprint):
    return {"1/model.pt": scripted(source_of(blueprint), table=TABLE)}


@cache
def build_exported(blueprint):
    return {"1/model.pt2": saved(program_of(blueprint))}


@cache
def build_aoti(blueprint):
    return {"1/model.pt2": compiled(program_of(blueprint), check_lowerbound=False)}


MARKS = (pytest.mark.torch, pytest.mark.timeout(300))
SUBJECTS = (
    Subject(
        "torchscript",
        'platform: "pytorch_libtorch"',
        build_script,
        lacks={Ability.SIGNATURE: "its arguments have no datatypes or shapes"},
        marks=MARKS,
    ),
    Subject(
        "torch.export",
        'backend: "pytorch" default_model_filename: "model.pt2"',
        build_exported,
        NUMERIC,
        marks=MARKS,
    ),
    Subject(
        "aotinductor",
        'platform: "torch_aoti"',
        build_aoti,
        NUMERIC,
        lacks={Ability.EMPTY: "its machine code may assume that no size is 0"},
        marks=MARKS,
    ),
)
