"""`transformers serve --continuous-batching`, which also runs on a CPU."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from shoal.config.model import Config
from shoal.errors import ShoalError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.llm.engines import model_json
from shoal.workers.backends.llm.engines.checkpoint import (
    find_checkpoint,
    link_with_sampling,
    template_mentions,
)
from shoal.workers.backends.llm.engines.interface import EngineTraits
from shoal.workers.backends.llm.process.connection import LOOPBACK, Json, private_socket_behind_port
from shoal.workers.backends.llm.process.program import EngineLaunch, EngineProgram
from shoal.workers.backends.options import boolean, parse_option

_RESERVED: Final = ("host", "port", "continuous_batching", "enable_cors", "api_server_count")
_PASSED_THROUGH: Final = ("prompt", "messages", "tools", "max_tokens", "seed")
_DEFAULT_COMPLETION_TOKENS: Final = 16  # The default of OpenAI, and of the other engines.
# Below this temperature the scores overflow, which fails the engine's whole batch.
_MIN_TEMPERATURE: Final = 1e-5
_EVERY_TOKEN: Final = 2**31 - 1
# A block holds 256 tokens. With no limit, the cache takes most of the free memory.
_CPU_CACHE_BLOCKS: Final = 64


class TransformersEngine:
    """The server of transformers, which ignores penalties, biases and stop strings in this mode."""

    traits = EngineTraits(
        program="transformers",
        install_command="pip install '/path/to/shoal[llm]'",
        completion_fields=frozenset(),
        chat_fields=frozenset({"tools"}),
        takes_media=False,
        applies_stops=False,
        streams_partial_tool_calls=False,
        names_semaphores=True,
    )

    def __init__(self, context: Context, config: Config) -> None:
        reader = model_json.option_reader(context, config)
        options = model_json.read_options(context, config, _RESERVED)
        self._model = model_json.take_model(options, context, reader)
        self._revision = str(options.pop("revision", ""))
        sampling = model_json.as_text(options.pop("sampling", True))
        self._sampling = parse_option("'sampling' in model.json", sampling, boolean) is not False
        self._defaults: Json = {}
        self._knows_tools = self._knows_developers = False
        self._options: Json = {"device": "auto"}
        if not context.instance.devices:
            self._options = {"device": "cpu", "dtype": "float32"}
            if "cb_max_memory_percent" not in options:
                self._options["cb_num_blocks"] = _CPU_CACHE_BLOCKS
        self._options |= options
        model_json.warn_of_other_parameters(reader)

    def launch(self, program: EngineProgram, folder: Path) -> EngineLaunch:
        checkpoint, linked = find_checkpoint(self._model, self._revision, program), folder / "model"
        self._defaults = link_with_sampling(checkpoint, linked, self._sampling)
        self._knows_tools = template_mentions(checkpoint, b"tools")
        self._knows_developers = template_mentions(checkpoint, b"developer")
        address = private_socket_behind_port(folder)
        arguments = ["serve", str(linked), "--continuous-batching", *_flags(self._options)]
        arguments += [f"--host={LOOPBACK}", f"--port={address.port}"]
        # The worker unlinks the engine's semaphores. Python's warnings that they have gone would
        # bury the cause of a crash.
        filters = os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"
        return EngineLaunch(arguments, address, {"PYTHONWARNINGS": ",".join(filter(None, filters))})

    def translate(self, request: Json) -> Json:
        body: Json = {key: request[key] for key in _PASSED_THROUGH if key in request}
        if "tools" in request and not self._knows_tools:
            raise ShoalError("this model's chat template has no place for tools; leave them out")
        # "developer" is OpenAI's newer name for the role "system".
        if "messages" in request and not self._knows_developers:
            body["messages"] = [
                message | {"role": "system"} if message["role"] == "developer" else message
                for message in request["messages"]
            ]
        if "prompt" in request:
            if not isinstance(request["prompt"], str):
                raise ShoalError("this model's engine takes one prompt at a time, as a string")
            if not request["prompt"]:
                raise ShoalError("this model's engine needs a prompt of text that is not empty")
            body.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
        body["generation_config"] = json.dumps(self._generation_config(request))
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    def _generation_config(self, request: Json) -> Json:
        """Return the sampling settings for a request: its own, over the model's defaults."""
        asked = {key: request[key] for key in ("temperature", "top_k", "top_p") if key in request}
        settings = self._defaults | asked
        narrows = asked.get("top_p", 1) < 1 or asked.get("top_k", 0) > 0
        samples = settings["do_sample"] or "temperature" in asked or narrows
        greedy = settings["temperature"] < _MIN_TEMPERATURE or settings["top_k"] == 1
        if greedy or not samples or not settings["top_p"]:
            return {"do_sample": False}
        if not self._sampling:
            message = 'this model only decodes greedily ("sampling": false in its model.json)'
            raise ShoalError(f"{message}; use temperature 0")
        top_k = settings["top_k"] if 0 < settings["top_k"] < _EVERY_TOKEN else _EVERY_TOKEN
        return settings | {"do_sample": True, "top_k": top_k}


def _flags(options: Json) -> Iterator[str]:
    for key, value in options.items():
        name = key.replace("_", "-")
        if (switch := model_json.as_flag(value)) is None:
            yield f"--{name}={model_json.as_text(value)}"
        else:
            yield f"--{name}" if switch else f"--no-{name}"
