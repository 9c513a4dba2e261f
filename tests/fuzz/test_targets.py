"""Each fuzz target without atheris: its seeds, what it once found, and a little seeded damage."""

import importlib
from itertools import chain, islice

import pytest

from tests.fuzz.mutation import mutants
from tests.fuzz.targets import NAMES

MUTANTS = {"grpc_connection": 120, "grpc_request": 200, "http_connection": 120, "ipc_frames": 200}


@pytest.mark.parametrize("name", NAMES)
def test_a_target_finds_no_fault(name):
    target = importlib.import_module(f"tests.fuzz.targets.{name}")
    damaged = islice(mutants(target.SEEDS, target.WORDS), MUTANTS.get(name, 1000))
    for data in chain(target.SEEDS, target.FOUND, damaged):
        try:
            target.check(data)
        except Exception as error:
            error.add_note(f"the input: {data!r}")
            raise
