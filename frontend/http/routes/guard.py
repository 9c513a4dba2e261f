"""Applies `--http-restricted-api`, by finding which of Triton's API groups a path belongs to."""

from collections.abc import Iterable
from typing import Any, Final

from falcon.asgi import App

from shoal.config.server.restrictions import ApiGroup
from shoal.errors import quote
from shoal.frontend.management.audit import Action, AuditedCall, CallOrigin
from shoal.frontend.security.access import AccessRules
from shoal.frontend.statuses import HttpError

_MODEL_ROUTE_GROUPS: Final = {
    "": ApiGroup.METADATA,
    "/config": ApiGroup.MODEL_CONFIG,
    "/ready": ApiGroup.HEALTH,
    "/stats": ApiGroup.STATISTICS,
    "/infer": ApiGroup.INFERENCE,
    "/generate": ApiGroup.INFERENCE,
    "/generate_stream": ApiGroup.INFERENCE,
    "/trace/setting": ApiGroup.TRACE,
}
# The group of each route, by its URI template. While any group is restricted, a route that is
# missing from this table refuses every client.
GROUPS: Final = {
    "/v1/models": ApiGroup.METADATA,
    "/v1/models/{model}": ApiGroup.METADATA,
    "/v1/completions": ApiGroup.INFERENCE,
    "/v1/chat/completions": ApiGroup.INFERENCE,
    "/v1/embeddings": ApiGroup.INFERENCE,
    "/v2": ApiGroup.METADATA,
    "/v2/health/live": ApiGroup.HEALTH,
    "/v2/health/ready": ApiGroup.HEALTH,
    "/v2/models/stats": ApiGroup.STATISTICS,
    "/v2/repository/index": ApiGroup.MODEL_REPOSITORY,
    "/v2/repository/models/{model}/load": ApiGroup.MODEL_REPOSITORY,
    "/v2/repository/models/{model}/unload": ApiGroup.MODEL_REPOSITORY,
    "/v2/trace/setting": ApiGroup.TRACE,
    "/v2/logging": ApiGroup.LOGGING,
    **{
        f"/v2/{kind}sharedmemory{region}/{action}": ApiGroup.SHARED_MEMORY
        for kind in ("system", "cuda")
        for region in ("", "/region/{region}")
        for action in ("status", "register", "unregister")
    },
    **{
        model + ending: group
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
        for ending, group in _MODEL_ROUTE_GROUPS.items()
    },
}
# What a POST to a route would change, by the last part of the route's template.
_ACTIONS: Final = {
    "load": Action.LOAD,
    "unload": Action.UNLOAD,
    "logging": Action.LOG_SETTINGS,
    "setting": Action.TRACE_SETTINGS,
    "register": Action.REGISTER,
    "unregister": Action.UNREGISTER,
}


def audit_refusal(api: App[Any, Any], path: str, client: CallOrigin, error: Exception) -> None:
    """Audit a POST that was refused early. Normally its route writes the audit record."""
    route = api._router.find(path)
    if route and (action := _ACTIONS.get((route[3] or "").rpartition("/")[2])):
        AuditedCall(action, client, **route[2]).log_end(error)


class RouteGuard:
    """Checks a request's access before its body is read.

    It looks the path up in the router that will serve the request, so that no unusual spelling of a
    path can be checked as one route and served as another.
    """

    def __init__(self, access: AccessRules, api: App[Any, Any]) -> None:
        self._access = access
        self._find = api._router.find  # Falcon has no public way to route without serving.

    def admit(self, path: str, headers: Iterable[tuple[bytes, bytes]]) -> None:
        """Raise unless the route exists and the headers grant access. `path` is percent-decoded."""
        if (route := self._find(path)) is None:
            raise HttpError(404, f"there is no route {quote(path)}")
        self._access.check(GROUPS.get(route[3] or ""), headers)
