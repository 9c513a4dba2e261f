from functools import cache

import pytest

from tests.support.model_files.openvino_models import ir_files, read
from tests.workers.backends.contract.blueprints import NUMERIC, Subject
from tests.workers.backends.contract.subjects import onnxruntime


@cache
def build_ir(blueprint):
    return ir_files(read(onnxruntime.build(blueprint)["1/model.onnx"]))


SUBJECTS = tuple(
    Subject(
        f"openvino-{name}",
        f'backend: "openvino" {more}',
        build,
        tuple(name for name in NUMERIC if name != "INT64"),  # It takes only 32 bits of that.
        marks=(pytest.mark.backends,),
    )
    for name, more, build in (
        ("ir", "", build_ir),
        ("onnx", 'default_model_filename: "model.onnx"', onnxruntime.build),
    )
)
