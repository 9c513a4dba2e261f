"""The `triton_python_backend_utils` API, apart from a backend."""

import json
import logging
import weakref

import numpy as np
import pytest

from shoal.ipc.shm.tensors import DTYPES
from shoal.workers.backends.python import pb_utils as pb

ONE = np.ones(1, np.float32)
X = {"name": "x", "data_type": "TYPE_FP32", "dims": [2]}


def request(**options):
    required = {
        "model_name": b"other",
        "inputs": [pb.Tensor("x", ONE)],
        "requested_output_names": [],
    }
    return pb.InferenceRequest(**required | options)


def test_a_tensor_describes_its_array():
    array = np.zeros((2, 3), np.float32)
    tensor = pb.Tensor(b"t", array)
    assert (tensor.name(), tensor.shape(), tensor.is_cpu()) == ("t", [2, 3], True)
    assert tensor.triton_dtype() == 11
    assert tensor.as_numpy() is array


@pytest.mark.parametrize(
    "array", [np.array([1, 2], object), np.array([b"1", b"2"]), np.array([1, 0, 2])[::2]]
)
def test_a_text_or_strided_array_can_be_reused_once_it_is_in_a_tensor(array):
    tensor, values = pb.Tensor("t", array), array.tolist()
    array[:] = 9
    assert tensor.as_numpy().tolist() == values


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pb.Tensor("t", None), "must be a NumPy array, not NoneType"),
        (lambda: pb.Tensor(None, ONE), "name must be a string"),
        (lambda: pb.InferenceResponse(pb.Tensor("t", ONE)), "a list of Tensors, not Tensor"),
        (lambda: pb.InferenceResponse([ONE]), "must be a Tensor, not ndarray"),
        (lambda: pb.InferenceResponse(error="no"), "must be a TritonError, not str"),
        (lambda: request(inputs=None), "inputs must be a list"),
        (lambda: request(inputs=[ONE]), "must be a Tensor"),
        (lambda: pb.Tensor("", None), "must be a NumPy array"),
        (lambda: pb.Tensor.from_dlpack(None, None), "name must be a string"),
        (lambda: pb.InferenceResponse(None), "a list of Tensors, not NoneType"),
        (lambda: pb.TritonError(None), "message must be a string"),
        (lambda: pb.TritonError("no", None), "code must be one such as"),
        (lambda: pb.TritonError("no", 99), "code must be one such as"),
        (lambda: request(requested_output_names=[None]), "name must be a string"),
        (lambda: request(request_id=None), "request_id must be a string"),
        (lambda: request(correlation_id=None), "correlation_id must be an int or a str"),
        (lambda: request(model_version=None), "model_version must be an int"),
        (lambda: request(model_version=1.5), "model_version must be an int"),
        (lambda: request(flags=None), "flags must be an int"),
        (lambda: request().set_flags(None), "flags must be an int"),
        (lambda: request(timeout=None), "timeout must be an int"),
        (lambda: request(timeout=-1), "timeout must not be negative"),
        (lambda: request(preferred_memory=None), "must be a PreferredMemory"),
        (lambda: request(trace=None), "trace must be"),
        (lambda: request().exec(None), "decoupled must be a bool"),
        (lambda: pb.PreferredMemory(None), "preferred_memory_type must be"),
        (lambda: pb.Logger.log("text", None), "level must be"),
        (lambda: pb.Logger.log("text", 1), "level must be"),
        (lambda: pb.Logger.log("text", "INFO"), "level must be"),
        (lambda: pb.Logger.log_info(None), "message must be a string"),
        (lambda: pb.MetricFamily("n", None, pb.MetricFamily.GAUGE), "description must be"),
        (lambda: pb.load_model("m", None), "config must be a string"),
        (lambda: pb.is_model_ready("m", None), "model_version must be a string"),
        (lambda: request(model_name=None), "model_name must be a string"),
        (lambda: request(requested_output_names="y"), "a list of names, not str"),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_type_error(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: request(inputs=[None]), "must be a Tensor, not NoneType"),
        (lambda: request(inputs=[pb.Tensor("x", ONE)] * 2), "'x' is given twice"),
        (lambda: request(requested_output_names=[""]), "must not be empty"),
        (lambda: pb.InferenceResponse([None]), "must be a Tensor, not NoneType"),
        (lambda: pb.Tensor("", ONE), "must not be empty"),
        (lambda: pb.Tensor("t", np.ones(1, complex)), "complex128 is not a tensor datatype"),
        (lambda: pb.Tensor("t", np.ma.array([1, 2], mask=[0, 1])), "has masked elements"),
        (lambda: pb.Tensor.from_dlpack("t", None), "from_dlpack needs"),
        (lambda: pb.load_model("m", files=1), "files must be a dict"),
    ],
)
def test_any_other_bad_argument_is_a_model_exception(call, message):
    with pytest.raises(pb.TritonModelException, match=message):
        call()


def test_the_objects_can_be_referred_to_weakly():
    for one in (pb.Tensor("t", ONE), pb.InferenceResponse(), request(), pb.TritonError("no")):
        assert weakref.ref(one)() is one


def test_a_response_keeps_what_it_was_given_at_the_time():
    tensors, parameters = [pb.Tensor("y", ONE)], {"k": np.float64(0.5)}
    response = pb.InferenceResponse(tensors, parameters=parameters)
    tensors.clear()
    parameters.clear()
    assert pb.get_output_tensor_by_name(response, "y").as_numpy().tolist() == [1]
    assert pb.get_output_tensor_by_name(response, "z") is None
    assert json.loads(response.parameters()) == {"k": 0.5}
    assert (response.has_error(), response.error()) == (False, None)


@pytest.mark.parametrize("parameters", [{1: "a"}, {"k": [1]}, {"k": None}])
def test_parameters_must_be_named_scalars(parameters):
    with pytest.raises(pb.TritonModelException, match="parameter"):
        pb.InferenceResponse(parameters=parameters)


def test_an_error_is_internal_unless_it_says_otherwise():
    assert pb.TritonError("no").code() == pb.TritonError.INTERNAL
    error = pb.TritonError(message=b"gone", code=pb.TritonError.NOT_FOUND)
    assert (error.message(), error.code()) == ("gone", pb.TritonError.NOT_FOUND)


def test_an_input_is_found_in_a_request_or_in_a_stand_in_for_one():
    class StandIn:
        inputs = request().inputs

    for each in (request(), StandIn()):
        assert pb.get_input_tensor_by_name(each, "x").as_numpy().tolist() == [1]
        assert pb.get_input_tensor_by_name(each, "missing") is None


@pytest.mark.parametrize(
    "call",
    [
        lambda: request().exec(),
        lambda: pb.MetricFamily(name="n", description="d", kind=pb.MetricFamily.COUNTER),
        lambda: pb.load_model("m"),
        lambda: pb.unload_model("m"),
        lambda: pb.is_model_ready("m"),
    ],
)
def test_what_needs_a_server_points_to_the_test_helper(call):
    with pytest.raises(pb.TritonModelException, match=r"in a test, use shoal\.testing"):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: request().get_response_sender(),
        lambda: request().set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE),
    ],
)
def test_a_request_that_a_model_built_cannot_be_answered_or_rescheduled(call):
    with pytest.raises(pb.TritonModelException, match="only a request that the server gave"):
        call()


def test_the_logger_writes_at_each_level_and_takes_a_percent_sign(caplog):
    caplog.set_level(logging.DEBUG, "shoal")
    log = pb.Logger
    for write in (log.log_verbose, log.log_info, log.log_warn, log.log_warning, log.log_error):
        write("100%s")
    log.log("100%s", log.ERROR)
    levels = [record.levelname for record in caplog.records]
    assert levels == ["DEBUG", "INFO", "WARNING", "WARNING", "ERROR", "ERROR"]
    assert set(caplog.messages) == {"100%s"}


@pytest.mark.parametrize(
    ("name", "number", "numpy_type"),
    [
        ("TYPE_BOOL", 1, np.bool_),
        ("TYPE_UINT64", 5, np.uint64),
        ("TYPE_INT8", 6, np.int8),
        ("TYPE_FP16", 10, np.float16),
        ("TYPE_STRING", 13, np.object_),
        ("TYPE_BF16", 14, DTYPES["BF16"].type),
    ],
)
def test_datatypes_have_tritons_names_and_numbers(name, number, numpy_type):
    assert np.dtype(pb.triton_string_to_numpy(name)) == numpy_type
    assert pb.triton_to_numpy_type(number) is numpy_type
    assert pb.numpy_to_triton_type(numpy_type) == number


def test_bytes_tensors_are_framed_by_length():
    framed = pb.serialize_byte_tensor(np.array([[b"a\0", "é"], [7, b""]], object))
    assert framed == b"\2\0\0\0a\0" + b"\2\0\0\0\xc3\xa9" + b"\1\0\0\x007" + b"\0\0\0\0"
    assert pb.deserialize_bytes_tensor(framed).tolist() == [b"a\0", b"\xc3\xa9", b"7", b""]
    with pytest.raises(ValueError, match="inside element 3"):
        pb.deserialize_bytes_tensor(framed[:-1])


def test_a_configuration_can_be_searched():
    config = {"input": [X], "model_transaction_policy": {"decoupled": True}}
    assert pb.get_input_config_by_name(config, "x") == X
    assert pb.get_output_config_by_name(config, "x") is None
    assert pb.using_decoupled_model_transaction_policy(config)
    assert not pb.using_decoupled_model_transaction_policy({})


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_input", [X | {"dims": [3]}], r"dims \[2\] in the configuration, but \[3\]"),
        ("add_input", [X | {"data_type": "TYPE_INT8"}], "TYPE_FP32 in the configuration"),
        ("add_output", [X | {"optional": True}], "cannot have 'optional'"),
        ("add_output", [{"dims": [1]}], "an output needs 'name'"),
        ("set_max_batch_size", [4], "max_batch_size 8, but the model allows only 4"),
        ("set_dynamic_batching", [], "has sequence_batching"),
        ("set_model_transaction_policy", [{"decoupled": False}], "decoupled True"),
    ],
)
def test_auto_completion_cannot_contradict_the_file(method, arguments, message):
    written = {"input": [X], "max_batch_size": 8, "sequence_batching": {}}
    written["model_transaction_policy"] = {"decoupled": True}
    with pytest.raises(ValueError, match=message):
        getattr(pb.ModelConfig(json.dumps(written)), method)(*arguments)


@pytest.mark.parametrize("shape", [(), (2, 3), (2, 0)])
@pytest.mark.parametrize("datatype", sorted(DTYPES.keys() - {"BYTES"}))
def test_dlpack_carries_every_numeric_datatype_without_a_copy(datatype, shape):
    array = np.ones(shape, DTYPES[datatype])
    tensor = pb.Tensor("t", array)
    for source in (tensor, tensor.to_dlpack()):
        result = pb.Tensor.from_dlpack("u", source).as_numpy()
        assert (result.dtype, result.shape, result.flags.writeable) == (array.dtype, shape, True)
        assert np.shares_memory(result, array) or not array.size


def test_dlpack_memory_lives_exactly_as_long_as_its_last_user():
    array = np.arange(3).astype(DTYPES["BF16"])
    memory = weakref.ref(array)
    unused, used = (pb.Tensor("t", array).to_dlpack() for _ in range(2))
    result = pb.Tensor.from_dlpack("u", used).as_numpy()
    del array, unused, used
    assert memory() is not None
    assert result.tolist() == [0, 1, 2]
    del result
    assert memory() is None


def test_dlpack_takes_strided_and_read_only_arrays():
    strided = np.arange(6).reshape(2, 3).T
    assert pb.Tensor.from_dlpack("t", strided).as_numpy().tolist() == strided.tolist()
    assert np.from_dlpack(pb.Tensor("t", np.frombuffer(b"\1\2", np.uint8))).tolist() == [1, 2]


def test_dlpack_refuses_strings_used_capsules_and_other_objects():
    with pytest.raises(pb.TritonModelException, match="BYTES"):
        pb.Tensor("t", np.array([b"a"], object)).to_dlpack()
    capsule = pb.Tensor("t", ONE).to_dlpack()
    pb.Tensor.from_dlpack("t", capsule)
    for source in (capsule, [1.0]):
        with pytest.raises(pb.TritonModelException, match="from_dlpack needs"):
            pb.Tensor.from_dlpack("t", source)
