"""What counts as a change to a model, and what a scan must read to find out."""

import json
import os
import shutil
from pathlib import Path

import pytest

from shoal.config.model import Override
from shoal.scheduler.core.events import Scan
from shoal.scheduler.store.files import listing
from shoal.scheduler.store.progress import Progress
from shoal.scheduler.store.snapshots import mentions
from tests.support.configs import parameter
from tests.support.store_rig import ALL, folder_of, large, link, opened_under, write


@pytest.mark.parametrize(
    ("file", "content", "restarted", "is_new_release"),
    [
        ("3/model.py", "", [], True),
        ("config.pbtxt", "# A comment.\n" + ALL, [], True),
        ("config.pbtxt", ALL + "instance_group { count: 3 }", [], True),
        ("config.pbtxt", ALL + parameter("shoal.retry", "false"), [], True),
        ("config.pbtxt", "version_policy { latest { num_versions: 2 } }", [], True),
        ("config.pbtxt", ALL, [], False),
        (".config.pbtxt.swp", "", [], False),
        ("configs/other.pbtxt", "", [], False),
        (".staging/model.py", "", [], False),
        ("2/__pycache__/model.pyc", "", [], False),
        ("2/model.py", "", [], False),
        ("2/model.py", "changed", [2], True),
        ("1/data/weights", "", [1], True),
        ("shared.py", "", [1, 2], True),
        ("shared/code.py", "", [1, 2], True),
        ("config.pbtxt", ALL + parameter("mine", "1"), [1, 2], True),
        ("config.pbtxt", ALL + "max_batch_size: 2", [1, 2], True),
    ],
)
def test_a_fingerprint_changes_only_where_workers_must_restart(
    rig, file, content, restarted, is_new_release
):
    rig.write("2/model.py")
    before = rig.load(ALL)
    rig.write(file, content)
    after = rig.load()
    old, new = before.fingerprints, after.fingerprints
    assert [version for version in old if new[version] != old[version]] == restarted
    assert (after.files.release != before.files.release) == is_new_release
    assert (after == before) != is_new_release


@pytest.mark.parametrize("content", [lambda letter: letter, large], ids=["small", "large"])
def test_new_bytes_with_the_old_size_and_time_are_a_change(rig, content):
    sources = []
    for letter in "ab":
        os.utime(rig.write("1/weights", content(letter)), (1, 1))
        sources.append(rig.load())
    assert sources[0].fingerprints != sources[1].fingerprints
    assert [(folder_of(one) / "1/weights").read_text()[0] for one in sources] == ["a", "b"]


def test_the_executable_bit_is_a_change_and_is_kept(rig):
    before = rig.load()
    (rig.root / "m/1/model.py").chmod(0o755)
    after = rig.load()
    assert after.fingerprints != before.fingerprints
    assert os.access(folder_of(after) / "1/model.py", os.X_OK)


def test_the_same_bytes_in_a_new_place_are_the_same_source(rig):
    rig.write("1/weights", large("a"))
    rig.root.rename(rig.top / "r1")
    link(rig.root, "r1")
    before = rig.load()
    shutil.copytree(rig.top / "r1", rig.top / "r2", copy_function=shutil.copyfile)
    (rig.top / "r2/m/1/weights").rename(rig.top / "blob")
    link(rig.top / "r2/m/1/weights", rig.top / "blob")
    link(rig.root, "r2")
    assert rig.scan().draft
    assert rig.load() == before
    assert rig.large_objects() == "a"


def test_a_fingerprint_follows_links_and_survives_loops(rig):
    (rig.top / "data").mkdir()
    for name, target in [("data", rig.top / "data"), ("up", ".."), ("self", "self"), ("here", ".")]:
        link(rig.root / "m/1" / name, target)
    before = rig.load().fingerprints
    (rig.top / "data/weights").touch()
    assert rig.load().fingerprints != before


@pytest.mark.parametrize(
    ("config", "file"),
    [
        ('cc_model_filenames { key: "8.0" value: "../1/old.py" }', "1/old.py"),
        ('output { name: "y" label_filename: ".meta/labels" }', ".meta/labels"),
    ],
)
def test_a_file_that_the_configuration_names_counts_wherever_it_is(rig, config, file):
    rig.write("2/model.py")
    rig.write(file, "old")
    before = rig.load(config)
    rig.write(file, "new")
    assert rig.load().fingerprints != before.fingerprints


def test_too_many_files_are_refused(rig, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FILES", 5)
    for number in range(5):
        rig.write(f"1/data/{number}")
    assert rig.reason(rig.scan()).startswith("m: it has over 5 files; move some")


def test_a_rescan_of_unchanged_files_opens_none_and_gives_the_same_source(rig):
    rig.write("1/weights", large("a"))
    source = rig.load("max_batch_size: 2")
    rig.retain(source)
    with opened_under(rig.top) as names:
        assert rig.scan() is source
    assert names == []


def test_a_large_file_is_not_read_again_for_a_new_release_or_after_a_restart(rig):
    rig.write("1/weights", large("a"))
    rig.load()
    rig.write("1/model.py", "# New.")
    rig.stop()
    draft, progress = rig.scan(), Progress()
    rig.retain()  # The history may have been lost. The coming snapshot still needs the release.
    source = rig.snapshot(draft, progress=progress)
    assert progress.done_bytes == len("# New.")
    assert (folder_of(source) / "1/weights").read_bytes() == large("a")


def test_drafts_are_equal_only_while_the_files_stand_still(rig):
    rig.write("1/weights", "a")
    first = rig.scan()
    assert (first.draft, first.directory) == (True, str(rig.root / "m"))
    rig.write(".staging/weights")
    assert rig.scan() == first
    os.utime(rig.root / "m/1/weights", (1, 1))
    assert rig.scan() != first


def test_a_new_version_or_configuration_file_is_noticed(rig):
    rig.flags = {"model_config_name": "big"}
    rig.load()
    rig.write("2/model.py")
    assert list(rig.load().fingerprints) == [2]
    assert rig.load("max_batch_size: 2").config["max_batch_size"] == 2
    rig.write("configs/big.pbtxt", "max_batch_size: 8")
    assert rig.load().config["max_batch_size"] == 8


def test_a_broken_configuration_copies_nothing(rig):
    rig.write("config.pbtxt", "max_batch_siz: 2")
    assert "m/config.pbtxt:1:1" in rig.reason(rig.scan())
    assert list((rig.path / "objects").iterdir()) == []


def test_a_scan_says_which_repository_has_each_model(rig):
    write(rig.top / "more/n/1/model.py")
    rig.flags = {"model_repository": (str(rig.top / "more"), str(rig.root))}
    assert rig.scan_all(Scan(1)).roots == {"m": 1, "n": 0}


def test_a_snapshot_reads_the_tree_that_its_scan_did(rig):
    rig.root.rename(rig.top / "r1")
    write(rig.top / "r2/m/1/model.py", "# Next.")
    link(rig.root, "r1")
    draft = rig.scan()
    link(rig.root, "r2")
    assert (folder_of(rig.snapshot(draft)) / "1/model.py").read_text() == ""


def test_an_override_is_part_of_the_release(rig):
    plain = rig.load("max_batch_size: 2")
    source = rig.load(override=Override('{"max_batch_size": 4}'))
    assert (source.config["max_batch_size"], source.files != plain.files) == (4, True)
    rig.retain(history=[source])
    shutil.rmtree(rig.root / "m")
    assert rig.open(source) == source


def test_an_override_is_vetted_again_by_the_snapshot(rig):
    written = {"EXECUTION_ENV_PATH": {"string_value": "/opt/env"}}
    override = Override(json.dumps({"parameters": written}))
    rig.write("config.pbtxt", parameter("EXECUTION_ENV_PATH", "/opt/env"))
    draft = rig.scan(override=override)
    rig.write("config.pbtxt", "")
    for found in (rig.snapshot(draft, override), rig.scan(override=override)):
        assert "needs --allow-model-upload=true" in rig.reason(found)


def test_an_upload_is_copied(rig):
    rig.flags = {"allow_model_upload": True}
    scanned = rig.scan_all(Scan(1, ("up",), False, {"up": Override("{}")}, {"1/model.py": b"#"}))
    source = rig.snapshot(scanned.models[0], Override("{}", scanned.upload_directory))
    shutil.rmtree(scanned.upload_directory)
    assert (folder_of(source).name, (folder_of(source) / "1/model.py").read_text()) == ("up", "#")


def test_a_new_archive_or_backend_is_a_change_to_the_model(rig):
    rig.flags = {"backend_directory": str(rig.top / "backends")}
    archive, code = rig.top / "env.tar.gz", write(rig.top / "backends/mine/model.py")
    seen = [rig.load('backend: "mine"' + parameter("EXECUTION_ENV_PATH", archive))]
    for file, text in ((archive, "a"), (archive, "b"), (code, "c"), (code.with_stem("more"), "")):
        file.write_text(text)
        seen.append(rig.load())
    assert len({source.fingerprints[1] for source in seen}) == 5
    assert rig.load() == seen[-1]
    assert [Path(one).read_text() for one in (seen[1].environment, seen[1].backend_file)] == [
        "a",
        "",
    ]
    assert len({source.files.environment_digest for source in seen}) == 3


def test_a_backend_that_appears_is_noticed(rig):
    rig.flags = {"backend_directory": str(rig.top / "backends")}
    assert rig.load('backend: "mine"').backend_file == ""
    write(rig.top / "backends/mine/model.py")
    assert rig.load().backend_file.startswith(str(rig.path))


@pytest.mark.parametrize("written", ["{top}/env", "$$TRITON_MODEL_DIRECTORY/env"])
def test_an_environment_folder_elsewhere_is_resolved_and_not_copied(rig, written):
    for name in ("a", "b"):
        write(rig.top / name / "lib/big", large(name))
    link(rig.top / "env", "a")
    link(rig.root / "m/env", rig.top / "env")
    before = rig.load(parameter("EXECUTION_ENV_PATH", written.format(top=rig.top)))
    write(rig.top / "a/cache")
    assert rig.load() == before
    link(rig.top / "env", "b")
    after = rig.load()
    assert (before.environment, after.environment) == (str(rig.top / "a"), str(rig.top / "b"))
    assert after.fingerprints != before.fingerprints
    assert rig.large_objects() == ""


def test_an_engine_is_told_where_its_environment_was_copied(rig):
    write(rig.top / "env.tgz", "packed")
    source = rig.load('backend: "vllm"' + parameter("EXECUTION_ENV_PATH", rig.top / "env.tgz"))
    assert source.environment == ""
    assert source.files.environment.startswith(str(rig.path))
    assert source.files.environment_digest


def test_only_a_model_that_makes_calls_has_mentions(rig):
    rig.write("1/model.py", "NEXT = 'ranker'")
    assert rig.load(parameter("steps", "first, second-v2")).mentions is None
    rig.write("1/lib/call.py", 'pb.InferenceRequest(model_name="my model", inputs=["x"])')
    draft = rig.scan()
    assert draft.mentions == ("first", "my model", "ranker", "second-v2", "x")
    assert rig.snapshot(draft).mentions == draft.mentions
    rig.write("1/model.onnx")
    assert rig.load('backend: "onnxruntime"').mentions is None


def test_a_vocabulary_does_not_crowd_out_the_names_of_models(rig, monkeypatch):
    monkeypatch.setattr(mentions, "MAX_MENTIONS", 20)
    words = [f"a{number}" for number in range(100)]
    rig.write("1/model.py", f"{words}; InferenceRequest(model_name='zebra')")
    rig.write("1/names.py", "NEXT = 'yak'")
    found = rig.load(parameter("next", "zulu")).mentions
    assert {"yak", "zebra", "zulu"} <= set(found)
    assert len(found) <= 20
