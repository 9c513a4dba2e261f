"""Turns flags, variables and a TOML file into `Settings`, and checks them against each other."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from shoal.config.server.flag_sources import (
    SettingMention,
    from_arguments,
    from_environment,
    from_file,
)
from shoal.config.server.flag_values import CACHE_SIZE
from shoal.config.server.metrics import metrics_config_notices
from shoal.config.server.options import SWITCH, Option, Repeat, absolute, path
from shoal.config.server.restrictions import GRPC, HTTP, parse_restrictions
from shoal.config.server.settings import Settings
from shoal.config.server.tls import check_grpc_tls_flags, check_tls_flags
from shoal.config.server.tracing import trace_notices
from shoal.config.server.triton_flags import PYTHON_STUB_KEYS, UNSUPPORTED
from shoal.errors import Code, ShoalError

# Each of these is keyed by the flag's name, without the leading dashes.
SETTINGS: dict[str, Option] = {
    field.replace("_", "-"): hint.__metadata__[0]
    for field, hint in get_type_hints(Settings, include_extras=True).items()
    if field in Settings.__struct_fields__
}
_ALIASES = {option.alias: name for name, option in SETTINGS.items() if option.alias}
_FILE_OPTIONS = {
    **SETTINGS,
    **{alias: SETTINGS[name] for alias, name in _ALIASES.items()},
    **{
        name: Option(kind, group.reason, Repeat.LIST if kind.is_text else Repeat.LAST_WINS)
        for group in UNSUPPORTED
        for name, kind in group.kinds.items()
    },
}
OPTIONS = _FILE_OPTIONS | {"config": Option(path("FILE"), "Read settings from a TOML file.")}


@dataclass(frozen=True)
class _GivenValue:
    """A checked value, and where it came from."""

    value: Any
    origin: str


def read_settings(argv: Sequence[str], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The settings, and a line to log for everything that was accepted but has no effect.

    A flag beats a variable, which beats the file. `argv` holds the flags only, and `--help` is the
    caller's to answer. Raises `ShoalError`.
    """
    variables, notices = from_environment(environ, OPTIONS)
    mentions = _by_name(variables) | _by_name(from_arguments(argv, OPTIONS))
    if "config" in mentions and (file := _resolve("config", mentions.pop("config")).value):
        mentions = _by_name(from_file(Path(file), _FILE_OPTIONS)) | mentions

    given = {name: _resolve(name, group) for name, group in mentions.items()}
    settings = Settings(
        **{name.replace("-", "_"): given[name].value for name in given.keys() & SETTINGS}
    )
    # gRPC is off by default when HTTP is guarded, but giving any gRPC flag asks for it.
    if settings.guards_http() and "allow-grpc" not in given and any("grpc" in n for n in given):
        settings = msgspec.structs.replace(settings, allow_grpc=True)
    # An operator who limits the size of requests does not expect gRPC to be exempt.
    if "http-max-input-size" in given and "grpc-max-input-size" not in given:
        limit_bytes = settings.http_max_input_size
        settings = msgspec.structs.replace(settings, grpc_max_input_size=limit_bytes)
    _refuse_unsupported(given)
    _check_model_control(settings, given)
    _check_ports(settings, given)
    _check_access(settings, given)
    return settings, [*notices, *_notices(settings, given), *trace_notices(settings, environ)]


def _by_name(mentions: Iterable[SettingMention]) -> dict[str, list[SettingMention]]:
    grouped: dict[str, list[SettingMention]] = {}
    for mention in mentions:
        grouped.setdefault(_ALIASES.get(mention.spelling, mention.spelling), []).append(mention)
    return grouped


def _resolve(name: str, mentions: Sequence[SettingMention]) -> _GivenValue:
    """Parse every mention of one setting in one source, and combine them into one value."""
    option = OPTIONS[name]
    values = [_read(text, option, mention) for mention in mentions for text in mention.texts]
    origin = mentions[-1].origin
    if option.repeat is Repeat.LIST:
        return _GivenValue(tuple(values), origin)
    if option.repeat is Repeat.SET:
        return _GivenValue(tuple(dict.fromkeys(values)), origin)
    if option.kind is SWITCH:
        # As in Triton, a switch that is on stays on, whatever its alias says and in either order.
        latest = {mention.spelling: value for mention, value in zip(mentions, values, strict=True)}
        return _GivenValue(any(latest.values()), origin)
    return _GivenValue(values[-1], origin)


def _read(text: str, option: Option, mention: SettingMention) -> object:
    try:
        # Bytes that are not UTF-8 reach Python as surrogates, which no child could be sent.
        if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in text):
            raise ShoalError("expected UTF-8 text without NUL characters")
        value = option.kind.read(text)
        if option.kind.anchor:
            return option.kind.anchor(text, mention.folder)
        return absolute(text, mention.folder) if option.kind.is_path and text else value
    except ShoalError as error:
        raise ShoalError(f"{mention.origin}: {error.message}") from None


def _refuse_unsupported(given: Mapping[str, _GivenValue]) -> None:
    for group in UNSUPPORTED:
        for name in group.kinds:
            if group.refused and name in given and given[name].value:
                raise ShoalError(f"{given[name].origin}: {group.reason}", Code.UNSUPPORTED)


def _check_model_control(settings: Settings, given: Mapping[str, _GivenValue]) -> None:
    if settings.load_model and settings.model_control_mode != "explicit":
        raise ShoalError(
            f"{given['load-model'].origin}: in mode {settings.model_control_mode} every model is "
            "loaded; to choose among them, add --model-control-mode=explicit"
        )
    if "*" in settings.load_model and len(settings.load_model) > 1:
        raise ShoalError(
            f"{given['load-model'].origin}: * means every model; give it alone, or only names"
        )
    if settings.model_control_mode == "poll" and not settings.repository_poll_secs:
        raise ShoalError(
            f"{given['repository-poll-secs'].origin}: polling needs an interval above 0; "
            "to turn it off, use --model-control-mode=none"
        )


def _check_ports(settings: Settings, given: Mapping[str, _GivenValue]) -> None:
    taken = {
        "http": settings.allow_http and settings.http_port,
        "metrics": settings.allow_metrics and settings.metrics_port,
    }
    for service, port in taken.items():
        if settings.agent_port and settings.agent_port == port:
            origin = given["agent-port"].origin
            raise ShoalError(f"{origin}: --{service}-port is {port} too; change one of them")
    if settings.serves_grpc() and settings.grpc_port:
        for service, port in (taken | {"agent": settings.agent_port}).items():
            if settings.grpc_port == port:
                origin = given["grpc-port"].origin
                raise ShoalError(f"{origin}: --{service}-port is {port} too; change one of them")
    both_listen = settings.allow_http and settings.allow_metrics
    if both_listen and settings.http_port == settings.metrics_port != 0:
        http, metrics = (
            given[name].origin if name in given else f"the default of --{name}"
            for name in ("http-port", "metrics-port")
        )
        raise ShoalError(
            f"HTTP ({http}) and metrics ({metrics}) would share port {settings.http_port}; "
            "change one, or add --allow-metrics=false"
        )


def _check_access(settings: Settings, given: Mapping[str, _GivenValue]) -> None:
    check_tls_flags(settings, given)
    if settings.serves_grpc():
        check_grpc_tls_flags(settings, given)
    restrictions = {HTTP: settings.http_restricted_api, GRPC: settings.grpc_restricted_protocol}
    for protocol, texts in restrictions.items():
        try:
            parse_restrictions(texts, protocol)
        except ShoalError as error:
            raise ShoalError(f"{given[protocol.flag[2:]].origin}: {error.message}") from None


def _notices(settings: Settings, given: Mapping[str, _GivenValue]) -> Iterator[str]:
    """Yield a line for each setting that was given but has no effect."""
    if "repository-poll-secs" in given and settings.model_control_mode != "poll":
        origin = given["repository-poll-secs"].origin
        yield f"{origin} has no effect: it needs --model-control-mode=poll"
    if settings.agent_address and not settings.agent_port:
        yield f"{given['agent-address'].origin} has no effect: it needs --agent-port"
    if settings.rate_limit_resource and settings.rate_limit == "off":
        origin = given["rate-limit-resource"].origin
        yield f"{origin} has no effect: it needs --rate-limit=execution_count"
    if not all(entry.startswith(CACHE_SIZE) for entry in settings.cache_config):
        origin = given["cache-config"].origin
        if settings.cache_bytes():
            yield f"{origin} has no effect beyond {CACHE_SIZE}SIZE: Shoal has no other cache or key"
        else:
            yield f"{origin} has no effect: nothing is cached without {CACHE_SIZE}SIZE"
    for key in filter(settings.backend_settings("python").__contains__, PYTHON_STUB_KEYS):
        origin = given["backend-config"].origin
        yield f"{origin}: {key} has no effect: Python models use the workers and --shm-budget"
    if settings.metrics_config:
        yield from metrics_config_notices(settings.metrics_config, given["metrics-config"].origin)
    for group in UNSUPPORTED:
        origins = [given[name].origin for name in group.kinds if name in given]
        if group.one_notice and len(origins) > 1:
            yield f"{' and '.join(origins)} have no effect: {group.reason}"
        elif not group.refused:
            yield from (f"{origin} has no effect: {group.reason}" for origin in origins)


def file_options() -> Mapping[str, Option]:
    """The keys that a settings file may have."""
    return _FILE_OPTIONS
