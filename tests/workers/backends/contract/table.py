"""Every backend. To add one, write a module in `subjects/` and name it here.

A module imports its library only when it builds a model, so that any venv can collect the suite.
"""

import pytest

from tests.workers.backends.contract.subjects import (
    fil,
    identity,
    onnxruntime,
    openvino,
    python,
    pytorch,
    tensorflow,
    tensorrt,
)

SUBJECTS = (
    identity.SUBJECT,
    python.SUBJECT,
    onnxruntime.SUBJECT,
    *pytorch.SUBJECTS,
    tensorrt.SUBJECT,
    *fil.SUBJECTS,
    *openvino.SUBJECTS,
    tensorflow.SUBJECT,
)


def every(*abilities, datatype=None, lacking=None):
    """Run a test for each subject that has the `abilities`, and claims the `datatype`."""
    cases = [
        pytest.param(subject, id=subject.name, marks=subject.marks)
        for subject in SUBJECTS
        if subject.lacks.keys().isdisjoint(abilities) and datatype in (None, *subject.datatypes)
        if lacking in (None, *subject.lacks)
    ]
    return pytest.mark.parametrize("subject", cases)
