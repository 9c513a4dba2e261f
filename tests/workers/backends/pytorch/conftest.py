from contextlib import ExitStack
from itertools import count

import pytest

from shoal.testing import Model
from tests.support.backends import write_model


@pytest.fixture(scope="session")
def torch():
    """Imported late, so that a venv without it can collect these tests."""
    import torch

    return torch


@pytest.fixture
def write(tmp_path):
    """Writes a model from its file's bytes, or from several files by their paths."""
    numbers = count()

    def write(content, config="", filename="model.pt"):
        files = content if isinstance(content, dict) else {f"1/{filename}": content}
        return write_model(tmp_path / f"m{next(numbers)}", f'backend: "pytorch"\n{config}', files)

    return write


@pytest.fixture
def load(write):
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(Model(write(*arguments)))
