"""`vllm serve`, from the `model.json` of Triton's vLLM backend."""

from collections.abc import Iterator
from pathlib import Path
from typing import Final

from shoal.config.model import Config
from shoal.errors import ConfigError, ShoalError, quote
from shoal.workers.backends.interface import Context
from shoal.workers.backends.llm.engines import model_json
from shoal.workers.backends.llm.engines.interface import EngineTraits, with_continuous_usage
from shoal.workers.backends.llm.process.connection import Json, private_socket
from shoal.workers.backends.llm.process.program import EngineLaunch, EngineProgram

_SERVED_NAME: Final = "shoal-base-model"
_RESERVED: Final = ("host", "port", "uds", "api_key", "ssl_keyfile", "ssl_certfile", "headless")
# These options are not passed on. Clients use Shoal's name for the model, and `vllm serve` logs no
# requests unless it is asked to.
_DROPPED: Final = ("served_model_name", "disable_log_requests")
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


class VllmEngine:
    """vLLM, which listens on a Unix socket and checks an API key."""

    traits = EngineTraits(
        program="vllm",
        install_command="pip install vllm",
        completion_fields=_SAMPLING,
        chat_fields=_SAMPLING
        | {
            "parallel_tool_calls",
            "reasoning_effort",
            "tool_choice",
            "tools",
            "top_logprobs",
        },
    )

    def __init__(self, context: Context, config: Config) -> None:
        reader = model_json.option_reader(context, config)
        options = model_json.read_options(context, config, _RESERVED)
        self._model = model_json.take_model(options, context, reader)
        # The token goes in a variable, because any user can read a command line.
        token = options.pop("hf_token", None)
        self._variables = {"HF_TOKEN": token} if isinstance(token, str) else {}
        self._options = model_json.with_ranks(options, _SIZES, context.instance, config)
        self._adapters = _adapters(context, options)
        reader.parameter("ENABLE_VLLM_HEALTH_CHECK", str)  # The worker always checks its health.
        model_json.warn_of_other_parameters(reader)

    def launch(self, program: EngineProgram, folder: Path) -> EngineLaunch:
        address = private_socket(folder)
        arguments = ["serve", self._model, *_flags(self._options)]
        if self._adapters:
            arguments += ["--lora-modules", *map("=".join, self._adapters.items())]
        arguments += [f"--uds={address.path}", f"--served-model-name={_SERVED_NAME}"]
        return EngineLaunch(arguments, address, self._variables | {"VLLM_API_KEY": address.key})

    def translate(self, request: Json) -> Json:
        request = dict(request)
        adapter = request.pop("lora_name", None)
        if adapter is not None and adapter not in self._adapters:
            known = ", ".join(map(repr, self._adapters)) or "none"
            raise ShoalError(f"there is no LoRA called {quote(adapter)}; the model has {known}")
        return with_continuous_usage(request, adapter or _SERVED_NAME)


def _adapters(context: Context, options: Json) -> dict[str, str]:
    """Return the path of each LoRA adapter by its name, from Triton's multi_lora.json."""
    if not model_json.as_flag(options.get("enable_lora")):
        return {}
    paths = model_json.read_object(context, "multi_lora.json")
    if paths is None or not all(isinstance(path, str) for path in paths.values()):
        message = f"enable_lora needs the adapters in {context.version}/multi_lora.json"
        raise ConfigError(message, hint='write them as {"NAME": "PATH"}')
    return {name: model_json.resolve_path(path, context) for name, path in paths.items()}


def _flags(options: Json) -> Iterator[str]:
    for key, value in options.items():
        name, switch = key.replace("_", "-"), model_json.as_flag(value)
        # `disable_log_stats` has no --no- form.
        if key in _DROPPED or (key == "disable_log_stats" and not switch):
            continue
        if switch is not None:
            yield f"--{name}" if switch else f"--no-{name}"
        elif isinstance(value, list):
            yield from (f"--{name}", *map(model_json.as_text, value)) if value else ()
        else:
            yield f"--{name}={model_json.as_text(value)}"
