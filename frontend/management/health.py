"""Whether the server and its models are ready."""

from shoal.errors import ShoalError
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.frontend.scheduler_client.segment_calls import STALLED
from shoal.frontend.scheduler_client.session import SchedulerSession
from shoal.ipc.messages.commands import CheckReady


def is_server_ready(link: SchedulerLink) -> bool:
    session = link.current
    if session is None or session.stalled or session.allocation_error is not None:
        return False
    return session.catalog.accepting and session.catalog.ready


async def why_not_ready(session: SchedulerSession, model: str, version: str) -> str | None:
    """Return None if the model is ready. The scheduler is asked only if it has an `is_ready`."""
    try:
        target = session.catalog.find(model, version)
    except ShoalError as error:
        return error.message
    if session.stalled:
        return f"model {model!r} is not ready: {STALLED}"
    if target.unavailable_reason:
        return f"model {model!r} is not ready: {target.unavailable_reason}"
    if target.spec.has_ready_hook:
        try:
            await session.ask(CheckReady(model, target.version))
        except ShoalError as error:
            return error.message
    return None
