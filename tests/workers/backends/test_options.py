"""Every backend reads its options by the same rules."""

import pytest

from shoal.config.model import InstanceSpec
from shoal.errors import ConfigError, ShoalError
from shoal.workers.backends import Context
from shoal.workers.backends.fil import options as fil
from shoal.workers.backends.identity import IdentityBackend
from shoal.workers.backends.llm.engines import model_json
from shoal.workers.backends.llm.engines.transformers import TransformersEngine
from shoal.workers.backends.onnx import options as onnx
from shoal.workers.backends.onnx.accelerators import read_accelerators
from shoal.workers.backends.openvino import options as openvino
from shoal.workers.backends.pytorch import options as pytorch
from shoal.workers.backends.tensorflow import options as tensorflow
from shoal.workers.backends.tensorrt import options as tensorrt
from tests.support.configs import config_of, parameter

CORES = 6


def read_cuda(context, config):
    return read_accelerators(context, config, on_gpu=True).cuda


def read_llm(context, config):
    path = {model_json.MODEL_PATH: {"string_value": "org/m"}}
    return TransformersEngine(context, config | {"parameters": config["parameters"] | path})


# Each case is a backend's reader, one of its options, and a way to see what the option became.
BOOLEAN_PARAMETERS = [
    (fil.read_options, "predict_proba", lambda options: options.gives_probabilities),
    (onnx.read_options, "enable_mem_arena", lambda options: options.memory_arena),
    (read_cuda, "do_copy_in_default_stream", lambda cuda: "True" in cuda.values()),
    (openvino.read_options, "RESHAPE_IO_LAYERS", lambda options: options.reshapes),
    (pytorch.read_options, "INFERENCE_MODE", lambda options: options.inference_mode),
    (tensorflow.read_options, "TF_USE_PER_SESSION_THREADS", lambda one: one.per_session_threads),
]
NUMBER_PARAMETERS = [
    (fil.read_options, "cpu_nthread", lambda options: options.threads),
    (IdentityBackend, "creation_delay_sec", lambda backend: backend._creation_delay_s),
    (onnx.read_options, "intra_op_thread_count", lambda options: options.intra_op_threads),
    (read_cuda, "gpu_mem_limit", lambda cuda: int(cuda.get("gpu_mem_limit", 0))),
    (
        openvino.read_options,
        "INFERENCE_NUM_THREADS",
        lambda options: options.properties["INFERENCE_NUM_THREADS"],
    ),
    (pytorch.read_options, "NUM_THREADS", lambda options: options.intra_op_threads),
    (tensorflow.read_options, "TF_NUM_INTRA_THREADS", lambda options: options.intra_op_threads),
]
BOOLEAN_SETTINGS = [
    (tensorflow.read_options, "allow-soft-placement", lambda options: options.soft_placement),
    (tensorrt.read_options, "version-compatible", lambda options: options.version_compatible),
]
READERS = [
    IdentityBackend,
    read_llm,
    *(one.read_options for one in (fil, onnx, openvino, pytorch, tensorflow, tensorrt)),
]
SPELLINGS = {
    **dict.fromkeys(("true", "TRUE", "on", "Yes", "1", " true "), True),
    **dict.fromkeys(("false", "False", "OFF", "no", "0", " 0 "), False),
}


def cases(table):
    return pytest.mark.parametrize(("reader", "key", "value_of"), table, ids=[t[1] for t in table])


@pytest.fixture
def read(tmp_path):
    def read(reader, parameters=None, settings=None):
        context = Context("m", 1, tmp_path, InstanceSpec("m_0"), CORES, settings or {})
        text = "".join(parameter(*pair) for pair in (parameters or {}).items())
        return reader(context, config_of(text))

    return read


@cases(BOOLEAN_PARAMETERS)
def test_a_boolean_parameter_has_the_same_spellings(read, reader, key, value_of):
    assert {text: value_of(read(reader, {key: text})) for text in SPELLINGS} == SPELLINGS


@cases(BOOLEAN_SETTINGS)
def test_a_setting_follows_the_same_rules_and_its_error_names_the_flag(read, reader, key, value_of):
    assert {text: value_of(read(reader, settings={key: text})) for text in SPELLINGS} == SPELLINGS
    assert value_of(read(reader, settings={key: " "})) == value_of(read(reader))
    with pytest.raises(ShoalError, match=f"--backend-config: {key} cannot be 'x'; use \"true\""):
        read(reader, settings={key: "x"})


@cases(NUMBER_PARAMETERS)
@pytest.mark.parametrize("text", ["2", "+2", "2.0", " 02 ", "\N{FULLWIDTH DIGIT TWO}"])
def test_a_whole_number_has_the_same_spellings(read, reader, key, value_of, text):
    assert value_of(read(reader, {key: text})) == 2


@cases(BOOLEAN_PARAMETERS + NUMBER_PARAMETERS)
@pytest.mark.parametrize("text", ["", " "])
def test_a_blank_parameter_is_not_set(read, reader, key, value_of, text):
    assert value_of(read(reader, {key: text})) == value_of(read(reader))


@cases(BOOLEAN_PARAMETERS + NUMBER_PARAMETERS)
def test_a_bad_value_names_its_parameter_and_has_a_hint(read, reader, key, value_of):
    with pytest.raises(ConfigError) as raised:
        read(reader, {key: "2GB"})
    assert raised.value.message == f"{key} cannot be '2GB'"
    assert raised.value.field == ("parameters", key, "string_value")
    assert raised.value.hint


@pytest.mark.parametrize("reader", READERS)
def test_only_a_parameter_that_is_set_and_unknown_gets_a_warning(read, reader, caplog):
    read(reader, {"odd": "1", "blank": "", "shoal.retry": "true"})
    assert [record.args[0] for record in caplog.records] == ["odd"]


def test_a_language_model_takes_a_templates_placeholder_as_not_set(read, caplog):
    read(read_llm, {"odd": "${odd}"})
    assert not caplog.records


def test_tensorrt_refuses_several_gpus_only_when_they_are_asked_for(read):
    for text, is_on in SPELLINGS.items():
        if is_on:
            with pytest.raises(ConfigError, match="on one GPU"):
                read(tensorrt.read_options, {"enable_multi_device": text})
        else:
            read(tensorrt.read_options, {"enable_multi_device": text})


@pytest.mark.parametrize("text", ["abc", "nan", "1.5"])
def test_a_bad_memory_fraction_is_told_its_range(read, text):
    with pytest.raises(ShoalError, match="write a number from 0 to 1"):
        read(tensorflow.read_options, settings={"gpu-memory-fraction": text})
