"""What applies to every suite: a cheap start for each process, the order of the work, and state.

Most of the suites' time is the CPU that servers and workers need to start, so the hooks here save
what can be saved in every process. The fixtures keep each server's release store out of the user's
home and apart from other tests' stores.
"""

import compileall
import gc
import os
import re
import sys
from functools import cache
from itertools import count

import pytest

from shoal.scheduler.store.disk.layout import remove
from tests.support.paths import ROOT, SOURCE_FOLDERS

# The folders with the longest files run first, so that no process is left with one at the end.
_RUN_FIRST = (
    "tests/conformance/",
    "tests/simulator/",
    "tests/system/",
    "tests/workers/",
    "tests/frontend/",
)

_numbers = count()


def pytest_configure(config):
    # Importing NumPy starts OpenBLAS's threads, which by default spin for about 0.1 s before they
    # sleep. That is a third of what a worker costs to start. This is the shortest spin allowed.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    config.option.loadscopereorder = False  # Or xdist would sort the files by their test counts.
    if not hasattr(config, "workerinput"):  # Only xdist's workers have it.
        # Under PYTHONDONTWRITEBYTECODE, every process of every server would compile Shoal anew.
        for folder in SOURCE_FOLDERS:
            compileall.compile_dir(folder, rx=re.compile("/starter/"), quiet=1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Let pytest cache the test modules that it compiles, and keep them out of the GC's scans."""
    gc.disable()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "dont_write_bytecode", False)
            return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(folder) for folder in _RUN_FIRST])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Under `--dist=loadfile`, give all the files of a folder with `__init__.py` to one process.

    The files of such a folder share a server, which each process would otherwise start for itself.
    """
    from xdist.scheduler import LoadFileScheduling  # The smaller environments have no xdist.

    class LoadPackageScheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return _package_or_file(super()._split_scope(nodeid))

    return LoadPackageScheduling(config, log) if config.getvalue("dist") == "loadfile" else None


@cache
def _package_or_file(file):
    folder = file.rpartition("/")[0]
    return folder if (ROOT / folder / "__init__.py").exists() else file


@pytest.fixture(scope="session", autouse=True)
def _state_of_session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("STATE_DIRECTORY", raising=False)
        patch.setenv("XDG_STATE_HOME", str(folder / "session"))
        yield folder
    remove(folder)


def _own_state(parent):
    """Set a new state folder, or two tests on one repository would share its store's history."""
    # Nothing is removed before the session ends: a server with a wider scope may start in a test.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(parent / str(next(_numbers))))
        yield


@pytest.fixture(scope="module", autouse=True)
def _state_of_module(_state_of_session):
    yield from _own_state(_state_of_session)


@pytest.fixture(autouse=True)
def _state_of_test(_state_of_session):
    yield from _own_state(_state_of_session)
