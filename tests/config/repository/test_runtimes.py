import pytest

from tests.config.repositories import ReadableRepository
from tests.support.backends import write_model


@pytest.fixture
def read(tmp_path):
    def read(config=None):
        if config is not None:
            write_model(tmp_path / "models/m", config, {"1/model.py": "", "1/model.onnx": ""})
        repository = ReadableRepository(
            [f"{tmp_path}/models"], backend_directory=f"{tmp_path}/backends"
        )
        return repository.read("m")

    return read


def running_in(path, backend="python"):
    value = f'value {{ string_value: "{path}" }}'
    return f'backend: "{backend}" parameters {{ key: "EXECUTION_ENV_PATH" {value} }}'


def add_backend(tmp_path, name):
    return write_model(tmp_path / "backends" / name, "", {"model.py": ""}) / "model.py"


def test_an_environment_may_be_named_from_the_models_folder(read, tmp_path):
    source = read(running_in("$$TRITON_MODEL_DIRECTORY/env.tar.gz"))
    assert source.environment == f"{tmp_path}/models/m/env.tar.gz"


def test_an_environment_must_be_local(read):
    assert "EXECUTION_ENV_PATH is not a path" in read(running_in("s3://bucket/env.tar.gz")).reason


def test_only_python_models_have_an_environment(read):
    source = read(running_in("/env", "onnxruntime"))
    assert source.environment == ""
    assert "only Python models run in an environment" in source.warnings[0]


def test_an_installed_backend_comes_first_unless_the_runtime_says_otherwise(read, tmp_path):
    file = add_backend(tmp_path, "onnxruntime")
    assert read('backend: "onnxruntime"').backend_file == ""
    assert read('backend: "onnxruntime" runtime: "model.py"').backend_file == str(file)


def test_a_backends_name_cannot_lead_out_of_the_backend_directory(read, tmp_path):
    add_backend(tmp_path, "mine")
    for name in ("../models/m/1", f"{tmp_path}/models/m/1"):
        assert read(f'backend: "{name}"').backend_file == ""


def test_a_missing_python_backend_says_where_it_belongs(read):
    assert "a folder that holds mine/model.py" in read('backend: "mine" runtime: "model.py"').reason
