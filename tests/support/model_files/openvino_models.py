"""Converts ONNX models to OpenVINO's models and to their IR files."""

import tempfile
from pathlib import Path

from shoal.workers.backends.openvino.library import import_openvino


def read(onnx_model):
    return import_openvino().Core().read_model(onnx_model.SerializeToString())


def ir_files(model):
    with tempfile.TemporaryDirectory() as folder:
        import_openvino().save_model(model, Path(folder, "model.xml"), compress_to_fp16=False)
        return {f"1/{name}": Path(folder, name).read_bytes() for name in ("model.xml", "model.bin")}
