"""The ways to get a request's inputs into one block of this frontend's shared memory.

Each function returns references to the tensors, and the number of bytes that they occupy.
"""

from typing import Final

from shoal.config.datatypes import BYTES
from shoal.frontend.client_shm.regions import RegionWindow
from shoal.frontend.inference.codec.request import DecodedRequest, check_content
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.offload.blocks import PackedBlock
from shoal.frontend.scheduler_client.session import SchedulerSession
from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.shm.blocks import ALIGNMENT_BYTES

_ALIGNMENT_MASK: Final = ALIGNMENT_BYTES - 1


def copy_inputs(request: DecodedRequest, session: SchedulerSession) -> tuple[list[TensorRef], int]:
    """Copy the inputs into a new block, each at an aligned offset."""
    if not request.inputs:
        return [], 0
    size_bytes = 0
    for content in request.contents:
        size_bytes += (len(content) + _ALIGNMENT_MASK) & ~_ALIGNMENT_MASK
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
        offset += (size + _ALIGNMENT_MASK) & ~_ALIGNMENT_MASK
    return tensors, size_bytes


def refer_to_upload(
    request: DecodedRequest, upload: Upload, tail_offset: int
) -> tuple[list[TensorRef], int]:
    """Refer to inputs that were received straight into shared memory, without copying them."""
    block, start = upload.publish()
    tensors = []
    offset = start + tail_offset
    end = offset + sum(map(len, request.contents))
    for wire, content in zip(request.inputs, request.contents, strict=True):
        size = len(content)
        tensors.append(TensorRef(wire.name, wire.datatype, wire.shape, block, offset, size, end))
        offset += size
    return tensors, end


def refer_to_block(request: DecodedRequest, block: PackedBlock) -> tuple[list[TensorRef], int]:
    """Refer to inputs that a helper or the `Offloader` has already placed."""
    number, block_bytes = block.publish(), block.size_bytes
    tensors = [
        TensorRef(one.name, one.datatype, one.shape, number, at.start, at.size_bytes, block_bytes)
        for one, at in zip(request.inputs, block.parts, strict=True)
    ]
    return tensors, block_bytes


def copy_inputs_from_regions(
    request: DecodedRequest, windows: dict[int, RegionWindow], session: SchedulerSession
) -> tuple[list[TensorRef], int]:
    """Copy the inputs into a new block, when some of them lie in a client's regions.

    A region is read straight into the block, so `--shm-budget` bounds its size. BYTES elements are
    checked only after that, when the client can no longer change them. The request's `contents`
    become views of the block.
    """
    sizes = request.input_sizes_bytes()
    block_bytes = sum((size + _ALIGNMENT_MASK) & ~_ALIGNMENT_MASK for size in sizes)
    block = session.allocate(block_bytes)
    tensors = []
    offset = 0
    try:
        for index, (wire, size) in enumerate(zip(request.inputs, sizes, strict=True)):
            view = block.view[offset : offset + size]
            if index in windows:
                windows[index].read_into(view)
                if wire.datatype == BYTES:
                    check_content(wire, view)
            else:
                view[:] = request.contents[index]
            request.contents[index] = view
            tensors.append(
                TensorRef(wire.name, wire.datatype, wire.shape, block.id, offset, size, block_bytes)
            )
            offset += (size + _ALIGNMENT_MASK) & ~_ALIGNMENT_MASK
    except BaseException:
        session.free(block)
        raise
    return tensors, block_bytes
