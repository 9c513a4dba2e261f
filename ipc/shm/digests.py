"""The digests by which the response cache knows a tensor's bytes.

Whoever writes a tensor hashes it, so the scheduler reads none. The key is made anew each time the
scheduler starts and never leaves the server, so no client can search for a collision.
"""

import hmac
from collections.abc import Iterable

from shoal.ipc.messages.inference import TensorRef


def digest_of(content: bytes | memoryview, secret: bytes) -> bytes:
    return hmac.digest(secret, content, "sha256")


def add_digests(tensors: Iterable[TensorRef], block: memoryview, secret: bytes) -> None:
    """`block` is the view that the tensors' offsets count from."""
    for tensor in tensors:
        tensor.digest = digest_of(block[tensor.offset : tensor.offset + tensor.size_bytes], secret)
