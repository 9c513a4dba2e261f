"""Models as values, for driving the core without a repository or a backend."""

import zlib

import msgspec
from msgspec.structs import replace

from shoal.config.model import (
    ANY_SIZE,
    ENSEMBLE,
    InstanceSpec,
    ModelOptions,
    ModelSource,
    ModelSpec,
    ReleaseFiles,
    StepSpec,
    TensorSpec,
)

US = 10**3
MS = 10**6
SECOND = 10**9


def tensor(name="x", dims=(ANY_SIZE,), **traits):
    return TensorSpec(name, "UINT8", dims, **traits)


def spec(batching=None, max_rows=8, inputs=None):
    return ModelSpec("model", "python", max_rows, inputs or (tensor(),), (tensor("y"),), batching)


def released(found):
    """The model as the release store gives it: named by its content, in a folder of its own."""
    release = f"{zlib.crc32(msgspec.msgpack.encode(found)):08x}"
    return replace(found, directory=f"{found.name}-{release}", files=ReleaseFiles(release))


def source(name="m", versions=None, instances=1, declares=None, calls=None, **options):
    """`versions` maps each version to its fingerprint. A worker will load the spec `declares`."""
    found = ModelSource(
        name=name,
        directory=name,
        backend="python",
        config={"spec": msgspec.to_builtins(declares or spec())},
        fingerprints=dict(versions or {1: "first"}),
        instances=tuple(InstanceSpec(f"{name}_{number}") for number in range(instances)),
        options=ModelOptions(**options),
        mentions=calls,
    )
    return released(found)


def step(model, x="x", y="y", version=None):
    """A step that maps its model's `x` and `y` to these tensors of the ensemble."""
    return StepSpec(model, version, {"x": x}, {"y": y})


def ensemble(
    name, *steps, inputs=None, outputs=None, fingerprint="first", max_inflight_requests=0, **options
):
    def written(one):
        return {"name": one.name, "data_type": f"TYPE_{one.datatype}", "dims": list(one.dims)}

    config = {
        "name": name,
        "platform": ENSEMBLE,
        "max_batch_size": 8,
        "input": [written(one) | {"optional": one.optional} for one in inputs or [tensor()]],
        "output": [written(one) for one in outputs or [tensor("y")]],
        "ensemble_scheduling": {
            "max_inflight_requests": max_inflight_requests,
            "step": [
                {
                    "model_name": one.model,
                    "model_version": one.version or -1,
                    "input_map": one.inputs,
                    "output_map": one.outputs,
                }
                for one in steps
            ],
        },
    }
    found = ModelSource(
        name=name,
        directory=name,
        backend=ENSEMBLE,
        config=config,
        fingerprints={1: fingerprint},
        instances=(),
        options=ModelOptions(**options),
        uses=tuple(dict.fromkeys(one.model for one in steps)),
    )
    return released(found)


def spec_of(found):
    return msgspec.convert(found.config["spec"], ModelSpec)
