"""The three ways in which a request's inputs come to lie in one block of the arena.

Each returns the tensors that refer to the block, and its size.
"""

import math
from typing import Final

from shoal.config.datatypes import BYTES
from shoal.errors import ShoalError
from shoal.frontend.client_shm.regions import Window
from shoal.frontend.inference.codec.request import DecodedRequest
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.scheduler_client.session import Session
from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.shm.blocks import ALIGNMENT_BYTES
from shoal.ipc.shm.tensors import split_bytes

_PADDING: Final = ALIGNMENT_BYTES - 1


def copy_in(request: DecodedRequest, session: Session) -> tuple[list[TensorRef], int]:
    """Put the inputs in one block, each aligned."""
    if not request.inputs:
        return [], 0
    size_bytes = 0
    for content in request.contents:
        size_bytes += (len(content) + _PADDING) & ~_PADDING
    block = session.allocate(size_bytes)
    tensors = []
    offset = 0
    for index, wire in enumerate(request.inputs):
        content = request.contents[index]
        size = len(content)
        block.view[offset : offset + size] = content
        tensors.append(
            TensorRef(wire.name, wire.datatype, wire.shape, block.id, offset, size, size_bytes)
        )
        offset += (size + _PADDING) & ~_PADDING
    return tensors, size_bytes


def leave_in(
    request: DecodedRequest, upload: Upload, tail_offset: int
) -> tuple[list[TensorRef], int]:
    """Refer to the inputs where they were received."""
    block, start = upload.publish()
    tensors = []
    offset = start + tail_offset
    end = offset + sum(map(len, request.contents))
    for wire, content in zip(request.inputs, request.contents, strict=True):
        size = len(content)
        tensors.append(TensorRef(wire.name, wire.datatype, wire.shape, block, offset, size, end))
        offset += size
    return tensors, end


def gather_in(
    request: DecodedRequest, windows: dict[int, Window], session: Session
) -> tuple[list[TensorRef], int]:
    """As `copy_in`, when some lie in a client's regions. Makes `contents` views of the block.

    A window is read straight into the block, so `--shm-budget` bounds it. BYTES are checked after
    that, when the client can no longer change them.
    """
    sizes = [len(content) for content in request.contents]
    for index, window in windows.items():
        sizes[index] = window.size_bytes
    block_bytes = sum((size + _PADDING) & ~_PADDING for size in sizes)
    block = session.allocate(block_bytes)
    tensors = []
    offset = 0
    try:
        for index, (wire, size) in enumerate(zip(request.inputs, sizes, strict=True)):
            view = block.view[offset : offset + size]
            if index in windows:
                windows[index].read_into(view)
                if wire.datatype == BYTES:
                    _check_elements(view, math.prod(wire.shape), windows[index].subject)
            else:
                view[:] = request.contents[index]
            request.contents[index] = view
            tensors.append(
                TensorRef(wire.name, wire.datatype, wire.shape, block.id, offset, size, block_bytes)
            )
            offset += (size + _PADDING) & ~_PADDING
    except BaseException:
        session.free(block)
        raise
    return tensors, block_bytes


def _check_elements(content: memoryview, count: int, subject: str) -> None:
    try:
        split_bytes(content, count)
    except ValueError as error:
        raise ShoalError(f"{subject} is not {count} BYTES elements: {error}") from None
