from contextlib import ExitStack
from itertools import count

import pytest

from shoal.config.datatypes import DATATYPES
from shoal.testing import Model
from shoal.workers.backends.python.pb_utils.runtime import runtime
from tests.support.backends import Instance, isolated_imports, write_model
from tests.workers.backends.contract.blueprints import MAX_ROWS

SUPPLIED = ("START", "PAST", "NEXT", "LENGTHS")  # Not listed as inputs or outputs.


@pytest.fixture
def closing(subject):
    with subject.surroundings(), ExitStack() as stack:
        yield stack


@pytest.fixture
def write(subject, tmp_path, closing):
    """Writes a model. `fields` replace what follows a tensor's name in the configuration."""
    numbers = count()

    def write(blueprint, more="", max_rows=MAX_ROWS, files=None, **fields):
        lines = [subject.config, f"max_batch_size: {max_rows}", more]
        if max_rows and "_batching" not in more:  # Without it, each request would run alone.
            lines.append("dynamic_batching {}")
        for side, ports in (("input", blueprint.inputs), ("output", blueprint.outputs)):
            for port in (one for one in ports if one.name not in SUPPLIED):
                shape = port.shape[1:] if max_rows else port.shape
                dims = [-1 if isinstance(size, str) else size for size in shape]
                text = fields.get(port.name, f"dims: {dims}")
                if "data_type" not in text:
                    text += f" data_type: {DATATYPES[port.datatype].config_name}"
                lines.append(f'{side} {{ name: "{port.name}" {text} }}')
        files = subject.build(blueprint) | (files or {})
        return write_model(tmp_path / f"m{next(numbers)}", "\n".join(lines), files)

    return write


@pytest.fixture
def load(write, closing):
    """The model as clients see it."""
    return lambda *arguments, **fields: closing.enter_context(Model(write(*arguments, **fields)))


@pytest.fixture
def load_bare(write, closing, monkeypatch):
    """The backend as a worker sees it."""
    for name, value in vars(runtime).items():
        monkeypatch.setattr(runtime, name, value)  # So that it is put back.
    closing.enter_context(isolated_imports())

    def load_bare(*arguments, **fields):
        instance = Instance(write(*arguments, **fields))
        closing.callback(instance.backend.finalize)
        return instance

    return load_bare
