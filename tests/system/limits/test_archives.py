"""Small archives of Python environments that unpack to something very large.

The worker that unpacks one is gone before its peak can be read, so these tests unpack in a
capped process that reports its own peak. In test_files.py, a real server refuses such an archive.
"""

import gzip
import json
import subprocess
import sys
import tarfile
from functools import partial

import pytest

from shoal.workers.environments.archive import MAX_BYTES, MAX_DEPTH, MAX_LINKS_BYTES, MAX_MEMBERS
from shoal.workers.environments.headers import MAX_HEADER_BYTES
from tests.support.server import LIMIT_S
from tests.system.limits.capped_server import CAPPED, FULL_SIZE, MIB

pytestmark = pytest.mark.slow

LIMITS = {
    "MAX_MEMBERS": MAX_MEMBERS if FULL_SIZE else 20_000,
    "MAX_LINKS_BYTES": MAX_LINKS_BYTES if FULL_SIZE else 2 * MIB,
    "MAX_BYTES": 64 * MIB,  # The real limit would fill the disk.
}
UNPACK = r"""
import json, pathlib, re, sys
from shoal.errors import ShoalError
from shoal.workers.environments import archive, store

def peak_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10

vars(archive).update(json.loads(sys.argv[2]))
folder, before, error = pathlib.Path(sys.argv[1]), peak_bytes(), ""
try:
    store.unpacked(folder / "env.tgz", folder / "store")
except ShoalError as raised:
    error = raised.message
print(json.dumps([error, peak_bytes() - before]))
"""


def header(name, kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type = kind
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(tarfile.GNU_FORMAT)


def filled(kind, size_bytes, byte=b"\0"):
    yield header("a", kind, size=size_bytes)
    yield from [byte * MIB] * (size_bytes // MIB)
    yield byte * (size_bytes % MIB) + bytes(-size_bytes % 512)


def folders(count):
    """Return entries for `count` folders. They all have the same name, which spares the disk."""
    return [header("a", tarfile.DIRTYPE)] * count


def links(size_bytes):
    for index, start in enumerate(range(0, size_bytes, 4000)):
        target = "a" * max(min(4000, size_bytes - start) - 8, 1)
        yield header(f"{index:08}", tarfile.SYMTYPE, linkname=target)


def attributes(count, size_bytes):
    for index in range(count):
        yield tarfile.TarInfo.create_pax_global_header({f"key{index}": "a" * size_bytes})
        yield header("a")


def pack(path, blocks):
    with gzip.open(path, "wb", 1) as file:
        file.writelines(blocks)
        file.write(bytes(1024))


def unpack(folder, blocks, memory_bytes, limits=LIMITS):
    """Unpack these tar blocks within `memory_bytes`, and return the error's text, if any."""
    pack(folder / "env.tgz", blocks)
    argv = [*CAPPED, sys.executable, "-P", "-c", UNPACK, folder, json.dumps(limits)]
    output = subprocess.check_output(argv, timeout=10 * LIMIT_S if FULL_SIZE else LIMIT_S)
    error, growth_bytes = json.loads(output)
    print(f" grew by {growth_bytes / MIB:.0f} MiB")
    assert growth_bytes <= memory_bytes + 4 * MIB
    assert [one.name for one in folder.glob("store/*/[pr]*")] == ([] if error else ["ready"])
    return error


# A function that makes an archive of a given size, the limit on that size, the memory that
# unpacking may take, and words of the error.
CASES = {
    "members": (folders, LIMITS["MAX_MEMBERS"], 0, "holds more than"),
    "bytes": (partial(filled, tarfile.REGTYPE), LIMITS["MAX_BYTES"], 0, "holds more than"),
    "depth": (lambda depth: [header("/".join("a" * depth))], MAX_DEPTH, 0, "nested more than"),
    "links": (links, LIMITS["MAX_LINKS_BYTES"], 2 * LIMITS["MAX_LINKS_BYTES"], "symbolic links"),
    "header": (
        lambda size: [*filled(tarfile.GNUTYPE_LONGLINK, size - 1024, b"a"), header("a")],
        MAX_HEADER_BYTES, 4 * MAX_HEADER_BYTES, "names and attributes",
    ),
}  # fmt: skip


@pytest.mark.parametrize("limit", CASES)
def test_an_archive_within_a_limit_is_unpacked(tmp_path, limit):
    make, most, memory_bytes, _ = CASES[limit]
    assert unpack(tmp_path, make(most), memory_bytes) == ""


@pytest.mark.parametrize("limit", CASES)
def test_an_archive_beyond_a_limit_is_told_which(tmp_path, limit):
    make, most, memory_bytes, words = CASES[limit]
    assert words in unpack(tmp_path, make(most + 1), memory_bytes)


VAST = {
    "file": (lambda: [header("a", size=MAX_BYTES + 1)], "100 GiB"),
    "name": (lambda: filled(tarfile.GNUTYPE_LONGNAME, 64 * MIB, b"a"), "names and attributes"),
    "attribute": (lambda: filled(tarfile.XHDTYPE, 64 * MIB), "names and attributes"),
    "global attributes": (lambda: attributes(64, MIB // 2), "names and attributes"),
    "chain of headers": (lambda: [header("a", tarfile.GNUTYPE_LONGNAME)] * 2000, "not a complete"),
}


@pytest.mark.parametrize("what", VAST)
def test_what_is_vast_is_refused_unread(tmp_path, what):
    make, words = VAST[what]
    assert words in unpack(tmp_path, make(), 4 * MAX_HEADER_BYTES, limits={})
