"""Every flag of Triton, from 2.51 to 2.73, is honoured, passed over with a notice, or refused."""

import pytest

from shoal.config.server.flags import read_settings
from shoal.config.server.settings import Settings
from shoal.errors import Code, ShoalError

HONOURED = """
    --id=a --exit-timeout-secs=1 --log-verbose=1 --log-info=0 --log-warning=0 --log-error=0
    --log-format=ISO8601 --log-file=/log --model-store=/a --model-repository=/a --exit-on-error=0
    --disable-auto-complete-config --strict-model-config=1 --strict-readiness=0
    --model-control-mode=poll --model-config-name=h100 --model-load-thread-count=1 --allow-http=0
    --http-address=127.0.0.1 --http-port=1 --reuse-http-port=1 --http-header-forward-pattern=x-.*
    --http-max-input-size=1 --allow-metrics=0 --metrics-address=127.0.0.1 --metrics-port=1
    --backend-config=python,a=1 --cache-config=local,size=1048576
    --response-cache-byte-size=8589934592 --rate-limit=execution_count --allow-gpu-metrics=0
    --metrics-interval-ms=100.5 --min-supported-compute-capability=7.5
    --http-restricted-api=health:key=value
    --trace-config=rate=1 --trace-rate=1 --trace-count=5 --trace-log-frequency=5 --trace-level=OFF
    --host-policy=gpu_0,numa-node=0 --allow-client-shm=true
    --allow-cpu-metrics=0 --metrics-config=summary_latencies=true
"""
HONOURED_IN_ONE_MODE = {"--load-model=a": "explicit", "--repository-poll-secs=1": "poll"}
GRPC = """
    --allow-grpc=true --grpc-address=127.0.0.1 --grpc-port=8001 --reuse-grpc-port=1
    --grpc-header-forward-pattern=.* --grpc-root-cert=ca.pem
    --grpc-infer-response-compression-level=low --grpc-keepalive-time=1
    --grpc-keepalive-timeout=1 --grpc-keepalive-permit-without-calls=1
    --grpc-http2-max-pings-without-data=0 --grpc-http2-min-recv-ping-interval-without-data=1
    --grpc-http2-max-ping-strikes=0 --grpc-max-connection-age=1 --grpc-max-connection-age-grace=1
    --grpc-restricted-protocol=health:key=hunter2
"""  # Those for TLS come only in sets: see test_grpc_flags.py.
GRPC_WITHOUT_EFFECT = """
    --grpc-infer-thread-count=2 --grpc-max-response-pool-size=8 --grpc-infer-allocation-pool-size=8
"""
WITHOUT_EFFECT = """
    --model-load-retry-count=1 --enable-peer-access=0 --http-thread-count=8 --sagemaker-port=8080
    --sagemaker-safe-port-range=1-9 --sagemaker-thread-count=8 --vertex-ai-port=8080
    --vertex-ai-thread-count=8 --vertex-ai-default-model=a
    --repoagent-directory=/a
    --cache-directory=/a --pinned-memory-pool-byte-size=0
    --cuda-memory-pool-byte-size=0:1024 --cuda-virtual-address-size=0:1024
    --buffer-manager-thread-count=0 --model-load-gpu-limit=0:0.8
"""
REFUSED_WHEN_ON = ["--model-namespacing", "--allow-sagemaker", "--allow-vertex-ai"]
REFUSED = [f"{flag}=true" for flag in REFUSED_WHEN_ON]


@pytest.mark.parametrize("flag", HONOURED.split() + GRPC.split())
def test_an_honoured_flag_changes_a_setting(flag):
    settings, notices = read_settings([flag], {})
    assert settings != Settings()
    assert notices == []


@pytest.mark.parametrize(("flag", "mode"), HONOURED_IN_ONE_MODE.items())
def test_a_flag_of_one_control_mode_changes_a_setting_there(flag, mode):
    settings, notices = read_settings([flag, f"--model-control-mode={mode}"], {})
    assert settings != Settings(model_control_mode=mode)
    assert notices == []


@pytest.mark.parametrize("flag", WITHOUT_EFFECT.split() + GRPC_WITHOUT_EFFECT.split())
def test_a_flag_without_effect_gets_one_notice_that_leaves_out_its_value(flag):
    name, _, value = flag.partition("=")
    settings, (notice,) = read_settings([flag, name, value], {})
    assert settings == Settings()
    assert notice.startswith(f"{name} has no effect: ")
    assert "hunter2" not in notice


@pytest.mark.parametrize(
    ("flags", "size_bytes", "notice"),
    [
        ("", 0, ""),
        ("--cache-config=local,size=1048576", 2**20, ""),
        ("--cache-config=local,size=1048576.0", 2**20, ""),
        ("--cache-config=local,size=+1048576", 2**20, ""),
        ("--cache-config=local,size=1KiB --cache-config=local,size=64MiB", 2**26, ""),
        ("--response-cache-byte-size=4096", 4096, ""),
        ("--cache-config=local,size=0 --response-cache-byte-size=4096", 0, ""),
        ("--cache-config=redis,password=hunter2", 0, "no effect: nothing is cached"),
        ("--cache-config=redis,size=9 --cache-config=redis,port=1", 0, "nothing is cached"),
        ("--cache-config=local,size=9 --cache-config=local,key=hunter2", 9, "no effect beyond"),
    ],
)
def test_only_the_local_caches_size_turns_the_cache_on(flags, size_bytes, notice):
    settings, notices = read_settings(flags.split(), {})
    assert settings.cache_bytes() == size_bytes
    assert [notice in each for each in notices] == ([True] if notice else [])
    assert "hunter2" not in repr((settings, notices))


@pytest.mark.parametrize(
    ("resources", "counts"),
    [
        ("R1:4 R1:2:0 r1:0:1", {("R1", None): 4, ("R1", 0): 2, ("r1", 1): 0}),
        ("R:4 R:5", {("R", None): 5}),
        ("R:4.0:-1", {("R", None): 4}),
        ("R:-1", {("R", None): 2**63 - 1}),
    ],
)
def test_resources_are_counted_by_name_and_device(resources, counts):
    flags = [f"--rate-limit-resource={each}" for each in resources.split()]
    settings, notices = read_settings([*flags, "--rate-limit=EXECUTION_COUNT"], {})
    assert (settings.rate_limit, settings.resource_counts()) == ("execution_count", counts)
    assert notices == []


def test_resources_need_the_rate_limiter():
    assert read_settings(["--rate-limit-resource=R1:4:0"], {})[1] == [
        "--rate-limit-resource has no effect: it needs --rate-limit=execution_count"
    ]


@pytest.mark.parametrize(
    "flag",
    [
        *(f"--cache-config={text}" for text in ("size=1", "hunter2", "redis,hunter2", ",size=1")),
        *(f"--cache-config=local,size={text}" for text in ("", "big", "-1", "1e6", "9" * 30)),
        *(f"--rate-limit-resource={text}" for text in ("R", "R:", "R:x", "R:1:gpu", "R:1:2:3")),
        "--rate-limit=on",
    ],
)
def test_a_malformed_cache_or_resource_is_an_error(flag):
    with pytest.raises(ShoalError, match=": expected") as caught:
        read_settings([flag], {})
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize("value", ["asgi", "shoal", "sync"])
def test_the_removed_http_worker_flag_only_gets_a_notice_from_every_source(value, tmp_path):
    file = tmp_path / "shoal.toml"
    file.write_text(f'http-worker = "{value}"')
    for argv, environ, origin in [
        ([f"--http-worker={value}"], {}, "--http-worker"),
        ([], {"SHOAL_HTTP_WORKER": value}, "SHOAL_HTTP_WORKER"),
        ([f"--config={file}"], {}, f"{file}, key http-worker"),
    ]:
        settings, (notice,) = read_settings(argv, environ)
        assert settings == Settings()
        assert notice.startswith(f"{origin} has no effect: ")
        assert notice.endswith("only one HTTP worker class")


def test_the_grpc_flags_without_effect_share_a_notice():
    (notice,) = read_settings(GRPC_WITHOUT_EFFECT.split(), {})[1]
    assert notice.startswith("--grpc-infer-thread-count and --grpc-infer-allocation-pool-size and ")
    assert " have no effect: gRPC is handled by processes" in notice


@pytest.mark.parametrize("flag", ["--grpc-port=x", "--grpc-use-ssl=2", "--http-thread-count=many"])
def test_a_flag_without_effect_is_still_checked(flag):
    with pytest.raises(ShoalError, match=": expected"):
        read_settings([flag], {})


@pytest.mark.parametrize("flag", REFUSED)
def test_a_flag_that_cannot_safely_be_neglected_is_refused_from_every_source(flag, tmp_path):
    name, _, value = flag.removeprefix("--").partition("=")
    variable = "SHOAL_" + name.upper().replace("-", "_")
    file = tmp_path / "shoal.toml"
    file.write_text(f'{name} = "{value}"')
    for argv, environ, origin in [
        ([flag], {}, f"--{name}"),
        ([], {variable: value}, variable),
        ([f"--config={file}"], {}, f"{file}, key {name}"),
    ]:
        with pytest.raises(ShoalError) as caught:
            read_settings(argv, environ)
        assert caught.value.message.startswith(f"{origin}: Shoal ")
        assert caught.value.code is Code.UNSUPPORTED


@pytest.mark.parametrize("flag", REFUSED_WHEN_ON)
def test_a_refused_flag_is_accepted_when_off(flag):
    assert read_settings([f"{flag}=false"], {}) == (Settings(), [])


def test_a_key_that_tunes_tritons_python_stub_gets_a_notice():
    _, [notice] = read_settings(["--backend-config=python,shm-default-byte-size=1048576"], {})
    assert "shm-default-byte-size has no effect" in notice
