import io
import subprocess
import sys
import tarfile

import pytest

from shoal.errors import ShoalError
from shoal.workers.environments import archive
from shoal.workers.environments.store import unpacked


def member(name, kind=tarfile.REGTYPE, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, io.BytesIO(content)


def link(name, target, kind=tarfile.SYMTYPE):
    return member(name, kind, linkname=str(target))


def pack(path, *members):
    with tarfile.open(path, "w:gz") as file:
        for info, content in members:
            file.addfile(info, content)
    return path


@pytest.fixture
def unpack(tmp_path):
    return lambda *members: unpacked(pack(tmp_path / "env.tgz", *members), tmp_path / "store")


def test_files_keep_their_content_time_and_links_but_are_private(unpack):
    root = unpack(
        member("bin/tool", content=b"run", mode=0o4777, mtime=1234),
        member("./data", content=b"read", mode=0o666),
        link("bin/alias", "tool"),
        link("bin/python", sys.executable),
        link("copy", "bin/tool", tarfile.LNKTYPE),
    )
    assert (root / "bin/alias").read_bytes() == (root / "copy").read_bytes() == b"run"
    assert (root / "bin/python").samefile(sys.executable)
    assert (root / "bin/tool").stat().st_mtime == 1234
    assert [(root / name).stat().st_mode & 0o7777 for name in ("copy", "data")] == [0o700, 0o600]


def test_an_archive_of_the_environments_folder_works_too(unpack):
    assert (unpack(member("env/bin/python")) / "bin/python").is_file()


ESCAPES = {
    "absolute path": lambda outside: [member(f"{outside}/new")],
    "parent path": lambda outside: [member("../../../outside/new")],
    "file under a link": lambda outside: [link("a", outside), member("a/new")],
    "file over a link": lambda outside: [link("a", outside / "kept"), member("a")],
    "link under a link": lambda outside: [link("a", outside), link("a/new", "x")],
    "hard link": lambda outside: [link("a", outside / "kept", tarfile.LNKTYPE)],
    "hard link by a link": lambda outside: [
        link("a", outside),
        link("b", "a/kept", tarfile.LNKTYPE),
    ],
    "named pipe": lambda outside: [member("a", tarfile.FIFOTYPE)],
}


@pytest.mark.parametrize("name", ESCAPES)
def test_an_archive_cannot_reach_outside_its_folder(unpack, tmp_path, name):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "kept").write_text("kept")
    with pytest.raises(ShoalError):
        unpack(*ESCAPES[name](outside))
    assert [(each.name, each.read_text()) for each in outside.iterdir()] == [("kept", "kept")]
    assert [each.name for each in tmp_path.glob("store/*/*")] == ["lock"]


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_MEMBERS", 1, "holds more than"),
        ("MAX_BYTES", 15, "holds more than"),
        ("MAX_DEPTH", 1, "nested more than"),
        ("SPARE_BYTES", 2**62, "no room"),
    ],
)
def test_unpacking_is_bounded(unpack, monkeypatch, limit, value, message):
    monkeypatch.setattr(archive, limit, value)
    with pytest.raises(ShoalError, match=message):
        unpack(member("a", content=bytes(10)), member("b/c", content=bytes(10)))


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        (tarfile.REGTYPE, {"path": "a\0b"}),
        (tarfile.REGTYPE, {"mtime": "nan"}),
        (tarfile.REGTYPE, {"mtime": "1e300"}),
        (tarfile.SYMTYPE, {"linkpath": "a\0b"}),
        (tarfile.LNKTYPE, {"linkpath": "a\0b"}),
    ],
)
def test_a_name_or_a_time_that_no_file_can_have_is_refused(unpack, kind, attributes):
    with pytest.raises(ShoalError, match="a name or a time that no file can have"):
        unpack(member("a", kind, pax_headers=attributes))


def test_an_archive_that_is_still_being_copied_is_refused(tmp_path):
    path = pack(tmp_path / "env.tgz", *(member(f"{n}", content=b"%d" % n) for n in range(500)))
    whole = path.read_bytes()
    for size in (len(whole) // 2, len(whole) - 10):
        path.write_bytes(whole[:size])
        with pytest.raises(ShoalError, match="not a complete tar archive"):
            unpacked(path, tmp_path / "store")


def test_a_folder_that_others_can_enter_is_refused(unpack, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store").chmod(0o755)
    with pytest.raises(ShoalError, match="not private"):
        unpack(member("a"))


def test_unpacking_removes_only_the_environments_that_no_process_holds(tmp_path):
    store = tmp_path / "store"
    held, abandoned, new = (pack(tmp_path / f"{name}.tgz", member(name)) for name in "abc")
    unpacked(held, store)
    code = (
        "import pathlib, sys; from shoal.workers.environments.store import unpacked;"
        "unpacked(*map(pathlib.Path, sys.argv[1:]))"
    )
    subprocess.run([sys.executable, "-P", "-c", code, abandoned, store], check=True)
    assert sorted(each.name for each in store.glob("*/ready/*")) == ["a", "b"]
    unpacked(new, store)
    assert sorted(each.name for each in store.glob("*/ready/*")) == ["a", "c"]
