import importlib
from itertools import count

import pytest

from shoal.testing import Model
from tests.support.backends import Instance, write_model
from tests.support.fakes.libraries import fake_libraries


@pytest.fixture
def gpu():
    with fake_libraries() as gpu:
        yield gpu
        assert gpu.idle


@pytest.fixture
def trt(gpu):
    return importlib.import_module("tensorrt")


@pytest.fixture
def write(gpu, tmp_path):
    numbers = count()
    return lambda plan, config="": write_model(
        tmp_path / f"m{next(numbers)}", config, {"1/model.plan": plan}
    )


@pytest.fixture
def load(write):
    """The backend as a worker sees it."""
    return lambda plan, config="", **options: Instance(write(plan, config), **options)


@pytest.fixture
def client(write):
    """The model as clients see it. Only one can be open."""
    models = []

    def client(plan, config=""):
        while models:
            models.pop().close()
        models.append(Model(write(plan, config)))
        return models[0]

    yield client
    for model in models:
        model.close()
