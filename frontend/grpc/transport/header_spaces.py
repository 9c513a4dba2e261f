"""Has libnghttp2 accept header values that begin or end with a space.

HTTP/2 forbids those, but gRPC's clients send them and Triton accepts them: `Bearer ` with an empty
token is one. libnghttp2 has an option for this, `no_rfc9113_leading_and_trailing_ws_validation`,
but ngh2 does not offer it. So this sets the option's bit in the session's memory.

The offsets are those of the pinned ngh2 0.3.0 and the libnghttp2 1.70.0 inside it, on 64-bit Linux.
For another release, take them from `Connection` in its `_core.pyx`, and with `offsetof` from its
`nghttp2_session.h`. Delete this module once ngh2 has the option.
"""

from ctypes import c_uint32, c_uint64
from typing import Any, Final

# In an `ngh2.Connection`, after Python's own header, Cython's table of methods, and `role`.
_CONFIG_OFFSET: Final = object.__basicsize__ + 16
_SESSION_OFFSET: Final = _CONFIG_OFFSET + 8
# In an `nghttp2_session`.
_USER_DATA_OFFSET: Final = 2416
_OPT_FLAGS_OFFSET: Final = 2724
_NO_AUTO_WINDOW_UPDATE, _ALLOW_SPACES = 0x01, 0x40


def allow_spaces_around_values(connection: Any) -> None:
    """Change a new `ngh2.Connection`. Nothing is written unless three known fields are in place."""
    address = id(connection)
    if c_uint64.from_address(address + _CONFIG_OFFSET).value == id(connection.config):
        session = c_uint64.from_address(address + _SESSION_OFFSET).value
        owner = c_uint64.from_address(session + _USER_DATA_OFFSET)
        flags = c_uint32.from_address(session + _OPT_FLAGS_OFFSET)
        if owner.value == address and flags.value == _NO_AUTO_WINDOW_UPDATE:
            flags.value |= _ALLOW_SPACES
            return
    raise RuntimeError("this build of ngh2 is not the one that Shoal requires; reinstall Shoal")
