"""What `--cache-config` says, and which models' `response_cache` can be honoured."""

import re
from collections.abc import Iterator

from shoal.config.model import Config
from shoal.config.server.options import Kind, size
from shoal.errors import ConfigError, ShoalError

CACHE_SIZE = "local,size="  # Starts the only `--cache-config` that has an effect.


def is_cached(config: Config) -> bool:
    return _asks(config) and not _obstacle(config)


def cache_doubts(config: Config) -> Iterator[ConfigError]:
    if _asks(config) and (subject := _obstacle(config)):
        message = f"the responses of {subject} cannot be cached"
        yield ConfigError(message, ("response_cache", "enable"), "every request runs the model")


def _asks(config: Config) -> bool:
    return bool(config.get("response_cache", {}).get("enable"))


def _obstacle(config: Config) -> str:
    if "sequence_batching" in config:
        return "a model with sequence_batching"
    decoupled = config.get("model_transaction_policy", {}).get("decoupled")
    return "a decoupled model" if decoupled else ""


def _read_setting(text: str) -> str:
    if not (match := re.fullmatch(r"([^,]+,[^=]+=)(.+)", text, re.DOTALL)):
        raise ShoalError("expected CACHE,KEY=VALUE, such as local,size=64MiB")
    if match[1] != CACHE_SIZE:
        return f"{match[1]}..."  # Nothing reads the value, and it may be a password.
    try:
        return f"{CACHE_SIZE}{size().read(match[2])}"
    except ShoalError:
        # Triton reads the leading digits, as of 1048576.0, and does not start if they are few.
        if digits := re.match(r"\s*\+?([0-9]{4,18})(?![0-9])", match[2]):
            return f"{CACHE_SIZE}{digits[1]}"
        raise


CACHE_SETTING = Kind("CACHE,KEY=VALUE", _read_setting, is_text=True)
