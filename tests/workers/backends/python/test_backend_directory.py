from tests.support.backends import write_model
from tests.support.server import Server, tensor

BACKEND = """
import json, pathlib
import triton_python_backend_utils as pb
from arithmetic import scale

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "X", "data_type": "TYPE_INT32", "dims": [2]})
        config.add_output({"name": "Y", "data_type": "TYPE_INT32", "dims": [2]})
        return config

    def initialize(self, args):
        self.factor = json.loads(pathlib.Path(pb.get_model_dir(), "model.json").read_text())

    def execute(self, requests):
        arrays = [pb.get_input_tensor_by_name(each, "X").as_numpy() for each in requests]
        return [pb.InferenceResponse([pb.Tensor("Y", scale(x, self.factor))]) for x in arrays]
"""


def test_one_backend_written_in_python_serves_models_that_are_only_data(tmp_path):
    code = {"model.py": BACKEND, "arithmetic.py": "def scale(x, factor): return x * factor"}
    write_model(tmp_path / "backends/scaler", "", code)
    write_model(tmp_path / "models/double", 'backend: "scaler"', {"1/model.json": "2"})
    named = 'backend: "scaler" runtime: "model.py"'
    write_model(tmp_path / "models/triple", named, {"1/model.json": "3"})

    with Server(tmp_path / "models", f"--backend-directory={tmp_path}/backends") as server:
        x = tensor("X", "INT32", [2], [1, 5])
        assert server.infer("double", x).outputs == {"Y": [2, 10]}
        assert server.infer("triple", x).outputs == {"Y": [3, 15]}
        config = server.get("/v2/models/double/config").json
        assert (config["backend"], config["runtime"]) == ("scaler", "model.py")
