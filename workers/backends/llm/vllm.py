"""`vllm serve`, from the `model.json` of Triton's vLLM backend."""

from collections.abc import Iterator
from pathlib import Path
from typing import Final

from shoal.config.model import Config
from shoal.errors import ConfigError, ShoalError, quote
from shoal.workers.backends.interface import Context
from shoal.workers.backends.llm import model_json
from shoal.workers.backends.llm.connection import private_socket
from shoal.workers.backends.llm.description import Engine, Json, Launch, counted_as_it_goes
from shoal.workers.backends.llm.parallelism import with_ranks
from shoal.workers.backends.llm.program import Program

_SERVED_NAME: Final = "shoal-base-model"
_RESERVED: Final = ("host", "port", "uds", "api_key", "ssl_keyfile", "ssl_certfile", "headless")
# Clients go by Shoal's name for the model, and `vllm serve` now logs no requests unless asked.
_MOOT: Final = ("served_model_name", "disable_log_requests")
_SIZES: Final = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_SAMPLING: Final = frozenset(
    {
        "allowed_token_ids",
        "bad_words",
        "echo",
        "frequency_penalty",
        "ignore_eos",
        "include_stop_str_in_output",
        "logit_bias",
        "logprobs",
        "lora_name",
        "min_p",
        "min_tokens",
        "n",
        "presence_penalty",
        "repetition_penalty",
        "response_format",
        "skip_special_tokens",
        "spaces_between_special_tokens",
        "stop_token_ids",
        "structured_outputs",
        "truncate_prompt_tokens",
    }
)


class Vllm(Engine):
    program = "vllm"
    installation = "pip install vllm"
    completion_fields = _SAMPLING
    chat_fields = _SAMPLING | {
        "parallel_tool_calls",
        "reasoning_effort",
        "tool_choice",
        "tools",
        "top_logprobs",
    }

    def __init__(self, context: Context, config: Config) -> None:
        options = model_json.read_options(context, config, _RESERVED)
        self._model = model_json.take_model(options, context, config)
        token = options.pop("hf_token", None)  # Anyone can read a command line.
        self._variables = {"HF_TOKEN": token} if isinstance(token, str) else {}
        self._options = with_ranks(options, _SIZES, context.instance, config)
        self._adapters = _adapters(context, options)
        model_json.warn_of_other_parameters(config, ("ENABLE_VLLM_HEALTH_CHECK",))

    def launch(self, program: Program, folder: Path) -> Launch:
        address = private_socket(folder)
        arguments = ["serve", self._model, *_flags(self._options)]
        if self._adapters:
            arguments += ["--lora-modules", *map("=".join, self._adapters.items())]
        arguments += [f"--uds={address.path}", f"--served-model-name={_SERVED_NAME}"]
        return Launch(arguments, address, self._variables | {"VLLM_API_KEY": address.key})

    def translate(self, request: Json) -> Json:
        request = dict(request)
        adapter = request.pop("lora_name", None)
        if adapter is not None and adapter not in self._adapters:
            known = ", ".join(map(repr, self._adapters)) or "none"
            raise ShoalError(f"there is no LoRA called {quote(adapter)}; the model has {known}")
        return counted_as_it_goes(request, adapter or _SERVED_NAME)


def _adapters(context: Context, options: Json) -> dict[str, str]:
    if not model_json.as_switch(options.get("enable_lora")):
        return {}
    paths = model_json.read_object(context, "multi_lora.json")
    if paths is None or not all(isinstance(path, str) for path in paths.values()):
        message = f"enable_lora needs the adapters in {context.version}/multi_lora.json"
        raise ConfigError(message, hint='write them as {"NAME": "PATH"}')
    return {name: model_json.located(path, context) for name, path in paths.items()}


def _flags(options: Json) -> Iterator[str]:
    for key, value in options.items():
        name, switch = key.replace("_", "-"), model_json.as_switch(value)
        if key in _MOOT or (key == "disable_log_stats" and not switch):  # It has no --no- form.
            continue
        if switch is not None:
            yield f"--{name}" if switch else f"--no-{name}"
        elif isinstance(value, list):
            yield from (f"--{name}", *map(model_json.as_text, value)) if value else ()
        else:
            yield f"--{name}={model_json.as_text(value)}"
