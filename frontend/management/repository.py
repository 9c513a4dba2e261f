"""Triton's model repository extension: index, load and unload."""

from collections.abc import Callable, Mapping
from typing import Final

from shoal.errors import ShoalError, quote
from shoal.frontend.parameters import read_flag
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.ipc.messages.commands import GetIndex, LoadModel, UnloadModel
from shoal.ipc.reports.models import Change, IndexEntry, ModelState

MAX_UPLOADED_FILES: Final = 10_000
_FILE_PREFIX: Final = "file:"

# Returns an uploaded file's content from its parameter's key and value. HTTP sends base64, and gRPC
# sends bytes.
FileReader = Callable[[str, object], bytes]


async def read_index(link: SchedulerLink, only_ready: bool) -> list[dict[str, str]]:
    index = (await link.ask(GetIndex())).index
    return [_render(entry) for entry in index if entry.state is ModelState.READY or not only_ready]


async def load(
    link: SchedulerLink, model: str, parameters: Mapping[str, object], read_file: FileReader
) -> None:
    await send_load(link, load_command(model, parameters, read_file))


async def send_load(link: SchedulerLink, command: LoadModel) -> None:
    """Load a model, or raise why it failed. The scheduler enforces `--allow-model-upload`."""
    for outcome in (await link.ask(command)).outcomes:
        if outcome.change is Change.FAILED:
            raise ShoalError(outcome.reason)


async def unload(link: SchedulerLink, model: str, parameters: Mapping[str, object]) -> None:
    await link.ask(UnloadModel(model, read_flag(parameters, "unload_dependents")))


def load_command(model: str, parameters: Mapping[str, object], read_file: FileReader) -> LoadModel:
    command = LoadModel(model)
    for key, value in parameters.items():
        try:
            if key.startswith(_FILE_PREFIX):
                key.encode()  # Raises if the path is not valid Unicode.
                command.files[key.removeprefix(_FILE_PREFIX)] = read_file(key, value)
            elif key != "config":
                raise ShoalError(f"a load takes 'config' and 'file:PATH', not {quote(key)}")
            elif isinstance(value, str):
                command.config_json = value.encode().decode("utf-8-sig")
            else:
                raise ShoalError(f"parameter {quote(key)} must be a string")
        except UnicodeError:
            raise ShoalError(f"parameter {quote(key)} is not valid Unicode") from None
    if len(command.files) > MAX_UPLOADED_FILES:
        raise ShoalError(f"a load may upload {MAX_UPLOADED_FILES} files at most")
    if command.files and not command.config_json:
        raise ShoalError("a load that uploads files needs the parameter 'config' too")
    return command


def _render(entry: IndexEntry) -> dict[str, str]:
    version = "" if entry.version is None else str(entry.version)
    fields = {"name": entry.name, "version": version, "state": entry.state, "reason": entry.reason}
    return {key: str(value) for key, value in fields.items() if value}
