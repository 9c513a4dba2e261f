"""Keeps every server's release store out of the user's home, and apart from other tests'.

A store is found by its repository's path, so two tests on one repository would share its history.
"""

from itertools import count

import pytest

from shoal.scheduler.store.disk.layout import remove

_numbers = count()


@pytest.fixture(scope="session", autouse=True)
def _state_of_session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("STATE_DIRECTORY", raising=False)
        patch.setenv("XDG_STATE_HOME", str(folder / "session"))
        yield folder
    remove(folder)


def _own_state(parent):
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
