"""Loading and running SavedModels and GraphDefs."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from shoal.config.devices import GpuDevice
from shoal.testing import Code, Model, ShoalError
from shoal.workers.backends.tensorflow.options import read_options
from shoal.workers.backends.tensorflow.session import session_config
from tests.support.backends import Instance, write_model
from tests.support.configs import config_of, parameter
from tests.support.model_files.tensorflow_models import exported, saved_function

pytestmark = pytest.mark.backends

ROWS = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)
X_AND_Y = """max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: [2] }
    output { name: "y" data_type: TYPE_FP32 dims: [2] }"""


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture
def write(tmp_path):
    def write(files, config="", **parameters):
        config += "".join(parameter(*each) for each in parameters.items())
        return write_model(tmp_path / "m", f'backend: "tensorflow" {config}', files)

    return write


def infer(directory, **inputs):
    with Model(directory) as model:
        return {name: array.tolist() for name, array in model.infer(inputs).items()}


@cache
def with_signatures(*names):
    """The signature at index n multiplies by n + 2."""
    import tensorflow as tf

    def signature(factor):
        function = tf.function(lambda x: {"y": x * factor}, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([None, 2], name="x"))

    signatures = {name: signature(index + 2) for index, name in enumerate(names)}
    return exported(lambda path: tf.saved_model.save(tf.Module(), path, signatures))


def old_graph(tf):
    """y = 3x, as TensorFlow 1 would have it."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2], "x")
        y = tf.multiply(x, tf.compat.v1.Variable(3.0, use_resource=False), "y")
        tf.compat.v1.global_variables_initializer()
    return graph, x, y


def test_a_keras_model_needs_no_configuration_and_gives_its_own_predictions(tf, tmp_path):
    layers = tf.keras.layers
    own = tf.keras.Sequential([layers.Input([2], name="x"), layers.Dense(3, activation="softmax")])
    own.export(tmp_path / "m/1/model.savedmodel", verbose=False)
    with Model(tmp_path / "m") as model:
        (scores,) = model.infer({"x": ROWS}).values()
        config = model.config
    np.testing.assert_allclose(scores, own(ROWS), rtol=1e-6)
    assert (config["platform"], config["max_batch_size"]) == ("tensorflow_savedmodel", 4)
    assert [each["dims"] for each in config["input"] + config["output"]] == [[2], [3]]
    assert "dynamic_batching" in config


@pytest.mark.parametrize(
    ("names", "wanted", "factor"),
    [
        (("other", "serving_default"), "", 3),
        (("other", "serving_default"), "other", 2),
        (("only",), "", 2),
    ],
)
def test_the_signature_is_the_one_named_or_the_default_or_the_only(write, names, wanted, factor):
    directory = write(with_signatures(*names), TF_SIGNATURE_DEF=wanted)
    assert infer(directory, x=[[1, 2]]) == {"y": [[factor, 2 * factor]]}


def test_a_tensorflow_1_model_loads_by_its_tags(tf, write):
    def save(path):
        graph, x, y = old_graph(tf)
        old = tf.compat.v1
        with old.Session(graph=graph) as session:
            session.run("init")
            builder = old.saved_model.Builder(path)
            signature = old.saved_model.predict_signature_def({"in": x}, {"out": y})
            builder.add_meta_graph_and_variables(session, ["serve", "cpu"], {"predict": signature})
            builder.save()

    directory = write(exported(save), TF_GRAPH_TAG="serve, cpu")
    assert infer(directory, **{"in": [[1, 2]]}) == {"out": [[3, 6]]}


@pytest.mark.parametrize("place", ["init.json", "1/init.json"])
def test_a_graphdef_runs_its_init_ops(tf, write, place):
    files = {"1/model.graphdef": old_graph(tf)[0].as_graph_def().SerializeToString()}
    files[place] = '\ufeff{"init_ops":\r\n["init"]}'
    assert infer(write(files, X_AND_Y, TF_INIT_OPS_FILE="init.json"), x=[[1, 2]]) == {"y": [[3, 6]]}


@pytest.mark.parametrize(
    ("config", "words"),
    [("", "list both in config.pbtxt"), (X_AND_Y.replace('"y"', '"z"'), "'z' is not in the model")],
)
def test_a_graphdef_needs_its_tensors_listed(tf, write, config, words):
    files = {"1/model.graphdef": old_graph(tf)[0].as_graph_def().SerializeToString()}
    with pytest.raises(ShoalError, match=words):
        Model(write(files, config))


def test_a_table_is_filled_from_the_models_assets(tf, write, tmp_path):
    (vocabulary := tmp_path / "words.txt").write_text("fish\nshoal\n")
    index = tf.lookup.TextFileIndex
    source = (str(vocabulary), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(*source), -1)
    function = tf.function(lambda word: {"id": module.table.lookup(word)}, autograph=False)
    signature = function.get_concrete_function(tf.TensorSpec([None], tf.string, "word"))
    files = exported(lambda path: tf.saved_model.save(module, path, signature))
    vocabulary.unlink()
    assert infer(write(files), word=[[b"shoal"], [b"\xff"]]) == {"id": [[1], [-1]]}


def test_scalars_have_dims_of_1(tf, write):
    files = saved_function(lambda text: {"y": text + b"\0"}, text=([], tf.string))
    assert infer(write(files), text=[b"a"]) == {"y": [b"a\0"]}


def test_an_open_rank_is_taken_from_the_configuration(tf, write):
    files = saved_function(lambda x: {"y": -x}, x=(None, tf.float32))
    assert infer(write(files, X_AND_Y), x=[[1, 2]]) == {"y": [[-1, -2]]}
    with pytest.raises(ShoalError, match="how many axes its input 'x' has"):
        Model(write(files))


def test_a_value_that_an_operation_refuses_is_the_clients_error(tf, write):
    files = saved_function(lambda x: {"y": tf.strings.to_number(x)}, x=([None, 1], tf.string))
    with Model(write(files)) as model, pytest.raises(ShoalError, match=r"convert.*five") as raised:
        model.infer({"x": [["five"]]})
    assert raised.value.code == Code.INVALID_ARG
    assert "File " not in raised.value.message


@pytest.mark.parametrize(
    ("config", "parameters", "words"),
    [
        ("", {}, "TF_SIGNATURE_DEF to one of 'a', 'b'"),
        ("", {"TF_SIGNATURE_DEF": "c"}, "no signature 'c'"),
        ("", {"TF_GRAPH_TAG": "train"}, "its graphs are tagged 'serve'"),
        ("", {"TF_NUM_INTRA_THREADS": "x"}, "TF_NUM_INTRA_THREADS cannot be 'x'"),
        ("", {"TF_SIGNATURE_DEF": "a", "TF_INIT_OPS_FILE": "no.json"}, "cannot read no.json"),
        ("", {"TF_SIGNATURE_DEF": "a", "TF_INIT_OPS_FILE": "../../x"}, "outside the model's"),
        ('model_operations { op_library_filename: "no.so" }', {}, "cannot load 'no.so'"),
    ],
)
def test_a_mistake_names_its_hint(write, config, parameters, words):
    files = with_signatures("only") if config else with_signatures("a", "b")
    with pytest.raises(ShoalError) as raised:
        Model(write(files, config, **parameters))
    assert words in raised.value.message


def test_a_saved_model_outside_its_folder_is_pointed_out(write):
    files = {f"1/{Path(name).name}": data for name, data in with_signatures("only").items()}
    with pytest.raises(ShoalError, match=r"move .* into the folder 1/model\.savedmodel"):
        Model(write(files))


@pytest.mark.parametrize("name", ["model.keras", "net.h5"])
def test_a_keras_file_gets_the_call_that_exports_it(write, name):
    with pytest.raises(ShoalError, match=r'model\.export\(".*/1/model\.savedmodel"\)'):
        Model(write({f"1/{name}": b""}))


def test_threads_and_gpu_memory_are_shared_with_other_workers(write):
    context = replace(Instance(write(with_signatures("only"))).backend.context, cores=3)

    def configured(text="", **settings):
        own = replace(context, settings=settings)
        return session_config(own, read_options(own, config_of(text)))

    default = configured()
    assert (default.intra_op_parallelism_threads, default.inter_op_parallelism_threads) == (3, 3)
    assert default.gpu_options.allow_growth
    assert default.device_count == {"GPU": 0}
    assert configured(parameter("TF_NUM_INTRA_THREADS", 2)).intra_op_parallelism_threads == 2
    gpu = configured(**{"gpu-memory-fraction": "0.25"}).gpu_options
    assert (gpu.allow_growth, gpu.per_process_gpu_memory_fraction) == (False, 0.25)
    with pytest.raises(ShoalError, match="gpu-memory-fraction cannot be '2'"):
        configured(**{"gpu-memory-fraction": "2"})


def test_an_instance_whose_gpu_is_out_of_reach_needs_leave_to_use_the_cpu(write, caplog):
    context = Instance(write(with_signatures("only"))).backend.context
    on_gpu = replace(context.instance, kind="GPU", devices=(GpuDevice("GPU-1", 0),))
    context = replace(context, instance=on_gpu)
    options = read_options(context, config_of(""))
    with pytest.raises(ShoalError, match=r"tensorflow\[and-cuda\].*--cpu-fallback=true"):
        session_config(context, options)
    assert session_config(replace(context, cpu_fallback=True), options).device_count == {"GPU": 0}
    assert "runs on the CPU" in caplog.text
