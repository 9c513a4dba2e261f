"""Whether the server and its models are ready."""

from shoal.config.errors import ShoalError
from shoal.frontend.link import Link
from shoal.frontend.segment_calls import STALLED
from shoal.frontend.session import Session
from shoal.ipc.messages import CheckReady


def is_server_ready(link: Link) -> bool:
    session = link.current
    if session is None or session.stalled or session.allocation_error is not None:
        return False
    return session.catalog.accepting and session.catalog.ready


async def why_not_ready(session: Session, model: str, version: str) -> str | None:
    """None if it is ready. Only a model with an `is_ready` hook needs the scheduler."""
    try:
        target = session.catalog.find(model, version)
    except ShoalError as error:
        return error.message
    if session.stalled:
        return f"model {model!r} is not ready: {STALLED}"
    if target.trouble:
        return f"model {model!r} is not ready: {target.trouble}"
    if target.spec.has_ready_hook:
        answer = await session.ask(CheckReady(model, target.version))
        if answer.failure is not None:
            return answer.failure.message
    return None
