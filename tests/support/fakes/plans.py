"""Writes plans for the fake TensorRT."""

import json

VERSION = "10.16.0.0"


def tensor(name, shape, formula="", dtype="FLOAT", **traits):
    """Describe one of a plan's tensors.

    An output has a `formula`: a NumPy expression of the inputs.

    A letter in `shape` is a variable size, and must be equal in all the inputs that have it.
    """
    usual = {"is_shape": False, "dependent": False, "format": "LINEAR"}
    usual["host"] = traits.get("is_shape", False)
    return {"name": name, "shape": list(shape), "formula": formula, "dtype": dtype} | usual | traits


def plan(*tensors, profiles=({},), **traits):
    """Return a plan's bytes.

    Each profile gives (min, opt, max) for some letters, and for shape tensors by name.
    """
    usual = {"version": VERSION, "host_code": False, "plugin": "", "capturable": True}
    inputs = [one for one in tensors if not one["formula"]]
    ranges = [{one["name"]: _range(one, profile) for one in inputs} for profile in profiles]
    return b"ftrt" + json.dumps({"tensors": tensors, "profiles": ranges} | usual | traits).encode()


def _range(tensor, profile):
    if tensor["is_shape"]:
        return profile.get(tensor["name"], [])
    sizes = {"N": (1, 4, 8)} | profile
    axes = [
        sizes.get(size, (0, 4, 64)) if isinstance(size, str) else (size,) * 3
        for size in tensor["shape"]
    ]
    return [[axis[bound] for axis in axes] for bound in range(3)]


def doubler(**traits):
    return plan(tensor("x", "NK"), tensor("y", "NK", "x * 2"), **traits)


def resizer(**traits):
    """Return a plan that resizes `x` to the shape tensor `size`, and outputs that shape as `made`.

    The first value of `size` is the number of rows.
    """
    return plan(
        tensor("x", "NK"),
        tensor("size", [3], dtype="INT32", is_shape=True),
        tensor("y", "NHW", "np.stack([np.resize(row, size[1:]) for row in x]).reshape(size)"),
        tensor("made", [3], "size", "INT64", is_shape=True, **traits),
        profiles=[{"size": ([1, 1, 1], [2, 2, 2], [6, 4, 4])}],
    )


def finder():
    """Return a plan whose output's size depends on the values of its input."""
    found = tensor("found", "F", "np.flatnonzero(x)", "INT64", dependent=True)
    return plan(tensor("x", "K"), found, profiles=[{"K": (1, 4, 4096)}])
