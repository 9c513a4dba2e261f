"""Files that are not a release's own copy: a worker's writes to them, and ONNX's view of them."""

import subprocess
import sys

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support.backends import onnx_model
from tests.support.store_rig import MIB, folder_of, large, link

PRELUDE = """
import os, sys, msgspec
from shoal.config.model import ModelSource
from shoal.workers.files.release_files import copy_before_writing
source = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=ModelSource)
copy_before_writing(source)
os.chdir(source.directory + "/1")
"""
WRITES = {
    "appended": "open('appended', 'ab').write(b'x')",
    "replaced": "open(b'replaced', 'w').write('x')",
    "patched": "os.write(os.open('patched', os.O_RDWR), b'x')",
    "cut": "os.truncate('cut', 1)",
    "touched": "os.utime('touched')",
    "unlocked": "os.chmod('unlocked', 0o600)",
    "linked": "open('alias', 'ab').write(b'x')",
    "moved": "os.rename('moved', 'new'); open('new', 'ab').write(b'x'); os.rename('new', 'moved')",
    "database": "import sqlite3; sqlite3.connect('database')",
    "read": "open('read').read(); import sqlite3; sqlite3.connect('file:read?mode=ro', uri=True)",
}
budgets = pytest.mark.parametrize("budget_bytes", [0, 1], ids=["stored", "pinned"])


def start_worker(source, code):
    process = subprocess.Popen([sys.executable, "-P", "-c", PRELUDE + code], stdin=subprocess.PIPE)
    process.stdin.write(msgspec.msgpack.encode(source))
    process.stdin.close()
    return process


@budgets
def test_a_write_goes_to_a_private_copy(rig, budget_bytes):
    rig.flags = {"release_budget": budget_bytes}
    for name in WRITES:  # Equal files would be copies from the start, as root.
        rig.write(f"1/{name}", large("a") + name.encode())
    link(rig.root / "m/1/alias", "linked")
    source = rig.load()
    folder = folder_of(source) / "1"
    originals = {name: (folder / name).stat() for name in WRITES}
    assert start_worker(source, "\n".join(WRITES.values())).wait() == 0

    assert [one for one in WRITES if (folder / one).stat().st_ino == originals[one].st_ino] == [
        "read"
    ]
    content = {name: (folder / name).read_bytes() for name in WRITES}
    for name in ("appended", "linked", "moved"):
        assert content[name] == large("a") + name.encode() + b"x"
    assert (content["replaced"], content["cut"], content["patched"][:2]) == (b"x", b"a", b"xa")
    assert rig.scan() is source
    rig.retain(held=[source])
    assert (folder_of(rig.open(source)) / "1/appended").read_bytes() == large("a") + b"appended"


def test_workers_of_one_release_write_to_the_same_copy(rig):
    rig.write("1/log", large("a", 8))
    source = rig.load()
    workers = [start_worker(source, "open('log', 'ab').write(b'x')") for _ in range(3)]
    assert [worker.wait() for worker in workers] == [0] * 3
    assert (folder_of(source) / "1/log").read_bytes() == large("a", 8) + b"xxx"


def write_network(folder):
    """It has weights of 2 and 4 MiB, each in a file of its own."""
    model = onnx_model("g () => (float a, float b) { a = ReduceMax(v)  b = ReduceMax(w) }")
    for tensor, name, value in zip("vw", ("small", "large"), (2, 4), strict=True):
        weights = onnx.numpy_helper.from_array(np.full(value * MIB // 4, value, "f"), tensor)
        (folder / name).write_bytes(weights.raw_data)
        onnx.external_data_helper.set_external_data(weights, name)
        weights.ClearField("raw_data")
        model.graph.initializer.append(weights)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize("linked", [False, True], ids=["files", "links into a cache"])
@pytest.mark.parametrize("budget_bytes", [0, 3 * MIB, 1], ids=["stored", "mixed", "pinned"])
def test_onnx_runtime_finds_external_weights(rig, budget_bytes, linked):
    rig.flags = {"release_budget": budget_bytes}
    folder = rig.top / "blobs" if linked else rig.root / "m/1"
    folder.mkdir(exist_ok=True)
    write_network(folder)
    for path in folder.iterdir() if linked else ():
        link(rig.root / "m/1" / path.name, path)
    source = rig.load('backend: "onnxruntime"')
    assert bool(source.files.pinned) == bool(budget_bytes)
    session = onnxruntime.InferenceSession(folder_of(source) / "1/model.onnx")
    assert [output.item() for output in session.run(None, {})] == [2, 4]


def test_the_onnx_package_finds_external_weights(rig):
    write_network(rig.root / "m/1")
    source = rig.load('backend: "python"')
    assert start_worker(source, "import onnx; onnx.load('model.onnx')").wait() == 0
