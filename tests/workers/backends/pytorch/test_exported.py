"""Exported programs as libraries make them, served where those libraries are not."""

import io
import zipfile
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

from shoal.errors import Code
from shoal.testing import ShoalError
from tests.support.configs import parameter
from tests.support.model_files.torch_models import export, saved
from tests.workers.backends.pytorch.configs import lists

pytestmark = [pytest.mark.torch, pytest.mark.timeout(300)]

Pair = namedtuple("Pair", "first second")


@dataclass
class Result:
    logits: object
    hidden: object
    pair: object = None


@pytest.fixture(scope="module")
def program_of(torch):
    torch.export.register_dataclass(Result, serialized_type_name="known.Result")
    torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="known.Pair")

    def program_of(function):
        class Net(torch.nn.Module):
            def forward(self, x):
                return function(x)

        sizes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("length", max=3)}
        return export(Net(), (torch.ones(2, 2),), dynamic_shapes=[sizes])

    return program_of


def with_unknown_classes(content):
    renamed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(renamed, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"known.", b"alien."))
    return renamed.getvalue()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: Result(x + 1, x + 2), {"logits": [[2]], "hidden": [[3]]}),
        (
            lambda x: Result(x + 1, None, Pair(x + 2, x + 3)),
            {"logits": [[2]], "OUTPUT__1": [[3]], "OUTPUT__2": [[4]]},
        ),
    ],
)
def test_the_classes_that_it_returns_need_not_be_installed(load, program_of, function, expected):
    model = load(with_unknown_classes(saved(program_of(function))), "", "model.pt2")
    assert lists(model.infer({"x": np.ones((1, 1), np.float32)})) == expected


@pytest.mark.parametrize("has_examples", [True, False])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_shape_that_it_was_not_exported_for_is_the_clients_error(
    load, program_of, has_examples, is_compiled
):
    program = program_of(lambda x: x + 1)
    if not has_examples:
        program.example_inputs = None
    config = parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", r"{\"backend\": \"eager\"}")
    model = load(saved(program), config * is_compiled, "model.pt2")
    with pytest.raises(ShoalError, match=r"not exported for these shapes: 'x' \[1, 4\]") as caught:
        model.infer({"x": np.ones((1, 4), np.float32)})
    assert caught.value.code is Code.INVALID_ARG
