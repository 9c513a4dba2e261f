"""Opens the file that a client's shared memory key names.

A key is untrusted, so it may name only a regular file directly in /dev/shm: no path, link or
device, and none of a server's own segments.
"""

import errno
import os
import stat
from typing import Final

from shoal.errors import Code, ShoalError, quote
from shoal.ipc.shm.names import is_segment_name

MAX_KEY_BYTES: Final = 256

_FOLDER: Final = b"/dev/shm/"
_FLAGS: Final = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_TRITON_PREFIX: Final = "triton_python_backend_shm_region_"  # A Triton may run beside this server.
_EXHAUSTED: Final = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def open_key(key: str, region: str) -> tuple[int, os.stat_result]:
    """Return a descriptor, which the caller must close, and the file's status.

    `region` describes the region, for the start of error messages.
    """
    subject = f"{region}: key {quote(key)}"
    path = _FOLDER + _file_name(key, subject)
    try:
        _check_plain(os.lstat(path), subject)  # Merely opening a FIFO or a device has effects.
        descriptor = os.open(path, _FLAGS)
    except PermissionError:
        raise ShoalError(
            f"{subject} cannot be read and written by the server's user (uid {os.geteuid()}). "
            "tritonclient makes regions with mode 0600: run the client as that user, "
            "or change the file's group and mode"
        ) from None
    except FileNotFoundError:
        raise ShoalError(
            f"{subject} does not exist; the client must share the server's /dev/shm"
        ) from None
    except OSError as error:
        code = Code.UNAVAILABLE if error.errno in _EXHAUSTED else Code.INVALID_ARG
        raise ShoalError(f"{subject} cannot be opened: {error.strerror}", code) from None
    try:
        found = os.fstat(descriptor)
        _check_plain(found, subject)  # The client may have replaced the file since the `lstat`.
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, found


def _file_name(key: str, subject: str) -> bytes:
    name = key.lstrip("/")  # `shm_open` ignores leading slashes too.
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise ShoalError(f"{subject} must be the name of a file directly in /dev/shm, as '/name'")
    if is_segment_name(name) or name.startswith(_TRITON_PREFIX):
        raise ShoalError(f"{subject} is reserved for a server's own memory")
    try:
        if len(key.encode()) > MAX_KEY_BYTES:
            raise ShoalError(f"{subject} is longer than {MAX_KEY_BYTES} bytes")
    except UnicodeEncodeError:
        raise ShoalError(f"{subject} is not valid Unicode") from None
    return name.encode()


def _check_plain(found: os.stat_result, subject: str) -> None:
    if not stat.S_ISREG(found.st_mode) or found.st_nlink > 1:
        raise ShoalError(f"{subject} must name a regular file, and not a link of either kind")
