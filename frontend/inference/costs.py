"""Estimates how long a request or a reply would keep the event loop, whichever its protocol.

Each rate is about that of the costliest data of its kind. Ordinary data is many times quicker.
"""

import math
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from shoal.config.datatypes import BYTES
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.ipc.messages.inference import Reply

MAX_INLINE_NS: Final = 1 << 24  # About 17 ms. Nothing that may take longer is done in one piece.
TRIVIAL_NS: Final = 1 << 18  # Work up to this is done at once, however long the turn has been.

_PARSE_NS: Final = 128  # For a byte of JSON, or of any other format that becomes Python objects.
_ELEMENT_NS: Final = 256  # For checking or encoding one BYTES element.
_NUMBER_NS: Final = 128  # For writing one number as JSON, or ranking it.
_CLASS_NS: Final = 2048
_TEXT_NS: Final = 8  # For a byte of a string that is written as JSON.
_COMPRESS_NS: Final = 32  # For a byte.
_JSON_NUMBER_BYTES: Final = 24
_HASH_NS: Final = 4  # For a byte.
_COPY_NS: Final = 1  # For a byte, with the fresh pages that it needs.

MAX_INLINE_TEXT_BYTES: Final = MAX_INLINE_NS // _PARSE_NS
MAX_INLINE_COPY_BYTES: Final = MAX_INLINE_NS // _COPY_NS
MAX_INLINE_ELEMENTS: Final = MAX_INLINE_NS // _ELEMENT_NS
# These two spare a small request the estimate. Its body, or an output of its reply, is trivial up
# to this size.
TRIVIAL_BODY_BYTES: Final = TRIVIAL_NS // _PARSE_NS
TRIVIAL_OUTPUT_BYTES: Final = 512


class Cost(Struct, frozen=True, gc=False):
    compute_ns: int = 0  # Work that cannot be done in slices.
    copy_ns: int = 0  # Copying and hashing, which can.

    @property
    def needs_helper(self) -> bool:
        return self.compute_ns > MAX_INLINE_NS


UNBOUNDED: Final = Cost(MAX_INLINE_NS + 1)  # Of a body that is too large to inflate on the loop.


def request_cost(
    targets: Sequence[TargetVersion],
    *,
    parsed_bytes: int = 0,
    elements: int = 0,
    tensor_bytes: int = 0,
    is_in_arena: bool = False,
) -> Cost:
    """Estimate the work of decoding a request and submitting it to one of `targets`.

    `parsed_bytes` is how much of it is not in binary form, and `tensor_bytes` how much is, counting
    what lies in a client's regions. `elements` is the number of BYTES elements in binary form.
    """
    byte_ns = 0 if is_in_arena else _COPY_NS
    for target in targets:
        if target.hashed:
            byte_ns += _HASH_NS
            break
    return Cost(parsed_bytes * _PARSE_NS + elements * _ELEMENT_NS, tensor_bytes * byte_ns)


def reply_cost(
    reply: Reply, plan: ReplyPlan, *, is_json: bool = True, is_compressed: bool = False
) -> Cost:
    """Estimate the work of encoding a reply. Without `is_json`, all outputs are in binary form."""
    compute_ns = copy_ns = 0
    for tensor in reply.outputs:
        form = plan.forms.get(tensor.name, plan.default_form) if plan.forms else plan.default_form
        size_bytes, count = tensor.size_bytes, math.prod(tensor.shape)
        if tensor.pieces is not None:  # They must be joined, and BYTES elements found.
            compute_ns += size_bytes * _COPY_NS + count * _ELEMENT_NS * (tensor.datatype == BYTES)
        if form.classes:
            rows = tensor.shape[0] if plan.spec.max_batch_size else 1
            compute_ns += count * _NUMBER_NS + min(count, rows * form.classes) * _CLASS_NS
            continue
        if form.binary or form.window is not None or not is_json:
            copy_ns += size_bytes * _COPY_NS
        elif tensor.datatype == BYTES:
            compute_ns += count * _ELEMENT_NS + size_bytes * _TEXT_NS
        else:
            compute_ns += count * _NUMBER_NS
            size_bytes = count * _JSON_NUMBER_BYTES
        if is_compressed and form.window is None:
            compute_ns += size_bytes * _COMPRESS_NS
    return Cost(compute_ns, copy_ns)
