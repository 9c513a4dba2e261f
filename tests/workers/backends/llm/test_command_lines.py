"""From a model's files to its engine's command line, and what `shoal check` says of them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.cli.main import run_command
from shoal.config.placement.assign import Neighbours, place
from shoal.config.repository.source import read_source
from shoal.errors import ShoalError
from shoal.workers.backends import Context, backend_for
from shoal.workers.backends.llm.process.program import EngineProgram
from shoal.workers.backends.llm.requests.engine_request import StopStrings
from tests.support.configs import parameter
from tests.support.gpu.inventories import gpu, group, machine
from tests.support.llm_engines import FakeEngines

FOUR_GPUS = machine([gpu(index) for index in range(4)])


@pytest.fixture
def engines(tmp_path):
    return FakeEngines(tmp_path)


def placed(model, on=FOUR_GPUS, **flags):
    return place(read_source(model.name, model, shown_as=model, **flags), *on, Neighbours())


def launched(model, folder, on=FOUR_GPUS, program=None):
    source = placed(model, on)
    context = Context(model.name, 1, model, source.instances[0], cores=1)
    engine = backend_for(source).read_engine(context, source.config)
    return engine, engine.launch(program, folder)


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("e")  # A socket's path must be short.


def test_vllm_takes_tritons_model_json(engines, folder):
    options = {
        "disable_log_requests": True,
        "disable_log_stats": False,
        "gpu_memory_utilization": 0.5,
        "enforce_eager": "true",
        "enable_prefix_caching": False,
        "hf_overrides": {"a": 1},
        "hf_token": "secret",
        "enable_lora": True,
    }
    model = engines.add("m", config=group("kind: KIND_GPU gpus: [0, 1, 2, 3]"), **options)
    (model / "1/multi_lora.json").write_text('\ufeff{\r\n\t"doll": "/loras/doll"\r\n}')
    engine, launch = launched(model, folder)
    assert launch.arguments == [
        *("serve", "org/m", "--gpu-memory-utilization=0.5", "--enforce-eager"),
        *("--no-enable-prefix-caching", '--hf-overrides={"a": 1}', "--enable-lora"),
        *("--tensor-parallel-size=4", "--lora-modules", "doll=/loras/doll"),
        *(f"--uds={folder}/socket", "--served-model-name=shoal-base-model"),
    ]
    assert launch.variables == {"HF_TOKEN": "secret", "VLLM_API_KEY": launch.address.key}
    assert engine.translate({"prompt": "x", "lora_name": "doll"})["model"] == "doll"


def test_trtllm_serve_takes_the_parameters_of_tritons_template(engines, folder):
    parameters = {
        "gpt_model_path": "1",
        "tokenizer_dir": "/tokenizer",
        "kv_cache_free_gpu_mem_fraction": "0.5",
        "gpu_device_ids": "${gpu_device_ids}",
    }
    config = "".join(parameter(*one) for one in parameters.items()) + group("kind: KIND_CPU")
    model = engines.write("m", f'backend: "tensorrtllm" {config}', {"rank0.engine": ""})
    _, launch = launched(model, folder)
    assert launch.arguments == [
        *("serve", f"{model}/1", "--tokenizer=/tokenizer"),
        *("--kv_cache_free_gpu_memory_fraction=0.5", "--backend=tensorrt"),
        *("--host=127.0.0.1", f"--port={launch.address.port}"),
    ]
    assert len(placed(model).instances[0].devices) == 4


def test_transformers_is_given_a_folder_that_lets_requests_sample(engines, folder):
    model = engines.add("m", "transformers", max_model_len=512)
    (model / "1/generation_config.json").write_text('{"eos_token_id": 2, "top_k": 7}')
    engine, launch = launched(model, folder, machine([]))
    assert launch.arguments == [
        *("serve", f"{folder}/model", "--continuous-batching", "--device=cpu", "--dtype=float32"),
        *("--cb-num-blocks=64", "--max-model-len=512"),
        *("--host=127.0.0.1", f"--port={launch.address.port}"),
    ]
    assert (folder / "model/config.json").resolve() == model / "1/config.json"
    written = json.loads((folder / "model/generation_config.json").read_text())
    assert (written["eos_token_id"], written["do_sample"]) == (2, True)

    def sampling(**fields):
        return json.loads(engine.translate({"prompt": "x", **fields})["generation_config"])

    assert sampling() == sampling(temperature=1e-30) == {"do_sample": False}
    assert sampling(temperature=0.7, top_k=5).items() >= {"do_sample": True, "top_k": 5}.items()


def test_transformers_downloads_a_hubs_model_and_may_be_kept_greedy(engines, folder):
    cached = engines.write("cache", "", {"config.json": "{}", "model.safetensors": ""}) / "1"
    hf = engines.environment / "bin/hf"
    hf.write_text(f'#!/bin/sh\necho "$@" > {folder}/asked\necho {cached}')
    hf.chmod(0o755)
    model = engines.add("m", "transformers", model="org/m@v2", sampling=False)
    engine, _ = launched(model, folder, program=EngineProgram(hf.with_name("transformers"), {}))
    assert (folder / "asked").read_text().startswith("download org/m --revision=v2 ")
    assert (folder / "model/model.safetensors").exists()
    with pytest.raises(ShoalError, match="only decodes greedily"):
        engine.translate({"prompt": "x", "temperature": 1})


@pytest.mark.parametrize(
    ("written", "gpus"),
    [
        ("kind: KIND_GPU gpus: [0, 1, 2, 3]", [4]),
        ("gpus: [2, 3] count: 2", [2, 2]),
        ("kind: KIND_MODEL", [4]),
        ("kind: KIND_GPU", [1, 1, 1, 1]),
        ("kind: KIND_CPU", [0]),
    ],
)
def test_the_gpus_of_each_instance(engines, written, gpus):
    source = placed(engines.add("m", config=group(written)))
    assert [len(instance.devices) for instance in source.instances] == gpus


def test_more_ranks_than_gpus_are_refused(engines, folder):
    model = engines.add("m", config=group("kind: KIND_GPU"), tensor_parallel_size=2)
    with pytest.raises(ShoalError, match="asks for 2 GPUs, and the instance has 1"):
        launched(model, folder)


def test_a_python_backend_of_the_same_name_comes_first(engines, tmp_path):
    (tmp_path / "backends/vllm").mkdir(parents=True)
    (tmp_path / "backends/vllm/model.py").touch()
    model = engines.add("m", config=group("kind: KIND_GPU gpus: [0, 1]"))
    source = placed(model, backend_directory=str(tmp_path / "backends"))
    assert backend_for(source).__name__ == "PythonBackend"
    assert (len(source.instances), source.environment) == (2, str(engines.environment))


@pytest.mark.parametrize(
    ("backend", "config", "model_json", "expected"),
    [
        ("vllm", group("kind: KIND_MODEL"), '{"model": "org/m"}', "ok: "),
        ("vllm", "", "{}", "no model is named"),
        ("vllm", "", '{"model": "a",}', "1/model.json is not JSON"),
        ("vllm", "", '{"model": "--help"}', "is not a model's name or path"),
        ("vllm", "", '{"model": "a", "host": "0.0.0.0"}', "the server's to decide"),
        ("vllm", parameter("gpt_model_path", "b"), '{"model": "a"}', "both model.json and"),
        ("tensorrtllm", parameter("gpu_device_ids", "0,1"), '{"model": "a"}', "'gpus'"),
        (
            "tensorrtllm",
            'input { name: "input_ids" data_type: TYPE_INT32 dims: [-1] }',
            '{"model": "a"}',
            "takes text and gives text",
        ),
        (
            "transformers",
            'input { name: "stream" data_type: TYPE_INT32 dims: [1] }',
            '{"model": "a"}',
            "TYPE_BOOL",
        ),
    ],
)
def test_shoal_check(engines, capsys, backend, config, model_json, expected):
    model = engines.write("m", f'backend: "{backend}"\n{config}', {"model.json": model_json})
    assert run_command(["check", str(model)]) == (expected != "ok: ")
    assert expected in capsys.readouterr().out


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1), max_size=3))
def test_stop_strings_are_found_however_the_text_is_cut(pieces, strings):
    stops, passed, whole = StopStrings(strings), "", "".join(pieces)
    for index, piece in enumerate([*pieces, ""]):
        if not stops.found:
            passed += stops.feed(piece, last=index == len(pieces))
    assert passed == StopStrings(strings).feed(whole, last=True)
    assert stops.found == any(one in whole for one in strings)
    assert not any(one in passed for one in strings)
