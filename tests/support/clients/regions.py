"""Files in /dev/shm, as a client would make them."""

import secrets
from pathlib import Path

import pytest


def shm_path_fixture():
    """Gives paths that nothing has yet, and removes whatever the test makes at them."""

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
