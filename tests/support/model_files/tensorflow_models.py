"""TensorFlow SavedModels, as files in the form that `write_model` takes."""

import tempfile
from pathlib import Path


def exported(save):
    """Return the files of the SavedModel that `save` writes to the path that it is given."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "model.savedmodel")
        save(str(root))
        paths = sorted((one for one in root.rglob("*") if one.is_file()), key=_graph_first)
        return {f"1/{path.relative_to(folder)}": path.read_bytes() for path in paths}


def saved_function(function, **specs):
    """Return a SavedModel whose default signature is `function`. A spec is (shape, dtype)."""
    import tensorflow as tf

    specs = [tf.TensorSpec(*spec, name) for name, spec in specs.items()]
    signature = tf.function(function, autograph=False).get_concrete_function(*specs)
    return exported(lambda path: tf.saved_model.save(tf.Module(), path, signature))


def _graph_first(path):
    return path.name != "saved_model.pb"
