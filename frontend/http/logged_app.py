"""The application with an access log, for Gunicorn's built-in worker class."""

from shoal.frontend.access_log import Access, current_access
from shoal.frontend.http.app import Application, Event, Receive, Send


class LoggedApplication(Application):
    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await super().__call__(scope, receive, send)
            return
        access = Access(scope.get("client"), scope["method"], scope["raw_path"])
        hung_up = False

        async def counted_receive() -> Event:
            nonlocal hung_up
            event = await receive()
            access.request_bytes += len(event.get("body", b""))
            hung_up |= event["type"] == "http.disconnect"
            return event

        async def counted_send(event: Event) -> None:
            if not hung_up:
                access.status = event.get("status", access.status)
                access.response_bytes += len(event.get("body") or b"")
            await send(event)

        token = current_access.set(access)
        try:
            await super().__call__(scope, counted_receive, counted_send)
        finally:
            current_access.reset(token)
            access.log()
