"""Reads the JSON of a load request over HTTP, which may carry a whole model in base64."""

import base64
from collections.abc import Sequence
from typing import cast

import msgspec
from msgspec import Struct

from shoal.errors import ShoalError, quote
from shoal.frontend.inference.bodies import RequestBody, inflated
from shoal.frontend.inference.codec.document import Parameters, read_document
from shoal.frontend.management.repository import load_command
from shoal.frontend.offload.jobs import Buffer, HelperJob
from shoal.ipc.messages.commands import LoadModel


class ChangeBody(Struct):
    """The body of a load or an unload."""

    parameters: Parameters | None = None


async def read_load(model: str, body: RequestBody) -> LoadModel:
    if not body.text_cost.needs_helper:
        return _parse(model, await body.read_inline())
    output = await body.read_in_helper(_ReadLoad(model, body.inflate_bytes))
    upload = msgspec.msgpack.decode(output.data, type=_ModelUpload)
    return LoadModel(model, upload.config_json, cast(dict[str, bytes], upload.files))


class _ModelUpload(Struct):
    config_json: str
    files: dict[str, memoryview]  # Decoding these copies nothing, and they are sent as `bytes` are.


class _ReadLoad(HelperJob[None]):
    """Gives a `_ModelUpload` as its one part, since that is too large for a result."""

    model: str
    inflate_bytes: int

    def run(self, inputs: Sequence[Buffer]) -> tuple[None, Sequence[Buffer]]:
        command = _parse(self.model, bytes(inflated(inputs[0], self.inflate_bytes)))
        files = {path: memoryview(content) for path, content in command.files.items()}
        return None, [msgspec.msgpack.encode(_ModelUpload(command.config_json, files))]


def _parse(model: str, text: bytes) -> LoadModel:
    return load_command(model, read_document(text, ChangeBody).parameters or {}, _read_file)


def _read_file(key: str, value: object) -> bytes:
    if not isinstance(value, str):
        raise ShoalError(f"parameter {quote(key)} must be a string")
    try:
        return base64.b64decode("".join(value.split()), validate=True)
    except ValueError:
        raise ShoalError(f"parameter {quote(key)} is not valid base64") from None
