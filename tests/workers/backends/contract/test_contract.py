"""What every backend must do. This is one file, so that one process builds each model once."""

import gc
import shutil
import weakref

import ml_dtypes
import numpy as np
import pytest

from shoal.config.datatypes import BYTES
from shoal.ipc.shm.tensors import DTYPES
from shoal.testing import Model, ShoalError
from tests.support.backends import Instance
from tests.support.configs import parameter
from tests.workers.backends.contract.blueprints import (
    ACCUMULATE,
    ECHO,
    LOOKUP,
    MAX_ROWS,
    MISCOUNT,
    RAGGED,
    STAIRS,
    TEXT,
    Ability,
    echo,
)
from tests.workers.backends.contract.samples import assert_echoed, pair, sample
from tests.workers.backends.contract.table import every

ECHOED = ("INPUT0", "INPUT1", "OUTPUT0", "OUTPUT1")
SEQUENCES = """sequence_batching { %s
    control_input { name: "START" control { int32_false_true: [0, 1000] } }
    state { input_name: "PAST" output_name: "NEXT" data_type: TYPE_INT32 dims: [1]
        initial_state { name: "zero" data_type: TYPE_INT32 dims: [1] zero_data: true } } }"""


def check_batch(model, *batch):
    for outputs, inputs in zip(model.infer_batch(batch), batch, strict=True):
        assert_echoed(outputs, inputs)


def extremes(datatype):
    dtype = DTYPES[datatype]
    if dtype.kind == "b":
        return np.array([[True, False, True]])
    limits = np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype)
    return np.array([[limits.min, 1, limits.max]], dtype)


@every(Ability.ECHOES)
def test_each_numeric_datatype_that_it_claims_is_exact(subject, load):
    model = load(echo(subject.numeric))
    one = {f"INPUT{index}": extremes(name) for index, name in enumerate(subject.numeric)}
    check_batch(model, one)
    check_batch(model, one, {name: np.tile(array[:, ::-1], (2, 1)) for name, array in one.items()})


@every(datatype=BYTES)
def test_strings_keep_every_byte(load):
    scalar = "dims: [1] reshape { shape: [] }"
    model = load(TEXT, INPUT0=scalar, OUTPUT0=scalar)
    texts = [[["é".encode()], [b""]], [[b"a\0b\0"]]]
    results = model.infer_batch([{"INPUT0": text} for text in texts])
    assert [outputs["OUTPUT0"].tolist() for outputs in results] == texts


@every()
def test_requests_of_several_rows_each_get_their_own(subject, load):
    model = load(subject.simplest)
    check_batch(model, sample(subject, 2, 3), sample(subject, 1, 3, 10), sample(subject, 4, 3, 20))
    check_batch(model, *(sample(subject, 1, 3, start=row) for row in range(MAX_ROWS)))


@every()
def test_shapes_may_grow_and_shrink_between_batches(subject, load):
    model = load(subject.simplest)
    for start, shape in enumerate([(2, 3), (1, 1), (4, 64), (3, 2), (1, 7)]):
        check_batch(model, sample(subject, *shape, start))
        check_batch(model, sample(subject, *shape, start), sample(subject, *shape, 100))


@every()
def test_without_a_batch_dimension_each_request_has_its_own_shape(subject, load, load_bare):
    batch = [sample(subject, 2, 3), sample(subject, 5, 1, 10), sample(subject, 2, 3, 20)]
    check_batch(load(subject.simplest, max_rows=0), *batch)
    responses = load_bare(subject.simplest, max_rows=0).execute(*batch)
    for response, inputs in zip(responses, batch, strict=True):
        assert_echoed(response.outputs, inputs)


@every(Ability.ECHOES)
def test_each_request_gets_the_outputs_that_it_asks_for(load_bare):
    model = load_bare(ECHO)
    batch = [(pair(2, 2), ["OUTPUT1"]), (pair(1, 2, start=9), ["OUTPUT0"])]
    for part in (batch, batch[:1], batch[1:]):
        responses = model.execute(*(model.request(*each) for each in part))
        for response, (inputs, (name,)) in zip(responses, part, strict=True):
            assert response.outputs[name].tolist() == inputs[f"INPUT{name[-1]}"].tolist()


@every(Ability.ECHOES, Ability.EMPTY)
def test_an_empty_tensor_gives_an_empty_output_and_harms_nothing(load):
    model = load(ECHO)
    check_batch(model, pair(2, 0))
    check_batch(model, pair(2, 0), pair(1, 0))
    check_batch(model, pair(2, 2))


@every(lacking=Ability.EMPTY)
def test_or_else_an_empty_tensor_is_refused_by_name_and_harms_nothing(load):
    model = load(ECHO)
    with pytest.raises(ShoalError, match=r"'INPUT0' has the shape \[2, 0\]"):
        model.infer(pair(2, 0))
    check_batch(model, pair(2, 2))


@every()
def test_reshape_is_the_models_view_alone(subject, load):
    reshaped = dict.fromkeys((*ECHOED, "input__0"), "dims: [2, 3] reshape { shape: [6] }")
    flat = [sample(subject, 2, 6), sample(subject, 1, 6, start=50)]
    batch = [{name: array.reshape(-1, 2, 3) for name, array in each.items()} for each in flat]
    check_batch(load(subject.simplest, **reshaped), *batch)


@every(Ability.ECHOES)
def test_length_buckets_pad_and_trim(load):
    more = "dynamic_batching {}" + parameter("shoal.pad_inputs", "INPUT0=0,INPUT1=7")
    model = load(ECHO, more + parameter("shoal.trim_outputs", "OUTPUT0=INPUT0"))
    short, long = model.infer_batch([pair(1, 1, start=2), pair(1, 3)])
    assert (short["OUTPUT0"].tolist(), short["OUTPUT1"].tolist()) == ([[1]], [[-2, 7, 7]])
    assert_echoed(long, pair(1, 3))


@every()
def test_warm_up_runs_the_model(subject, write, load_bare, closing, monkeypatch):
    kind, rows = type(load_bare(subject.simplest).backend), []
    execute = kind.execute

    def record(backend, requests):
        rows.append(sum(request.rows for request in requests))
        return execute(backend, requests)

    monkeypatch.setattr(kind, "execute", record)
    warmup = """model_warmup { name: "w" batch_size: 3 count: 2
        inputs { key: "INPUT0" value { data_type: TYPE_FP32 dims: [4] random_data: true } }
        inputs { key: "INPUT1" value { data_type: TYPE_INT32 dims: [4] zero_data: true } } }"""
    if subject.simplest is STAIRS:
        warmup = """model_warmup { name: "w" batch_size: 3 count: 2
            inputs { key: "input__0" value { data_type: TYPE_FP32 dims: [6] zero_data: true } } }"""
    model = closing.enter_context(Model(write(subject.simplest, warmup)))
    assert rows == [3, 3]
    check_batch(model, sample(subject, 1, 2))


@every()
@pytest.mark.parametrize("requests", [1, 2])
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_inputs_are_read_where_they_lie_and_neither_changed_nor_kept(
    subject, load_bare, requests, offset
):
    model = load_bare(subject.simplest)
    batch = [sample(subject, 2, 5, start=10 * index) for index in range(requests)]
    written = bytes(offset) + b"".join(one.tobytes() for each in batch for one in each.values())
    memory = np.frombuffer(written, np.uint8).copy()
    places = iter(np.split(memory[offset:], len(batch[0]) * requests))
    views = [
        {name: next(places).view(one.dtype).reshape(one.shape) for name, one in inputs.items()}
        for inputs in batch
    ]
    assert views[0][subject.simplest.inputs[0].name].flags.aligned == (not offset)
    responses = model.backend.execute([model.request(each) for each in views])
    for index, inputs in enumerate(batch):
        assert_echoed(responses[index].outputs, inputs)
    del responses, views, places
    model.backend.release_inputs()
    assert memory.tobytes() == written
    reference = weakref.ref(memory)
    del memory
    if reference() is not None:
        gc.collect()
    assert reference() is None


@every()
def test_one_requests_outputs_outlive_the_run_of_the_next(subject, load_bare):
    model = load_bare(subject.simplest, max_rows=0)
    batch = [sample(subject, 2, 2, start) for start in (0, 10, 20)]
    for response, inputs in zip(model.execute(*batch), batch, strict=True):
        assert_echoed(response.outputs, inputs)


@every(Ability.COMPUTES, Ability.REFUSES)
def test_a_bad_request_harms_no_other(load):
    model = load(LOOKUP)
    batch = [{"INPUT0": [[index, 0]]} for index in (1, 99, 2, 3)]

    def run(requests):
        """As the scheduler does: the requests of a batch that raises run again one at a time."""
        try:
            return model.infer_batch(requests)
        except Exception as error:
            return [error] if len(requests) == 1 else [run([one])[0] for one in requests]

    first, bad, *rest = run(batch)
    assert [one["OUTPUT0"].tolist() for one in (first, *rest)] == [[[n, 10]] for n in (11, 12, 13)]
    assert isinstance(bad, Exception)
    assert "index" in str(bad).lower() or "indices" in str(bad)


@every(Ability.COMPUTES, Ability.JOINS)
@pytest.mark.parametrize(("name", "rows"), [("OUTPUT0", 6), ("OUTPUT1", 2)])
def test_a_wrong_number_of_rows_is_an_error_with_both_counts(load_bare, name, rows):
    model = load_bare(MISCOUNT)
    batch = [model.request({"INPUT0": np.ones((size, 2), np.float32)}, [name]) for size in (2, 1)]
    with pytest.raises(ShoalError, match=f"output '{name}' has {rows} rows, but the batch had 3"):
        model.execute(*batch)


@every(Ability.COMPUTES)
@pytest.mark.parametrize("strategy", ["direct {}", "oldest {}"])
def test_each_sequence_has_its_own_state_and_controls(load, strategy):
    model = load(ACCUMULATE, SEQUENCES % strategy)

    def step(values, **fields):
        batch = [{"INPUT0": [[value]]} for value in values.values()]
        results = model.infer_batch(batch, sequence_ids=list(values), **fields)
        assert all(list(outputs) == ["OUTPUT0"] for outputs in results)
        return [outputs["OUTPUT0"].item() for outputs in results]

    assert step({1: 1, 2: 20, 3: 300}, sequence_start=True) == [1001, 1020, 1300]
    assert step({3: 5}) == [305]
    assert step({3: 5, 1: 2}) == [310, 3]
    assert step({2: 7}, sequence_start=True) == [1007]
    assert model.state(3)["PAST"].tolist() == [[310]]


@every(Ability.COMPUTES)
def test_ragged_inputs_share_a_batch(load):
    more = """dynamic_batching {}
        batch_input { kind: BATCH_ITEM_SHAPE target_name: "LENGTHS" data_type: TYPE_INT32
            source_input: "INPUT0" }
        batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "OUTPUT0"
            source_input: "INPUT0" }"""
    model = load(RAGGED, more, INPUT0="dims: [-1] allow_ragged_batch: true", OUTPUT0="dims: [-1]")
    values = [[[1, 2], [3, 4]], [[]], [[5, 6, 7]]]
    results = model.infer_batch([{"INPUT0": one} for one in values])
    assert [outputs["OUTPUT0"].tolist() for outputs in results] == values
    assert [outputs["OUTPUT1"].tolist() for outputs in results] == [[[2], [2]], [[0]], [[3]]]
    assert model.infer({"INPUT0": [[8]]})["OUTPUT0"].tolist() == [[8]]


@every(Ability.COMPUTES, Ability.SIGNATURE)
@pytest.mark.parametrize(
    ("written", "problem", "hint"),
    [
        ("dims: [-1, 2]", "repeats the batch dimension as axis 0", "write dims: [2]"),
        ("dims: [2] data_type: TYPE_FP32", "is TYPE_FP32 in the config", "data_type: TYPE_INT64"),
    ],
)
def test_a_config_that_contradicts_the_model_names_the_hint(load, written, problem, hint):
    with pytest.raises(ShoalError) as raised:
        load(LOOKUP, INPUT0=written)
    assert f"input 'INPUT0' {problem}" in raised.value.message
    assert hint in raised.value.message


@every(Ability.COMPUTES, Ability.SIGNATURE)
def test_a_size_that_the_model_fixes_is_completed_or_else_named(load, write):
    assert load(LOOKUP, INPUT0="dims: [-1]").config["input"][0]["dims"] == [2]
    with pytest.raises(ShoalError, match="has -1 on axis 0 of dims, but the model fixes it at 2"):
        Instance(write(LOOKUP, INPUT0="dims: [-1]"), auto_complete=False)


@every(Ability.FILE)
def test_a_missing_file_is_named(subject, write):
    directory = write(subject.simplest)
    shutil.rmtree(directory / "1")
    (directory / "1").mkdir()
    name = next(iter(subject.build(subject.simplest))).removeprefix("1/")
    with pytest.raises(ShoalError, match=name):
        Model(directory)


@every(Ability.FILE)
def test_a_file_that_is_no_model_is_named(subject, load):
    files = subject.build(subject.simplest)
    with pytest.raises((ShoalError, SyntaxError), match=next(iter(files)).removeprefix("1/")):
        load(subject.simplest, files=dict.fromkeys(files, "this is not a model"))
