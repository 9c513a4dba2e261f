"""The keyed hashes by which the response cache recognises a tensor's bytes.

Whoever writes a tensor hashes it, so the scheduler never has to read one. The key is made anew each
time the scheduler starts and never leaves the server, so no client can search for a collision.
"""

import hmac
from collections.abc import Iterable

from shoal.ipc.messages.inference import TensorRef


def digest_of(content: bytes | memoryview, secret: bytes) -> bytes:
    return hmac.digest(secret, content, "sha256")


def new_digest(secret: bytes) -> hmac.HMAC:
    """Return an object that gives the same as `digest_of`, for content that comes in slices."""
    return hmac.new(secret, digestmod="sha256")


def add_digests(tensors: Iterable[TensorRef], block: memoryview, secret: bytes) -> None:
    """Set the digest of each tensor. `block` is a view of the block that they all lie in."""
    for tensor in tensors:
        tensor.digest = digest_of(block[tensor.offset : tensor.offset + tensor.size_bytes], secret)
