"""Index, load and unload over HTTP, with overrides and uploads."""

import base64
import json
from urllib.parse import quote

import pytest

from tests.support.server import in_thread, wait_for
from tests.support.servers.action_models import (
    SECOND_REVISION,
    ask,
    borrowed,
    deploy,
    index,
    load,
    on_initialize,
    own_server_fixtures,
    send,
    start_action,
    unload,
)

running, server = own_server_fixtures("--allow-model-upload=true")


def config(**fields):
    tensor = {"data_type": "TYPE_STRING", "dims": [1]}
    tensors = {"input": [tensor | {"name": "action"}], "output": [tensor | {"name": "report"}]}
    return json.dumps({"backend": "python", "max_batch_size": 4, **tensors, **fields})


def upload(server, model, files):
    encoded = {f"file:{path}": base64.b64encode(text.encode()).decode() for path, text in files}
    return load(server, model, config=config(), **encoded)


def stored(server):
    """Return the folders in which the server keeps uploads."""
    return list(server.runtime_dir.glob("shoal-uploads/*"))


def test_the_index_follows_a_model_through_its_life(server):
    repository = server.repository.add("life", code=on_initialize("wait_at('born')"))
    assert index(server, "life") == {None: (None, "")}
    loading = in_thread(load, server, "life")
    wait_for(lambda: index(server, "life") == {"1": ("LOADING", "")}, "LOADING")
    assert server.ready()
    assert not server.ready("life")
    assert server.post("/v2/repository/index", {"ready": True}).json == []
    assert send(server, "life").status == 503
    assert server.metrics()['shoal_server_refusals_total{cause="loading"}'] == 1

    repository.open_gate("born")
    assert loading.result().status == 200
    assert index(server, "life") == {"1": ("READY", "")}

    held = start_action(server, repository, "life", "wait last")
    unload(server, "life")
    assert index(server, "life") == {"1": ("UNLOADING", "")}
    assert send(server, "life").status == 404
    repository.open_gate("last")
    assert held.result().status == 200
    wait_for(lambda: index(server, "life") == {"1": ("UNAVAILABLE", "unloaded")}, "UNAVAILABLE")
    assert repository.journal("life", "finalize")


def test_the_index_says_why_a_load_failed(server):
    server.repository.add("raises", code=on_initialize("fail('no weights')"))
    server.repository.add("misspelt", "max_bach_size: 1")
    for model, version, cause in [("raises", "1", "no weights"), ("misspelt", None, "max_bach")]:
        refusal = load(server, model)
        state, reason = index(server, model)[version]
        assert (refusal.status, state) == (400, "UNAVAILABLE")
        assert cause in reason
        assert refusal.error.endswith(reason)
        assert str(server.repository.root) not in reason


def test_the_unload_command_cancels_a_load_that_hangs(server):
    server.repository.add("unwanted", code=on_initialize("hang()"))
    loading = in_thread(load, server, "unwanted")
    wait_for(lambda: server.repository.pids("unwanted"), "the load to begin")
    assert server.command("unload", "unwanted").returncode == 0
    assert "cancelled" in loading.result().error
    wait_for(lambda: not server.workers(), "the worker to exit")


def test_an_override_lasts_through_reloads_until_the_unload(server):
    def max_batch_size():
        return server.get("/v2/models/tuned/config").json["max_batch_size"]

    deploy(server, "tuned")
    assert load(server, "tuned", config=config(max_batch_size=2)).status == 200
    assert load(server, "tuned", config="{").status == 400
    assert server.command("reload").returncode == 0
    assert max_batch_size() == 2
    unload(server, "tuned")
    assert load(server, "tuned").status == 200
    assert max_batch_size() == 4


def test_code_cannot_come_over_the_network_by_default(shared_server):
    with borrowed(shared_server) as server:
        repository = server.repository.add("m")
        library = config(model_operations={"op_library_filename": ["ops.so"]})
        for refusal in (
            upload(server, "m", [("1/model.py", repository.source())]),
            load(server, "m", config=library),
        ):
            assert refusal.status == 400
            assert "--allow-model-upload" in refusal.error
        outside = load(server, "m", config=config(default_model_filename="../../x/1/model.py"))
        assert "outside the model's folder" in outside.error
        assert not stored(server)
        assert not repository.journal("m")


def test_an_upload_lives_in_a_private_folder_for_as_long_as_it_is_used(server):
    source = server.repository.source
    assert upload(server, "sent", [("1/model.py", source())]).status == 200
    (first,) = stored(server)
    assert first.stat().st_mode & 0o077 == 0
    assert not list(server.repository.root.iterdir())
    send(server, "sent", "exit")
    assert ask(server, "sent").revision == "first"

    assert "SyntaxError" in upload(server, "sent", [("1/model.py", "def (")]).error
    wait_for(lambda: stored(server) == [first], "the broken upload's removal")
    assert upload(server, "sent", [("1/model.py", source(SECOND_REVISION))]).status == 200
    assert ask(server, "sent").revision == "second"
    wait_for(lambda: not first.exists(), "the first upload's removal")
    unload(server, "sent")
    wait_for(lambda: not stored(server), "the last upload's removal")


@pytest.mark.parametrize(
    "paths",
    [
        ["../escaped"],
        ["1/../../../../escaped"],
        ["{control_dir}/escaped"],
        [""],
        ["."],
        ["1/a\0b"],
        ["1/" + "x" * 300],
        ["d/" * 40 + "deep"],
        ["1", "1/model.py"],
        ["no_version.py"],
    ],
)
def test_an_upload_with_a_bad_path_is_refused_and_leaves_nothing(server, paths):
    control_dir = server.repository.control_dir
    refusal = upload(server, "sent", [(path.format(control_dir=control_dir), "") for path in paths])
    assert refusal.status == 400
    assert str(server.runtime_dir) not in refusal.error
    wait_for(lambda: not stored(server), "the upload's removal")
    assert not [*control_dir.glob("escaped"), *server.runtime_dir.parent.rglob("escaped")]


@pytest.mark.parametrize("name", ["..", ".", "../control", "a/b", "a\0b", "a\nb", "x" * 5000])
def test_a_name_that_is_not_one_plain_component_loads_nothing(server, name):
    files = [("1/model.py", server.repository.source())]
    escaped = quote(name, safe="")
    for refusal in (load(server, escaped), upload(server, escaped, files)):
        assert refusal.status in (400, 404)
        assert str(server.runtime_dir) not in refusal.error
    assert not server.workers()
    assert server.post("/v2/repository/index", {"ready": True}).json == []
    assert not index(server, name)
    wait_for(lambda: not stored(server), "the upload's removal")
