"""Files in /dev/shm, which tests register as a client's shared memory regions."""

import secrets
from pathlib import Path

import pytest


def shm_path_fixture():
    """Return a fixture that makes up unused paths in /dev/shm, and removes them afterwards."""

    @pytest.fixture
    def shm_path():
        paths = []

        def new():
            paths.append(Path("/dev/shm", f"region_test_{secrets.token_hex(8)}"))
            return paths[-1]

        yield new
        for path in paths:
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink(missing_ok=True)

    return shm_path
