"""Reading settings from flags, variables and a TOML file."""

import shlex

import pytest

from shoal.cli.main import main
from shoal.config.server.flags import read_settings
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError


def read(command_line="", **environ):
    return read_settings(shlex.split(command_line), environ)[0]


def error(command_line="", **environ):
    with pytest.raises(ShoalError) as caught:
        read(command_line, **environ)
    return caught.value.message


@pytest.fixture
def toml(tmp_path):
    """Writes a settings file, and gives the flag that names it."""

    def write(content):
        file = tmp_path / "shoal.toml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return f"--config={file}"

    return write


def test_a_limit_that_is_given_for_http_is_the_default_for_grpc(toml):
    assert read().grpc_max_input_size == 0
    given = [
        read("--http-max-input-size=64MiB"),  # Which is its default.
        read(SHOAL_HTTP_MAX_INPUT_SIZE="64MiB"),
        read(toml('http-max-input-size = "64MiB"')),
    ]
    assert [one.grpc_max_input_size for one in given] == [64 << 20] * 3


@pytest.mark.parametrize("size_bytes", [0, 1000, 1 << 30])
def test_a_limit_that_is_given_for_grpc_wins_from_any_source(toml, size_bytes):
    given = [
        read(f"--grpc-max-input-size={size_bytes} --http-max-input-size=1MiB"),
        read("--http-max-input-size=1MiB", SHOAL_GRPC_MAX_INPUT_SIZE=str(size_bytes)),
        read(toml(f"grpc-max-input-size = {size_bytes}") + " --http-max-input-size=1MiB"),
    ]
    assert [one.grpc_max_input_size for one in given] == [size_bytes] * 3


def test_the_installed_settings_limit_grpc_only_once_a_size_is_added(tmp_path):
    assert main(["systemd", "install", f"--root={tmp_path}"]) == 0
    file = tmp_path / "etc/shoal/shoal.toml"
    assert read(f"--config={file}").grpc_max_input_size == 0
    file.write_text(
        f'{file.read_text()}http-max-input-size = 1000\nhttp-restricted-api = "trace:a=b"'
    )
    assert main(["systemd", "install", f"--root={tmp_path}"]) == 0
    settings = read(f"--config={file}")
    assert settings.grpc_max_input_size == 1000
    # That default is not a gRPC setting, so it does not turn gRPC on beside a restricted HTTP.
    assert not settings.serves_grpc()
    assert ":8001" not in (tmp_path / "etc/systemd/system/shoal.socket").read_text()


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("--http-port=9000", {"http_port": 9000}),
        ("--http-port 9000", {"http_port": 9000}),
        ("--http-port=1 --http-port=2", {"http_port": 2}),
        ("--http-port=0 --metrics-port=0", {"http_port": 0, "metrics_port": 0}),
        ("--http-port=8002 --allow-metrics=0", {"http_port": 8002, "allow_metrics": False}),
        ("--http-address=[::1]", {"http_address": "::1"}),
        ("--metrics-address localhost", {"metrics_address": "localhost"}),
        ("--id=a=b", {"id": "a=b"}),
        ("--id -x", {"id": "-x"}),
        ("--log-info OFF --log-error=False", {"log_info": False, "log_error": False}),
        ("--reuse-http-port=on", {"reuse_http_port": True}),
        ("--strict-outputs", {"strict_outputs": True}),
        ("--strict-outputs --id=x", {"strict_outputs": True, "id": "x"}),
        ("--strict-outputs false", {}),
        ("--log-verbose=true", {"log_verbose": 1}),
        ("--log-verbose=3", {"log_verbose": 3}),
        ("--log-format=iso8601", {"log_format": "ISO8601"}),
        ("--model-control-mode=POLL", {"model_control_mode": "poll"}),
        ("--drain-secs=0.25", {"drain_secs": 0.25}),
        ("--model-repo=/a", {"model_repository": ("/a",)}),
        (
            "--model-repository=/b --model-store /a --model-repository=/b/",
            {"model_repository": ("/b", "/a")},
        ),
        (
            "--model-control-mode=explicit --load-model=* --load-model=*",
            {"model_control_mode": "explicit", "load_model": ("*",)},
        ),
        (
            "--backend-config=a=1 --backend-config python,a=2 --backend-config=a=1",
            {"backend_config": ("a=1", "python,a=2", "a=1")},
        ),
    ],
)
def test_flags_are_read_as_triton_writes_them(command_line, expected):
    assert read(command_line) == Settings(**expected)


@pytest.mark.parametrize(
    ("command_line", "disabled"),
    [
        ("--disable-auto-complete-config", True),
        ("--strict-model-config=true", True),
        ("--strict-model-config false", False),
        ("--strict-model-config=true --strict-model-config=false", False),
        ("--disable-auto-complete-config --strict-model-config=false", True),
    ],
)
def test_strict_model_config_is_another_way_to_disable_auto_completion(command_line, disabled):
    assert read(command_line).disable_auto_complete_config is disabled


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("1000", 1000),
        ("512B", 512),
        ("64MiB", 67_108_864),
        ("64Mi", 67_108_864),
        ("64m", 67_108_864),
        ("64 MB", 64_000_000),
        ("1.5GiB", 1_610_612_736),
        ("4.35kB", 4350),
    ],
)
def test_sizes_take_units(text, size_bytes):
    assert read(f"--shm-budget='{text}'").shm_budget == size_bytes


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--http-prot=1", "unknown flag --http-prot; did you mean --http-port?"),
        ("--model_repository=/a", "did you mean --model-repository?"),
        ("-model-repository /a", "did you mean --model-repository?"),
        ("--zzz", "unknown flag --zzz; --help lists the flags"),
        ("--log-f=x", "write one of --log-file, --log-format"),
        ("/models", "the first argument is not a flag"),
        ("--load-model a b", "the extra argument after --load-model is not a flag"),
        ("'--http-port 1'", "--http-port and its value are one argument"),
        ("--http-port", "--http-port needs a value; write --http-port=PORT"),
        ("--id --http-port=1", "--id needs a value"),
        ("--disable-auto-complete-config=false", "takes no value"),
        ("--http-port=65536", "--http-port: expected a whole number from 0 to 65535, got '65536'"),
        ("--frontends=1.5", "--frontends: expected a whole number"),
        ("--model-load-thread-count=0", "from 1 to"),
        ("--allow-http=maybe", "--allow-http: expected true or false"),
        ("--drain-secs=5s", "expected a plain number"),
        ("--drain-secs=-1", "expected a number from 0"),
        ("--drain-secs=nan", "expected a number from 0"),
        ("--exit-timeout-secs=inf", "expected a number from 0"),
        ("--http-read-timeout-secs=0", "expected a number from 0.001"),
        ("--shm-budget=1.5", "expected a size such as"),
        ("--shm-budget=1,000", "expected a size such as"),
        ("--shm-budget=99999999TiB", "bytes, got '99999999TiB'"),
        ("--http-max-input-size=0", "expected from 1 to"),
        ("--model-control-mode=pol", "expected one of none, poll, explicit, got 'pol'"),
        ("--http-address=localhost:8000", "without a scheme or a port"),
        ("--http-address=", "expected an IP address or a host name"),
        ("--http-header-forward-pattern=*", "not a regular expression (nothing to repeat"),
        ("--model-config-name=../other", "without spaces or slashes"),
        ("--backend-config=python,key", "expected BACKEND,KEY=VALUE"),
        ("--backend-config=,key=1", "expected BACKEND,KEY=VALUE"),
        ("--backend-config=key=", "expected BACKEND,KEY=VALUE"),
        ("--model-repository=", "the path is empty"),
        ("--model-repository=s3://bucket", "--model-repository: Shoal reads models from local"),
        ("--log-file=~no-such-user/log", "no home folder is known"),
        ("--id=\udce9", "--id: expected UTF-8 text"),
        ("--load-model=a", "add --model-control-mode=explicit"),
        ("--model-control-mode=explicit --load-model=* --load-model=a", "give it alone"),
        ("--model-control-mode=poll --repository-poll-secs=0", "needs an interval above 0"),
        ("--metrics-port=8000", "HTTP (the default of --http-port) and metrics (--metrics-port)"),
        ("--config=/no/such.toml", "cannot read the settings file /no/such.toml: No such file"),
    ],
)
def test_a_bad_command_line_is_refused_with_the_cause(command_line, message):
    assert message in error(command_line)


def test_a_flag_beats_a_variable_which_beats_the_file(toml):
    config = toml('http-port = 1\nmetrics_port = 1\nid = "file"\nmodel-store = ["/a", "/b"]')
    settings = read(
        f"{config} --http-port=3 --model-repository=/c", SHOAL_HTTP_PORT="2", SHOAL_METRICS_PORT="2"
    )
    assert settings == Settings(http_port=3, metrics_port=2, id="file", model_repository=("/c",))


def test_a_variable_can_name_the_file_and_a_flag_can_drop_it(toml):
    file = toml("frontends = 3").removeprefix("--config=")
    assert read(SHOAL_CONFIG=file).frontends == 3
    assert read("--config=", SHOAL_CONFIG=file) == Settings()


def test_a_variable_holds_one_item_or_a_json_list():
    settings = read(SHOAL_MODEL_REPOSITORY="/my models", SHOAL_BACKEND_CONFIG='["p,a=1", "b=2"]')
    assert settings.model_repository == ("/my models",)
    assert settings.backend_config == ("p,a=1", "b=2")


def test_an_empty_variable_is_unset_and_stray_whitespace_is_dropped():
    assert read(SHOAL_HTTP_PORT="", SHOAL_FRONTENDS=" 2\r") == Settings(frontends=2)


def test_an_error_in_a_variable_names_it():
    assert error(SHOAL_HTTP_PORT="http").startswith("SHOAL_HTTP_PORT: expected a whole number")
    assert error(SHOAL_LOAD_MODEL="[a, b]").startswith("SHOAL_LOAD_MODEL: expected one value, or")
    assert error(SHOAL_LOAD_MODEL="a").startswith("SHOAL_LOAD_MODEL: in mode none")


def test_variables_that_are_not_settings_only_get_a_notice():
    environ = {"SHOAL_PORT": "tcp://shoal:80", "SHOAL_HTTP_PORT": "tcp://shoal:80"}
    settings, notices = read_settings([], environ | {"SHOAL_FRONTEND": "2"})
    assert settings == Settings()
    assert notices == [
        "SHOAL_FRONTEND has no effect: it is not a setting; did you mean SHOAL_FRONTENDS?",
        "SHOAL_HTTP_PORT has no effect: it holds a service's address, not a port",
        "SHOAL_PORT has no effect: it is not a setting",
    ]


def test_a_poll_interval_without_polling_gets_a_notice():
    assert read_settings(["--repository-poll-secs=0"], {})[1] == [
        "--repository-poll-secs has no effect: it needs --model-control-mode=poll"
    ]


def test_paths_start_from_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/shoal.toml").write_text('model-repository = "models"\nlog-file = "~/log"')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/shoal")
    assert read("--config etc/shoal.toml --runtime-dir run") == Settings(
        model_repository=(str(tmp_path / "etc/models"),),
        log_file="/home/shoal/log",
        runtime_dir=str(tmp_path / "run"),
    )


def test_a_link_to_a_repository_is_kept_so_that_it_can_be_repointed(tmp_path):
    link = tmp_path / "current"
    link.symlink_to(tmp_path / "release-1")
    assert read(f"--model-repository={link}").model_repository == (str(link),)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_files_encoding_and_line_endings_change_nothing(toml, encoding, newline):
    lines = ["# Café", 'id\t=\t"café"', "\tallow_http = false", 'shm-budget = "1GiB"', ""]
    settings = read(toml(newline.join(lines).encode(encoding)))
    assert settings == Settings(id="café", allow_http=False, shm_budget=2**30)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("http-prot = 1", ", key http-prot: there is no such setting; did you mean http-port?"),
        ('config = "other.toml"', ", key config: there is no such setting"),
        ("[http]\nport = 1", ", key http: settings are not grouped in tables"),
        ("http-port = 1\nhttp_port = 2", ", key http_port: this is also set"),
        ("http-port = true", ", key http-port: expected a whole number"),
        ("http-port = [1]", ", key http-port: expected one value, not a list"),
        ("log-file = false", ", key log-file: expected text; put the value in quotes"),
        ("load-model = [1.10]", ", key load-model: expected text"),
        ('log-file = "a\\u0000"', ", key log-file: expected UTF-8 text without NUL"),
        ("\nid = shoal", " is not valid TOML: Invalid value (at line 2, column 6)"),
        (b'\nid = "caf\xe9"', ", line 2: this is not UTF-8"),
        pytest.param(b"#" * 2**21, " is over 1048576 bytes", id="huge"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(toml, content, message):
    assert f"shoal.toml{message}" in error(toml(content))


@pytest.mark.parametrize(
    "command_line",
    [
        "--http-restricted-api=health,health:key=hunter2",
        "--http-restricted-api=helth:key=hunter2",
        "--http-restricted-api=health:hunter2",
        "--http-restricted-apis=health:key=hunter2",
        "--http-re=health:key=hunter2",
        "'--http-restricted-api health:hunter2=x'",
        "--grpc-restricted-protocol health:key= hunter2",
        "--backend-config=python,hunter2",
        "--model-repository=s3://me:hunter2@store/models",
    ],
)
def test_an_error_never_quotes_a_secret(command_line):
    assert "hunter2" not in error(command_line)
