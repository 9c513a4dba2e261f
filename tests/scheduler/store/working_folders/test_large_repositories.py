"""In a large repository, the links to other models are made by the workers that may need them."""

import subprocess
import sys

import msgspec
import pytest

from shoal.scheduler.store.working_folders import siblings
from tests.support.store_rig import folder_of, write

PRELUDE = """
import ctypes, os, subprocess, sys, msgspec
from shoal.config.model import ModelSource
from shoal.workers.files.outside_paths import redirect_outside_paths
source = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=ModelSource)
redirect_outside_paths(source.files.above)
os.chdir(source.directory)
"""
USES = {
    "Python": "open('../d/1/model.py')",
    "an import": "sys.path.append(os.path.abspath('../d/1')); import model",
    "an import of a package": "sys.path.append(os.path.abspath('..')); import d",
    "a change of folder": "os.chdir('../d')",
    "a library": "assert ctypes.CDLL(None).access(b'../d/1/model.py', 0) == 0",
    "an extension module": "import posix, psutil; posix.stat('../d/1/model.py')",
    "a program": "subprocess.run(['cat', '../d/1/model.py'], check=True)",
}


@pytest.fixture
def source(rig, monkeypatch):
    monkeypatch.setattr(siblings, "MAX_SIBLINGS", 3)
    for name in "abcd":
        rig.write("1/model.py", "", name)
    write(rig.root / "common/text")
    return rig.load()


def run_worker(source, code):
    argv = [sys.executable, "-B", "-P", "-c", PRELUDE + code]
    subprocess.run(argv, input=msgspec.msgpack.encode(source), check=True)


def beside(source):
    return sorted(path.name for path in folder_of(source).parent.iterdir())


def test_a_model_that_runs_only_python_gets_no_links_to_other_models(rig, source):
    run_worker(source, "import json, decimal, numpy")
    assert beside(source) == ["common", "m"]
    rig.write("1/model.py", "", "later")
    rig.scan()
    assert beside(source) == ["common", "later", "m"]


@pytest.mark.slow
@pytest.mark.parametrize("code", USES.values(), ids=USES)
def test_another_model_is_still_found(source, code):
    run_worker(source, code)
