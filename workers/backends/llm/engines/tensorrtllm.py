"""`trtllm-serve`, from `model.json` and the parameters of Triton's TensorRT-LLM backend."""

from collections.abc import Iterator
from pathlib import Path
from typing import Final

from shoal.config.model import Config
from shoal.errors import ConfigError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.llm.engines import model_json
from shoal.workers.backends.llm.engines.interface import EngineTraits, with_continuous_usage
from shoal.workers.backends.llm.process.connection import LOOPBACK, Json, private_socket_behind_port
from shoal.workers.backends.llm.process.program import EngineLaunch, EngineProgram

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
# These parameters of Triton's would change the answers or the placement, so they cannot just be
# ignored. Each has the hint for its error.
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


class TensorRtLlmEngine:
    """TensorRT-LLM, whose server takes only a TCP port: see `private_socket_behind_port`."""

    traits = EngineTraits(
        program="trtllm-serve",
        install_command="pip install tensorrt-llm",
        completion_fields=_SAMPLING,
        chat_fields=_SAMPLING | {"logprobs", "tool_choice", "tools"},
    )

    def __init__(self, context: Context, config: Config) -> None:
        reader = model_json.option_reader(context, config)
        for key, hint in _REFUSED.items():
            if reader.parameter(key, str):
                raise ConfigError(f"trtllm-serve does not take {key}", ("parameters", key), hint)
        written = model_json.read_options(context, config, _RESERVED)
        self._model = model_json.take_model(written, context, reader)
        options: Json = {
            option: value
            for key, option in _OPTIONS_BY_PARAMETER.items()
            if (value := reader.parameter(key, str))
        }
        # The default backend loads only checkpoints, not engines that were built beforehand.
        if any(Path(self._model).glob("rank*.engine")):
            options["backend"] = "tensorrt"
        options |= {_SHORT_NAMES.get(key, key): value for key, value in written.items()}
        for key in options.keys() & _PATHS:
            options[key] = model_json.resolve_path(str(options[key]), context)
        self._options = model_json.with_ranks(options, _SIZES, context.instance, config)
        model_json.warn_of_other_parameters(reader)

    def launch(self, program: EngineProgram, folder: Path) -> EngineLaunch:
        address = private_socket_behind_port(folder)
        where = [f"--host={LOOPBACK}", f"--port={address.port}"]
        return EngineLaunch(["serve", self._model, *_flags(self._options), *where], address)

    def translate(self, request: Json) -> Json:
        if request.get("top_k") == -1:
            request = request | {"top_k": 0}
        return with_continuous_usage(request, self._model)


def _flags(options: Json) -> Iterator[str]:
    for key, value in options.items():
        if (switch := model_json.as_flag(value)) is None:
            values = value if isinstance(value, list) else [value]
            yield from (f"--{key}={model_json.as_text(one)}" for one in values)
        elif switch:
            yield f"--{key}"
