"""The reader of a server that has restrictions. One that has none pays nothing for them."""

from collections.abc import Callable

from shoal.errors import ShoalError
from shoal.frontend.http.routes.guard import Guard
from shoal.frontend.http.worker.bridge import split_target
from shoal.frontend.http.worker.reader import HttpRequest, RequestReader
from shoal.frontend.inference.uploads import Uploads
from shoal.frontend.scheduler_client.link import Link


class GuardedReader(RequestReader):
    """Checks each request when its head ends, and keeps nothing of a refused one's body."""

    def __init__(
        self, uploads: Uploads, link: Link, deliver: Callable[[HttpRequest], None], guard: Guard
    ) -> None:
        super().__init__(uploads, link, deliver)
        self._guard = guard

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        request = self._request
        assert request is not None
        try:
            self._guard.admit(split_target(request.target)[0], request.headers)
        except ShoalError as error:
            # Frames would make a cycle through the request, which the collector does not see.
            error.__traceback__ = error.__context__ = None
            request.refusal = error

    def on_message_complete(self) -> None:
        if self._request is not None and self._request.refusal is not None:
            self._parts.clear()
        super().on_message_complete()

    def _await_body(self, request: HttpRequest) -> None:
        """A refused request keeps its connection only if all of it came in one read."""
        if (refusal := request.refusal) is not None:
            request.refusal = None
            raise refusal
        super()._await_body(request)
