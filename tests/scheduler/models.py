"""Models as values, for driving the core without a repository or a backend."""

import msgspec

from shoal.config.model import (
    ANY_SIZE,
    InstanceSpec,
    ModelOptions,
    ModelSource,
    ModelSpec,
    TensorSpec,
)

US = 10**3
MS = 10**6
SECOND = 10**9


def tensor(name="x", dims=(ANY_SIZE,), **traits):
    return TensorSpec(name, "UINT8", dims, **traits)


def spec(batching=None, max_rows=8, inputs=None):
    return ModelSpec("model", "python", max_rows, inputs or (tensor(),), (tensor("y"),), batching)


def source(name="m", versions=None, instances=1, declares=None, **options):
    """`versions` maps each version to its fingerprint. A worker will load the spec `declares`."""
    return ModelSource(
        name=name,
        directory=name,
        backend="python",
        config={"spec": msgspec.to_builtins(declares or spec())},
        fingerprints=dict(versions or {1: "first"}),
        instances=tuple(InstanceSpec(f"{name}_{number}") for number in range(instances)),
        options=ModelOptions(**options),
    )


def spec_of(found):
    return msgspec.convert(found.config["spec"], ModelSpec)
