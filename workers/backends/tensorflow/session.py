"""Opens a model in a session, as TensorFlow's C++ loader does.

A session runs the SavedModels of TensorFlow 1 and 2 alike, and has threads and GPU options of its
own.
"""

import json
import logging
from typing import Any, Final

from shoal.config.files import confined_path, read_text
from shoal.errors import Code, ConfigError, ShoalError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.tensorflow.formats import TensorFlowModel
from shoal.workers.backends.tensorflow.library import cause_of, import_tensorflow
from shoal.workers.backends.tensorflow.options import TensorFlowOptions

_log: Final = logging.getLogger(__name__)

_INIT_OPS: Final = ("parameters", "TF_INIT_OPS_FILE")
_MAX_INIT_OPS_BYTES: Final = 2**20


def open_session(context: Context, stored: TensorFlowModel, options: TensorFlowOptions) -> Any:
    tf = import_tensorflow()
    init_ops = _read_init_ops(context, options.init_ops_file) if options.init_ops_file else []
    session = tf.compat.v1.Session(graph=tf.Graph(), config=session_config(context, options))
    try:
        with session.graph.as_default():
            stored.restore(session)
        if init_ops:
            session.run(init_ops)
    except (tf.errors.OpError, ValueError, LookupError, RuntimeError) as error:
        session.close()
        raise ShoalError(f"cannot restore the model: {cause_of(error)}") from None
    return session


def session_config(context: Context, options: TensorFlowOptions) -> Any:
    config = import_tensorflow().compat.v1.ConfigProto(
        intra_op_parallelism_threads=options.intra_op_threads,
        inter_op_parallelism_threads=options.inter_op_threads,
        use_per_session_threads=options.per_session_threads,
        allow_soft_placement=options.soft_placement,
    )
    config.graph_options.optimizer_options.global_jit_level = options.xla_level
    # By default TensorFlow takes the whole GPU, which other workers share.
    config.gpu_options.allow_growth = not options.gpu_memory_fraction
    config.gpu_options.per_process_gpu_memory_fraction = options.gpu_memory_fraction
    if not _uses_gpu(context):
        config.device_count["GPU"] = 0
    return config


def load_op_libraries(context: Context, names: tuple[str, ...]) -> None:
    """Load each library from the version's folder, the model's folder, or the linker's path."""
    tf = import_tensorflow()
    for index, name in enumerate(names):
        paths = (context.version_directory / name, context.directory / name)
        try:
            tf.load_op_library(next((str(path) for path in paths if path.is_file()), name))
        except tf.errors.OpError as error:
            field = ("model_operations", "op_library_filename", index)
            raise ConfigError(f"cannot load {name!r}: {cause_of(error)}", field) from None


def _uses_gpu(context: Context) -> bool:
    """Return whether to run on a GPU. If that is unusable, only --cpu-fallback allows the CPU."""
    if not context.instance.devices:
        return False
    if import_tensorflow().config.list_physical_devices("GPU"):
        return True
    problem = (
        "TensorFlow cannot use the GPU; pip install 'tensorflow[and-cuda]' brings what it needs"
    )
    if not context.cpu_fallback:
        hint = "use kind: KIND_CPU, or start the server with --cpu-fallback=true"
        raise ShoalError(f"{problem}. To run on the CPU, {hint}", Code.UNAVAILABLE)
    _log.warning("model %r runs on the CPU: %s", context.model, problem)
    return False


def _read_init_ops(context: Context, name: str) -> list[str]:
    """Return the operations to run once at load, from the file that TF_INIT_OPS_FILE names."""
    path = confined_path(context.directory, str(context.version), name, _INIT_OPS)
    if not path.exists():
        path = confined_path(context.directory, "", name, _INIT_OPS)
    hint = 'put {"init_ops": ["NAME"]} in that file, in the folder of the version or of the model'
    try:
        content = json.loads(read_text(path, _MAX_INIT_OPS_BYTES))
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}", _INIT_OPS, hint) from None
    except ValueError as error:
        raise ConfigError(f"{name} is not JSON: {error}", _INIT_OPS, hint) from None
    match content:
        case {"init_ops": list(names)} if all(isinstance(each, str) for each in names):
            return names
    raise ConfigError(f"{name} has no list of init_ops", _INIT_OPS, hint)
