"""Inputs for the standard models, and the comparison of outputs."""

import math

import numpy as np

from tests.workers.backends.contract.blueprints import STAIRS


def pair(*shape, start=0):
    """Inputs for ECHO."""
    numbers = np.arange(start, start + math.prod(shape)).reshape(shape)
    return {"INPUT0": numbers.astype(np.float32) / 2, "INPUT1": -numbers.astype(np.int32)}


def sample(subject, rows, width, start=0):
    """Inputs for the subject's simplest model. That of a forest has a width of its own."""
    if subject.simplest is not STAIRS:
        return pair(rows, width, start=start)
    return {"input__0": np.arange(start, start + rows * 6, dtype=np.float32).reshape(rows, 6)}


def described(arrays):
    """Equal only if the arrays are, bit for bit."""
    return {name: (one.dtype, one.shape, one.tobytes()) for name, one in arrays.items()}


def assert_echoed(outputs, inputs):
    expected = {name.replace("INPUT", "OUTPUT"): array for name, array in inputs.items()}
    if "input__0" in inputs:
        expected = {"output__0": inputs["input__0"].reshape(-1, 6)[:, 0]}
    assert described(outputs) == described(expected)
