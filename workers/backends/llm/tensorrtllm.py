"""`trtllm-serve`, from `model.json` and the parameters of Triton's TensorRT-LLM backend."""

from collections.abc import Iterator
from pathlib import Path
from typing import Final

from shoal.config.model import Config
from shoal.errors import ConfigError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.llm import model_json
from shoal.workers.backends.llm.connection import LOOPBACK, private_socket_behind_port
from shoal.workers.backends.llm.description import Engine, Json, Launch, counted_as_it_goes
from shoal.workers.backends.llm.parallelism import with_ranks
from shoal.workers.backends.llm.program import Program

_RESERVED: Final = ("host", "port", "grpc", "telemetry", "num_serve_frontends")
_SIZES: Final = ("tp_size", "pp_size", "cp_size")
_SHORT_NAMES: Final = {
    "tensor_parallel_size": "tp_size",
    "pipeline_parallel_size": "pp_size",
    "context_parallel_size": "cp_size",
}
_OPTIONS_BY_PARAMETER: Final = {
    "tokenizer_dir": "tokenizer",
    "max_beam_width": "max_beam_width",
    "kv_cache_free_gpu_mem_fraction": "kv_cache_free_gpu_memory_fraction",
}
_PATHS: Final = ("tokenizer", "extra_llm_api_options", "config", "chat_template")
# Parameters that would change the answers or the placement, and what takes their place.
_REFUSED: Final = {
    "gpu_device_ids": "list the GPUs in the instance group's 'gpus'",
    "decoding_mode": "set it in a file that model.json names in extra_llm_api_options",
    "encoder_model_path": "trtllm-serve runs one decoder model; remove it",
}
_SAMPLING: Final = frozenset(
    {
        "frequency_penalty",
        "ignore_eos",
        "include_stop_str_in_output",
        "length_penalty",
        "min_p",
        "min_tokens",
        "n",
        "presence_penalty",
        "repetition_penalty",
        "response_format",
        "skip_special_tokens",
        "stop_token_ids",
    }
)


class TensorRtLlm(Engine):
    program = "trtllm-serve"
    installation = "pip install tensorrt-llm"
    completion_fields = _SAMPLING
    chat_fields = _SAMPLING | {"logprobs", "tool_choice", "tools"}

    def __init__(self, context: Context, config: Config) -> None:
        for key, hint in _REFUSED.items():
            if model_json.parameter(config, key):
                raise ConfigError(f"trtllm-serve does not take {key}", ("parameters", key), hint)
        written = model_json.read_options(context, config, _RESERVED)
        self._model = model_json.take_model(written, context, config)
        options: Json = {
            option: value
            for key, option in _OPTIONS_BY_PARAMETER.items()
            if (value := model_json.parameter(config, key))
        }
        if any(Path(self._model).glob("rank*.engine")):  # The default takes only checkpoints.
            options["backend"] = "tensorrt"
        options |= {_SHORT_NAMES.get(key, key): value for key, value in written.items()}
        for key in options.keys() & _PATHS:
            options[key] = model_json.located(str(options[key]), context)
        self._options = with_ranks(options, _SIZES, context.instance, config)
        model_json.warn_of_other_parameters(config, _OPTIONS_BY_PARAMETER)

    def launch(self, program: Program, folder: Path) -> Launch:
        address = private_socket_behind_port(folder)
        where = [f"--host={LOOPBACK}", f"--port={address.port}"]
        return Launch(["serve", self._model, *_flags(self._options), *where], address)

    def translate(self, request: Json) -> Json:
        if request.get("top_k") == -1:
            request = request | {"top_k": 0}
        return counted_as_it_goes(request, self._model)


def _flags(options: Json) -> Iterator[str]:
    for key, value in options.items():
        if (switch := model_json.as_switch(value)) is None:
            values = value if isinstance(value, list) else [value]
            yield from (f"--{key}={model_json.as_text(one)}" for one in values)
        elif switch:
            yield f"--{key}"
