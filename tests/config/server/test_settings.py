"""The table of settings, and its reference page."""

import os
import subprocess
import sys
import tomllib

import msgspec
import pytest

from shoal.config.server.flag_help import help_text, reference_markdown
from shoal.config.server.flag_values import refuse_remote
from shoal.config.server.flags import read_settings
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from tests.support.paths import ROOT

PAGE = ROOT / "docs/operate/flags.md"


def test_nothing_given_means_the_defaults_and_no_notices():
    settings, notices = read_settings([], {"PATH": "/bin"})
    assert (settings, notices) == (Settings(), [])
    assert (settings.http_port, settings.metrics_port) == (8000, 8002)
    assert settings.http_max_input_size == 67_108_864
    assert not settings.allow_model_upload


@pytest.mark.parametrize("field", Settings.__struct_fields__)
def test_every_default_is_a_value_that_its_setting_accepts(field, tmp_path):
    file = tmp_path / "shoal.toml"
    # For these, to give the default says more than to leave it out.
    expected = {
        "allow_grpc": Settings(allow_grpc=True),
        "grpc_port": Settings(grpc_port=8001),
        "http_max_input_size": Settings(grpc_max_input_size=Settings().http_max_input_size),
    }.get(field, Settings())
    file.write_bytes(field.encode() + b" = " + msgspec.json.encode(getattr(expected, field)))
    settings, _ = read_settings([f"--config={file}"], {})
    assert repr(settings) == repr(expected)


def test_settings_reach_a_child_unchanged_as_json():
    argv = [
        "--model-repository=/modèles",
        "--backend-config=a=b",
        "--drain-secs=2",
        "--frontends=3",
    ]
    settings, _ = read_settings(argv, {})
    assert msgspec.json.decode(msgspec.json.encode(settings), type=Settings) == settings


def test_a_backends_own_settings_beat_global_ones_in_any_order():
    settings = Settings(backend_config=("python,a=own", "a=all", "b=1", "b=x,y=z", "onnx,c=2"))
    assert settings.backend_settings("python") == {"a": "own", "b": "x,y=z"}
    assert settings.backend_settings("onnx") == {"a": "all", "b": "x,y=z", "c": "2"}


@pytest.mark.parametrize(
    ("frontends", "cores", "count"), [(0, 1, 1), (0, 7, 1), (0, 8, 2), (0, 256, 16), (40, 2, 40)]
)
def test_frontend_count_follows_the_usable_cores_unless_set(frontends, cores, count, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
    assert Settings(frontends=frontends).frontend_count() == count


@pytest.mark.parametrize(
    ("url", "tool"), [("s3://b/m", "aws s3 sync"), ("GS://b", "gcloud"), ("as://a/c", "azcopy")]
)
def test_a_remote_repository_is_refused_with_a_way_to_sync_it(url, tool):
    with pytest.raises(ShoalError, match=tool):
        refuse_remote(url)


@pytest.mark.parametrize("path", ["models", "/mnt/s3://odd", "s3:models"])
def test_a_local_path_is_not_taken_for_a_url(path):
    refuse_remote(path)


def test_reading_settings_imports_no_heavy_library():
    code = "import sys, shoal.config.server.flags; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-Pc", code], text=True).split()
    assert {"numpy", "google.protobuf", "rich"}.isdisjoint(modules)


def test_help_shows_every_setting_within_eighty_columns():
    lines = help_text().splitlines()
    shown = {line.split()[0] for line in lines if line.startswith("  --")}
    fields = {"--" + field.replace("_", "-") for field in Settings.__struct_fields__}
    assert shown == fields | {"--help", "--config"}
    assert "      The largest request body, after decompression. Default: 64MiB." in lines
    assert max(map(len, lines)) <= 80


def test_the_reference_page_matches_the_table():
    prose, marker, tables = PAGE.read_text().partition("<!-- generated -->\n\n")
    if os.environ.get("UPDATE_DOCS"):
        tables = reference_markdown()
        PAGE.write_text(prose + marker + tables)
    assert tables == reference_markdown(), "run this test with UPDATE_DOCS=1 to rewrite the page"


def test_the_reference_pages_example_is_accepted(tmp_path):
    example = PAGE.read_text().partition("```toml\n")[2].partition("```")[0]
    file = tmp_path / "shoal.toml"
    file.write_text(example)
    settings, notices = read_settings([f"--config={file}"], {})
    assert list(settings.load_model) == tomllib.loads(example)["load-model"]
    assert notices == []
