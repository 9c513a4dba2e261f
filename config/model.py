"""What the three kinds of process know about a model.

A scan of the repository gives a `ModelSource`: the configuration as written, with defaults. Only
a backend can say what its model file adds to that, so the `ModelSpec` that requests are checked
against is built by the worker.
"""

from typing import Any

from msgspec import Struct, structs

from shoal.config.devices import Device
from shoal.config.scheduling import (
    Batching,
    BatchInput,
    BatchOutput,
    Padding,
    ResourceClaim,
    Sequences,
)

Config = dict[str, Any]
"""A model configuration in the JSON form that Triton shows to clients and to Python models."""

Shape = tuple[int, ...]
ANY_SIZE = -1
ENSEMBLE = "ensemble"  # The `backend` of a source that has steps, and no instances.


class TensorSpec(Struct, frozen=True):
    name: str
    datatype: str
    dims: Shape  # As clients see it, without the batch dimension.
    reshape: Shape | None = None  # As the model sees it, where that differs.
    optional: bool = False
    ragged: bool = False
    labels: tuple[str, ...] = ()
    is_shape: bool = False  # TensorRT's shape tensor. An input may come without a batch dimension.


class WarmupInput(Struct, frozen=True):
    name: str
    datatype: str
    dims: Shape
    random: bool = False
    data_file: str = ""  # Relative to the model's `warmup` folder. Zeros if not set or random.


class Warmup(Struct, frozen=True):
    name: str
    rows: int
    count: int
    inputs: tuple[WarmupInput, ...]


class StepSpec(Struct, frozen=True):
    """One step of an ensemble."""

    model: str
    version: int | None  # None follows the model's default.
    inputs: dict[str, str]  # The step's input name → the ensemble's name for the tensor.
    outputs: dict[str, str]  # The step's output name → the ensemble's name for the tensor.


class ModelSpec(Struct, frozen=True):
    """The complete and valid configuration of one model version."""

    name: str
    platform: str  # As the metadata reports it: the config's platform, or else its backend.
    max_batch_size: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    batching: Batching | None = None
    decoupled: bool = False
    warmups: tuple[Warmup, ...] = ()
    config_json: str = "{}"
    steps: tuple[StepSpec, ...] = ()  # Of an ensemble, in the order that they were written.
    max_inflight_requests: int = 0  # At each step, over all requests; 0 is no limit.
    iterative: bool = False  # Whether each request is a sequence of its own.
    has_ready_hook: bool = False
    sequences: Sequences | None = None  # Always comes with `batching`.
    batch_inputs: tuple[BatchInput, ...] = ()
    batch_outputs: tuple[BatchOutput, ...] = ()
    padding: Padding | None = None
    splits_oversized: bool = False
    cached: bool = False  # Whether it asks for the response cache, and can use it.
    repeatable: bool = False  # Whether running a request twice does no harm: see `Backend`.
    squeezes_outputs: bool = False  # As `Backend` has it.

    def client_shape(self, tensor: TensorSpec) -> Shape:
        return (ANY_SIZE, *tensor.dims) if self.max_batch_size else tensor.dims

    def takes_requests_for(self, other: "ModelSpec") -> bool:
        """Whether a request that was checked against `other` is valid for this one."""
        fields = "max_batch_size", "inputs", "outputs", "decoupled", "iterative"
        alike = all(getattr(self, field) == getattr(other, field) for field in fields)
        return alike and (self.sequences is None) == (other.sequences is None)


class InstanceSpec(Struct, frozen=True):
    """One worker process. Its name does not depend on how many others there are."""

    name: str
    kind: str = "CPU"  # As Python models see it in `model_instance_kind`.
    claim: ResourceClaim = ResourceClaim()
    devices: tuple[Device, ...] = ()  # All that it sees: one, unless its kind is MODEL.
    ordinal: int = 0  # Its GPU's number in `gpus`. Inside the worker, that GPU is device 0.
    cores: tuple[int, ...] = ()  # The CPUs that it is pinned to, if it is.
    profiles: tuple[str, ...] = ()  # TensorRT's optimisation profiles, as the group names them.
    exclusive: bool = False  # Whether its slice is reserved for its model.


class SliceChoice(Struct, frozen=True):
    name: str  # A slice's UUID, or a profile such as "1g.10gb".
    count: int = 0  # 0 is all that there are.

    @property
    def is_uuid(self) -> bool:
        return self.name.startswith("MIG-")


class PlacementRequest(Struct, frozen=True):
    """Where one instance group asks to run. The scheduler places it: see `config.placement`."""

    kind: str  # As it was written, without KIND_.
    slices: tuple[SliceChoice, ...] = ()
    exclusive: bool = False
    profiles: tuple[str, ...] = ()
    no_gpu_reason: str = ""  # Why its backend, as installed, can use no GPU.


class ModelOptions(Struct, frozen=True):
    """The `shoal.` parameters that can change without restarting a worker."""

    execution_timeout_ns: int = 3600 * 10**9  # 0 is no limit.
    load_timeout_ns: int = 600 * 10**9
    retry: bool | None = None  # None leaves it to the backend: see `allows_retry`.
    stop_first: bool = False
    traffic: tuple[tuple[int, int], ...] = ()  # (version, weight), for unversioned requests.
    latency_target_ns: int = 0  # 0 is none.
    idle_unload_ns: int = 0  # 0 is never.
    sequence_drain_ns: int = 600 * 10**9  # How long sequences may keep a replaced worker.
    send_ahead: bool | None = None  # None leaves it to the scheduler.
    stream_drain_ns: int = 600 * 10**9  # How long streams may keep a replaced generation.

    def allows_retry(self, spec: ModelSpec) -> bool:
        """Whether a request that may already have run can be run again."""
        return spec.repeatable if self.retry is None else self.retry


class ConfigText(Struct, frozen=True):
    """Where a configuration was written, for pointing at the line that an error is about."""

    path: str = ""
    text: str = ""


class PinnedFile(Struct, frozen=True):
    """A file that the release store had no room for, and that workers read where it is."""

    path: str  # Absolute, with no link in it.
    identity: tuple[int, ...]  # What `stat` said of it when it was read. Any write changes this.
    raw_path: bytes = b""  # Only if the path is not UTF-8, so that `path` cannot spell it exactly.


class FolderAbove(Struct, frozen=True):
    """A folder above a model's working folder, which stands in for a real one."""

    path: bytes
    original: bytes
    own: tuple[bytes, ...]  # The entries that belong to the release.


class ReleaseFiles(Struct, frozen=True):
    """What a worker must know about the snapshot that it runs from."""

    release: str = ""  # A hash of the model's files and configuration.
    pinned: tuple[PinnedFile, ...] = ()
    shared: tuple[bytes, ...] = ()  # Paths that are not the release's own copy: never write to one.
    above: tuple[FolderAbove, ...] = ()
    environment: str = ""  # Where its environment is, be it the worker's own or an engine's.
    environment_digest: str = ""  # Of the environment's archive, if it has one.


class ModelSource(Struct, frozen=True):
    """A model's configuration, and where its files are."""

    name: str
    directory: str
    backend: str
    config: Config
    # The versions that the policy selects. A version is loaded anew if its fingerprint changes.
    fingerprints: dict[int, str]
    instances: tuple[InstanceSpec, ...]
    options: ModelOptions = ModelOptions()
    labels: dict[str, tuple[str, ...]] = {}  # By output name.
    origin: ConfigText = ConfigText()
    warnings: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()  # The models that an ensemble's steps name, each once.
    environment: str = ""  # The folder or archive of the Python environment that it runs in.
    backend_file: str = ""  # The code of its backend, if that is one in `--backend-directory`.
    placement_requests: tuple[
        PlacementRequest, ...
    ] = ()  # One for each group. Until placed, `instances` have no devices.
    # A draft's paths lead into the repository. No worker may run it until it has a snapshot.
    draft: bool = False
    files: ReleaseFiles = ReleaseFiles()
    # None unless its code makes calls to other models. Then the words in its code and parameters
    # that could be their names.
    mentions: tuple[str, ...] | None = None

    @property
    def on_devices(self) -> bool:
        return any(instance.devices for instance in self.instances)

    def with_files_of(self, other: "ModelSource") -> "ModelSource":
        """These settings, for a worker that reads the snapshot of `other`."""
        return structs.replace(
            self,
            directory=other.directory,
            environment=other.environment,
            backend_file=other.backend_file,
            files=other.files,
        )


class BrokenModel(Struct, frozen=True):
    """A model that one scan found but could not read."""

    name: str
    reason: str


class Override(Struct, frozen=True):
    """What a load request puts in place of the repository's files."""

    config_json: str
    directory: str = ""  # The private folder that holds its uploaded files, if it sent any.
