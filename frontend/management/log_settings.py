"""Triton's logging extension: read and change what every process logs."""

import msgspec

from shoal.errors import Code, ShoalError
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.ipc.messages.commands import ChangeLogging
from shoal.log.settings import LogChange


async def change_log_settings(link: SchedulerLink, document: object) -> dict[str, object]:
    """Apply the changes in a JSON document, and return all settings. An empty one only reads."""
    answer = await link.ask(ChangeLogging(_read_change(document)))
    settings: dict[str, object] = msgspec.to_builtins(answer.logging)
    return settings


def _read_change(document: object) -> LogChange:
    if isinstance(document, dict) and document.get("log_file") is not None:
        message = "log_file cannot be changed over the network; start the server with --log-file"
        raise ShoalError(message, Code.UNSUPPORTED)
    try:
        return msgspec.convert(document, LogChange)
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = str(error)
        if "log_format" in cause:  # msgspec's message would repeat the value, however long.
            cause = 'log_format must be "default", "ISO8601" or "json"'
        raise ShoalError(f"the logging settings are malformed: {cause}") from None
