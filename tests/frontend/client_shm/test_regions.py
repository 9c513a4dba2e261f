"""Keys, windows and files that change, with no server."""

import errno
import os

import psutil
import pytest

from shoal.errors import Code, ShoalError
from shoal.frontend.client_shm.region_files import open_key
from shoal.frontend.client_shm.regions import Regions
from shoal.ipc.reports.regions import Region
from shoal.ipc.shm.names import new_segment_name
from tests.support.clients.regions import shm_path_fixture

shm_path = shm_path_fixture()


@pytest.fixture
def file(shm_path):
    path = shm_path()
    path.write_bytes(bytes(range(32)))
    return path


@pytest.fixture
def regions(file):
    """Has the region `r`, which is bytes 8 to 24 of the file."""
    before = psutil.Process().num_fds()
    regions = Regions(allowed=True)
    regions.update({"r": region_of(file)})
    yield regions
    regions.close()
    assert psutil.Process().num_fds() <= before


def region_of(file, serial=1):
    return Region("r", file.name, 8, 16, file.stat().st_dev, file.stat().st_ino, serial)


def window(regions, offset=4, size=4, region="r", **more):
    parameters = {"region": region, "offset": offset, "byte_size": size}
    parameters = {f"shared_memory_{key}": value for key, value in parameters.items()}
    return regions.output_window("y", parameters | more)


def read(one):
    content = bytearray(one.size_bytes)
    one.read_into(memoryview(content))
    return list(content)


@pytest.mark.parametrize("slashes", ["", "/", "//"])
def test_a_key_names_what_shm_open_would(file, slashes):
    descriptor, found = open_key(slashes + file.name, "r")
    os.close(descriptor)
    assert found.st_ino == file.stat().st_ino


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        *[(key, "directly in /dev/shm") for key in ("", "/", ".", "/..", "FILE/", "FILE\0x")],
        *[(key, "directly in /dev/shm") for key in ("./FILE", "/../shm/FILE", "/dev/shm/FILE")],
        (new_segment_name(), "reserved"),
        ("//triton_python_backend_shm_region_FILE", "reserved"),
        ("FILE" * 20, "longer than 256"),
        ("FILE\ud800", "not valid Unicode"),
        ("FILE-absent", "does not exist"),
    ],
    ids=lambda value: "segment" if value.startswith("/shoal-") else ascii(value),
)
def test_a_key_that_is_not_a_plain_name_is_refused(file, key, cause):
    with pytest.raises(ShoalError, match=cause):
        open_key(key.replace("FILE", file.name), "r")


@pytest.mark.parametrize("swapped", [False, True], ids=["from the start", "after the first look"])
@pytest.mark.parametrize(
    "make", [os.symlink, os.link, lambda _, path: os.mkfifo(path), lambda _, path: path.mkdir()]
)
def test_only_a_regular_file_is_taken(file, shm_path, monkeypatch, make, swapped):
    path, plain = shm_path(), file.stat()
    make(file, path)
    with monkeypatch.context() as patch:
        if swapped:
            patch.setattr(os, "lstat", lambda path: plain)
        with pytest.raises(ShoalError, match=r"regular file|cannot be opened"):
            open_key(path.name, "r")


def test_a_file_of_another_user_gets_the_likely_cause(file, monkeypatch):
    def refuse(*arguments):  # Root, who may be running this, can open anything.
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        with pytest.raises(ShoalError, match="tritonclient makes regions with mode 0600"):
            open_key(file.name, "r")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"offset": 13}, "has only 16"),
        ({"offset": 17, "size": 0}, "has only 16"),
        ({"offset": 2**64 - 2}, "has only 16"),
        ({"size": 2**64 - 2}, "has only 16"),
        ({"offset": 2**64}, "unsigned 64-bit"),
        ({"offset": -4}, "unsigned 64-bit"),
        ({"size": 4.0}, "unsigned 64-bit"),
        ({"size": True}, "unsigned 64-bit"),
        ({"region": ["r"]}, "must be a string"),
        ({"region": ""}, "not registered"),
        ({"binary_data": True}, "cannot have both"),
    ],
)
def test_a_bad_window_is_refused(regions, fields, cause):
    with pytest.raises(ShoalError, match=cause):
        window(regions, **fields)


def test_a_window_is_read_and_written_within_its_bounds_and_never_mapped(regions, file):
    assert read(window(regions, 12)) == [20, 21, 22, 23]
    window(regions).write(b"ab")
    with pytest.raises(ShoalError, match="has 5 bytes"):
        window(regions).write(b"vwxyz")
    assert file.read_bytes() == bytes(range(12)) + b"ab" + bytes(range(14, 32))
    assert str(file) not in [one.path for one in psutil.Process().memory_maps()]


@pytest.mark.parametrize("size", [0, 14, 23])
def test_a_truncated_region_is_neither_read_nor_grown(regions, file, size):
    chosen = window(regions)
    os.truncate(file, size)
    for action in (lambda: read(chosen), lambda: chosen.write(b"abcd"), lambda: window(regions)):
        with pytest.raises(ShoalError, match="'r' has been truncated"):
            action()
    assert file.read_bytes() == bytes(range(size))


@pytest.mark.parametrize("call", ["preadv", "pwrite"])
def test_a_truncation_just_after_the_check_is_an_error_too(regions, file, monkeypatch, call):
    chosen, real = window(regions), getattr(os, call)
    monkeypatch.setattr(os, call, lambda *given: os.truncate(file, 14) or real(*given))
    with pytest.raises(ShoalError, match="truncated"):
        read(chosen) if call == "preadv" else chosen.write(b"abcd")


def test_a_full_dev_shm_is_an_error_to_retry(regions, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(ShoalError, match="No space left") as caught:
        window(regions).write(b"abcd")
    assert caught.value.code is Code.UNAVAILABLE


def test_a_window_does_not_outlive_its_registration(regions, file):
    chosen = window(regions)
    regions.update({"r": region_of(file)})  # A new frontend may hear of one twice.
    assert read(chosen) == [12, 13, 14, 15]
    regions.update({"r": region_of(file, serial=2)})
    with pytest.raises(ShoalError, match="unregistered during the request"):
        chosen.write(b"abcd")
    assert file.read_bytes() == bytes(range(32))


def test_a_new_file_with_the_same_key_is_never_touched(regions, file):
    region = region_of(file)
    file.unlink()
    file.write_bytes(bytes(32))
    window(regions).write(b"ab")
    assert read(window(regions)) == [*b"ab", 14, 15]
    restarted = Regions(allowed=True)
    restarted.update({"r": region})
    with pytest.raises(ShoalError, match="has been replaced"):
        window(restarted)
    assert file.read_bytes() == bytes(32)


def test_a_frontend_without_the_flag_uses_no_region_that_the_scheduler_lists(file):
    regions = Regions()
    regions.update({"r": region_of(file)})
    assert regions.status("") == []
    with pytest.raises(ShoalError, match="--allow-client-shm=true"):
        window(regions)
