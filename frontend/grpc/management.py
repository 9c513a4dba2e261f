"""The gRPC methods that ask about the server and its models, or change them."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format

from shoal.config.server.settings import Settings
from shoal.errors import Code, ShoalError, quote
from shoal.frontend.grpc.request import read_version
from shoal.frontend.grpc.schemas import pb
from shoal.frontend.management import repository
from shoal.frontend.management.health import is_server_ready, why_not_ready
from shoal.frontend.management.log_settings import change_log_settings
from shoal.frontend.management.metadata import describe_model, describe_server
from shoal.frontend.management.statistics import read_statistics, resolve_version
from shoal.frontend.management.trace_settings import change_trace_settings, read_trace_changes
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.ipc.messages.commands import SetTracing

_LOG_FIELDS: Mapping[type, str] = {bool: "bool_param", int: "uint32_param", str: "string_param"}


class ManagementHandlers:
    """Each handler converts between protobuf and a function of `shoal.frontend.management`."""

    def __init__(self, settings: Settings, link: SchedulerLink) -> None:
        self._settings = settings
        self._link = link

    async def ServerLive(self, request: Any) -> Any:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any) -> Any:
        return pb.ServerReadyResponse(ready=is_server_ready(self._link))

    async def ModelReady(self, request: Any) -> Any:
        version = read_version(request.version)
        reason = await why_not_ready(self._link.session(), request.name, version)
        return pb.ModelReadyResponse(ready=reason is None)

    async def ServerMetadata(self, request: Any) -> Any:
        return pb.ServerMetadataResponse(**describe_server(self._settings))

    async def ModelMetadata(self, request: Any) -> Any:
        catalog, version = self._link.session().catalog, read_version(request.version)
        return pb.ModelMetadataResponse(**describe_model(catalog, request.name, version))

    async def ModelConfig(self, request: Any) -> Any:
        spec = self._link.session().catalog.find(request.name, read_version(request.version)).spec
        response = pb.ModelConfigResponse()
        json_format.Parse(spec.config_json, response.config)
        return response

    async def ModelStatistics(self, request: Any) -> Any:
        catalog = self._link.session().catalog
        version = resolve_version(catalog, request.name, read_version(request.version))
        statistics = await read_statistics(self._link, request.name, version)
        return pb.ModelStatisticsResponse(model_stats=statistics)

    async def RepositoryIndex(self, request: Any) -> Any:
        _refuse_repository_name(request)
        index = await repository.read_index(self._link, request.ready)
        return pb.RepositoryIndexResponse(models=index)

    async def RepositoryModelLoad(self, request: Any) -> Any:
        _refuse_repository_name(request)
        parameters = _values(request.parameters)
        await repository.load(self._link, request.model_name, parameters, _read_file)
        return pb.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(self, request: Any) -> Any:
        _refuse_repository_name(request)
        await repository.unload(self._link, request.model_name, _values(request.parameters))
        return pb.RepositoryModelUnloadResponse()

    async def TraceSetting(self, request: Any) -> Any:
        given = {key: _trace_value(key, list(one.value)) for key, one in request.settings.items()}
        command = SetTracing(request.model_name, read_trace_changes(given))
        response = pb.TraceSettingResponse()
        for key, value in (await change_trace_settings(self._link, command)).items():
            response.settings[key].value.extend(value if isinstance(value, list) else [value])
        return response

    async def LogSettings(self, request: Any) -> Any:
        # As in Triton, a setting without a value is an error. None would mean "no change", so it
        # becomes a list, which no setting accepts.
        given = {key: [] if one is None else one for key, one in _values(request.settings).items()}
        response = pb.LogSettingsResponse()
        for key, value in (await change_log_settings(self._link, given)).items():
            setattr(response.settings[key], _LOG_FIELDS[type(value)], value)
        return response


def _refuse_repository_name(request: Any) -> None:
    if request.repository_name:
        message = "repository_name is not supported; leave it empty, which means all repositories"
        raise ShoalError(message, Code.UNSUPPORTED)


def _values(parameters: Any) -> dict[str, object]:
    """Return each parameter's value, from whichever of its fields is set, or None if none is."""
    return {
        key: (field := one.WhichOneof("parameter_choice")) and getattr(one, field)
        for key, one in parameters.items()
    }


def _read_file(key: str, value: object) -> bytes:
    if not isinstance(value, bytes):
        raise ShoalError(f"parameter {quote(key)} must be a bytes_param")
    return value


def _trace_value(key: str, values: list[str]) -> object:
    """Convert a setting to the form that it has in JSON. An empty list clears the setting."""
    if not values:
        return None
    return values[0] if len(values) == 1 and key != "trace_level" else values
