"""The `response_cache` section: whether a model asks for the cache, and whether it can use it."""

from collections.abc import Iterator

from shoal.config.model import Config
from shoal.errors import ConfigError


def is_cached(config: Config) -> bool:
    return _enables_cache(config) and _uncacheable_kind(config) is None


def cache_warnings(config: Config) -> Iterator[ConfigError]:
    kind = _uncacheable_kind(config)
    if _enables_cache(config) and kind is not None:
        message = f"the responses of {kind} cannot be cached"
        yield ConfigError(message, ("response_cache", "enable"), "every request runs the model")


def _enables_cache(config: Config) -> bool:
    return bool(config.get("response_cache", {}).get("enable"))


def _uncacheable_kind(config: Config) -> str | None:
    """Describe the model if it is of a kind whose responses cannot be cached."""
    if "sequence_batching" in config:
        return "a model with sequence_batching"
    decoupled = config.get("model_transaction_policy", {}).get("decoupled")
    return "a decoupled model" if decoupled else None
