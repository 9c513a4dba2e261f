from functools import cache

import pytest

from shoal.config.datatypes import BYTES, DATATYPES
from tests.support.model_files.tensorflow_models import saved_function
from tests.workers.backends.contract.blueprints import TABLE, Subject


@cache
def build(blueprint):
    import tensorflow as tf

    compute = {
        "echo": lambda *inputs: map(tf.identity, inputs),
        "lookup": lambda index: [tf.gather(TABLE, index)],
        "miscount": lambda rows: [tf.concat([rows, rows], 0), rows[1:]],
        "accumulate": lambda value, start, past: [past + value + start, past + value],
    }[blueprint.operation]

    def function(*inputs):
        return dict(zip((port.name for port in blueprint.outputs), compute(*inputs), strict=True))

    specs = {
        port.name: (
            [None if isinstance(size, str) else size for size in port.shape],
            "string" if port.datatype == BYTES else DATATYPES[port.datatype].numpy_name,
        )
        for port in blueprint.inputs
    }
    return saved_function(function, **specs)


SUBJECT = Subject(
    "tensorflow", 'platform: "tensorflow_savedmodel"', build, marks=(pytest.mark.backends,)
)
