"""Format 1, as written out here, must stay readable. To change it, raise `layout.FORMAT`."""

import hashlib
import json
import os

from shoal.ipc.reports.history import HistoryAction, HistoryEntry, ModelHistory, RollbackHold
from shoal.scheduler.store.progress import Progress
from tests.support.store_rig import folder_of, large, write

RELEASE = "508c749704dc"
FILES = {"config.pbtxt": b"max_batch_size: 2", "1/model.py": b"# Code.", "1/weights": large("a")}
DIGESTS = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
MANIFEST = {
    "model": "m",
    "release": RELEASE,
    "repository": "/srv/current",
    "real_repository": "/srv/r1",
    "config_name": "",
    "config_json": "",
    "backend_directory": "",
    "environment": "",
    "environment_is_copied": False,
    "needs_siblings": True,
    "contents": {"1": "c0ffee"},
    "mentions": None,
    "folders": ["/srv/r1/m", "/srv/r1/m/1"],
    "files": {
        f"/srv/r1/m/{name}": {"digest": DIGESTS[name], "size_bytes": len(content), "mtime_ns": 5}
        for name, content in FILES.items()
    },
    "links": {"/srv/r1/m/newest": "/srv/r1/m/1"},
    "exits": {"/srv/r1/m/null": "/dev/null"},
}
HISTORY = f"""{{"m": {{
    "entries": [{{"switch": 1, "time_s": 2, "action": "load", "release": "{RELEASE}",
                 "versions": [1], "uses": [], "undone": false, "note": ""}}],
    "hold": {{"release": "{RELEASE}", "instead_of": ["other"], "switch": 3}},
    "calls": ["n"]}}}}"""


def test_a_store_of_format_1_is_read(rig):
    write(rig.path / "FORMAT", "1\n")
    write(rig.path / "history.json", HISTORY)
    write(rig.path / f"releases/m/{RELEASE}.json", json.dumps(MANIFEST))
    for name, digest in DIGESTS.items():
        time_s = 10**9 + int(digest[:7], 16)
        os.utime(write(rig.path / "objects" / digest, FILES[name]), (time_s, time_s))

    entry = HistoryEntry(1, 2, HistoryAction.LOAD, RELEASE, (1,))
    assert rig.store.history == {
        "m": ModelHistory((entry,), RollbackHold(RELEASE, ("other",), 3), ("n",))
    }
    source = rig.store.open_release("m", RELEASE, Progress()).source
    assert source.directory == f"{rig.path}/run/m-{RELEASE}/srv/current/m"
    assert source.config["max_batch_size"] == 2
    assert (folder_of(source) / "newest/weights").read_bytes() == large("a")


def test_format_1_is_written_and_names_releases_as_it_always_has(rig):
    for name, content in FILES.items():
        rig.write(name, content)
    assert rig.load().files.release == RELEASE  # A rollback names the release that it holds off.
    assert (rig.path / "FORMAT").read_text() == "1\n"
    assert {path.name for path in (rig.path / "objects").iterdir()} == set(DIGESTS.values())
    written = json.loads((rig.path / f"releases/m/{RELEASE}.json").read_text())
    assert written.keys() == MANIFEST.keys()
    weights = written["files"][f"{rig.root}/m/1/weights"]
    assert weights.keys() == {"digest", "size_bytes", "mtime_ns", "stamp"}
