"""Triton's schemas are read from tritonclient without its gRPC client."""

import subprocess
import sys

import pytest
import tritonclient

from shoal.config.pbtxt import triton_schemas

OURS = "from shoal.frontend.grpc.schemas import pb; import shoal.config.pbtxt.parse"
THEIRS = "import tritonclient.grpc as triton"


def printed_by(*lines):
    return subprocess.check_output([sys.executable, "-P", "-c", "\n".join(lines)], text=True)


def test_the_schemas_load_neither_grpcio_nor_numpy():
    modules = printed_by(OURS, "import sys; print(*sys.modules)").split()
    assert {"grpc", "numpy", "tritonclient.grpc"}.isdisjoint(modules)


@pytest.mark.parametrize("imports", [(OURS, THEIRS), (THEIRS, OURS)], ids=["after", "before"])
def test_the_real_client_works_in_the_same_process_with_the_same_classes(imports):
    printed = printed_by(
        *imports,
        "from grpc_health.v1 import health_pb2",
        "print(pb.ModelInferRequest is triton.service_pb2.ModelInferRequest)",
        "print(triton.InferInput('x', [2], 'FP32').shape(), triton.model_config_pb2.TYPE_BOOL)",
    )
    assert printed == "True\n[2] 1\n"


def test_a_generated_module_of_another_form_is_named(tmp_path, monkeypatch):
    (tmp_path / "grpc").mkdir()
    (tmp_path / "grpc/model_config_pb2.py").write_text("DESCRIPTOR = None")
    monkeypatch.setattr(tritonclient, "__file__", str(tmp_path / "__init__.py"))
    with pytest.raises(ImportError, match=r"model_config_pb2\.py holds no protobuf schema"):
        triton_schemas.model_config_schema.__wrapped__()
