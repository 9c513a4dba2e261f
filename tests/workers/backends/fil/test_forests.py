"""XGBoost, LightGBM and Treelite models give the same answers as their own libraries."""

import json
import re
import struct

import numpy as np
import pytest

from shoal.testing import Model, ShoalError
from tests.support.backends import write_model
from tests.support.configs import parameter
from tests.support.model_files.tree_models import FEATURES, LABELS, ROWS, saved, trained

pytestmark = pytest.mark.backends

LIBRARIES = pytest.mark.parametrize("library", ["xgboost", "lightgbm", "sklearn"])


@pytest.fixture
def load(tmp_path):
    def load(source, dims=None, more="", **parameters):
        """`source` is an estimator or files. With `dims`, the tensors are listed."""
        if not isinstance(source, dict):
            model_type, source = saved(source)
            parameters.setdefault("model_type", model_type)
        config = f'backend: "fil" {more}\n'
        config += "".join(parameter(*each) for each in parameters.items())
        if dims:
            config += f"""max_batch_size: 512
                input {{ name: "input__0" data_type: TYPE_FP32 dims: [{FEATURES}] }}
                output {{ name: "output__0" data_type: TYPE_FP32 dims: {dims} }}"""
        return Model(write_model(tmp_path / "m", config, source))

    return load


def predict(model, rows=ROWS, output="output__0"):
    with model:
        result = model.infer({"input__0": rows})[output]
    assert result.dtype == np.float32
    return result


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.float32(expected), rtol=1e-5, atol=1e-5, strict=True)


@LIBRARIES
def test_a_regressor_gives_its_librarys_values_with_nan_as_missing(load, library):
    forest = trained(library, "regression")
    assert_close(predict(load(forest, [1], output_class="false")), forest.predict(ROWS))


@LIBRARIES
@pytest.mark.parametrize(("task", "classes"), [("binary", 2), ("multi-class", 3)])
@pytest.mark.parametrize("key", ["output_class", "is_classifier"])
def test_a_classifier_gives_its_librarys_classes_or_probabilities(
    load, library, task, classes, key
):
    forest = trained(library, task)
    assert_close(predict(load(forest, [1], **{key: "true"})), forest.predict(ROWS))
    model = load(forest, [classes], predict_proba="true", **{key: "true"})
    assert_close(predict(model), forest.predict_proba(ROWS))


@LIBRARIES
def test_one_probability_of_a_binary_classifier_is_that_of_class_1(load, library):
    forest = trained(library, "binary")
    model = load(forest, [1], output_class="true", predict_proba="true")
    assert_close(predict(model), forest.predict_proba(ROWS)[:, 1])


@LIBRARIES
def test_the_threshold_decides_a_binary_class(load, library):
    forest = trained(library, "binary")
    expected = forest.predict_proba(ROWS)[:, 1] > 0.7
    assert (expected != forest.predict(ROWS)).any()
    model = load(forest, [1], output_class="true", threshold="0.7")
    assert_close(predict(model), expected)


def test_an_objective_that_predicts_only_classes_still_gives_probabilities(load):
    forest = trained("xgboost", "multi-class", objective="multi:softmax")
    assert_close(predict(load(forest, [3], predict_proba="true")), forest.predict_proba(ROWS))


@pytest.mark.parametrize("setting", ["zero_as_missing", "linear_tree"])
def test_lightgbms_own_features_are_kept(load, setting):
    forest = trained("lightgbm", "regression", **{setting: True})
    rows = np.nan_to_num(ROWS)
    assert_close(predict(load(forest), rows), forest.predict(rows))


def test_categories_are_given_as_their_codes(load):
    from xgboost import XGBRegressor

    rows = np.float32([[code % 5, 0] for code in range(50)])
    forest = XGBRegressor(n_estimators=3, feature_types=["c", "q"], enable_categorical=True)
    forest.fit(rows, rows[:, 0] % 2)
    assert_close(predict(load(forest), rows), forest.predict(rows))


def test_several_targets_each_have_a_column(load):
    from xgboost import XGBRegressor

    forest = XGBRegressor(n_estimators=3).fit(ROWS, ROWS[:, 2:4])
    assert_close(predict(load(forest)), forest.predict(ROWS))


@pytest.mark.parametrize(("task", "dims"), [("binary", [7]), ("multi-class", [3, 7])])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
@pytest.mark.parametrize("flat", [False, True])
def test_shapley_values_add_up_to_the_librarys_margins(load, library, task, dims, flat):
    forest = trained(library, task)
    dims = [int(np.prod(dims))] if flat else dims
    more = f'output {{ name: "treeshap_output" data_type: TYPE_FP32 dims: {dims} }}'
    values = predict(load(forest, [1], more, output_class="true"), output="treeshap_output")
    assert list(values.shape[1:]) == dims
    raw = {"output_margin" if library == "xgboost" else "raw_score": True}
    margins = forest.predict(ROWS, **raw).reshape(len(ROWS), -1)
    assert_close(values.reshape(len(ROWS), -1, FEATURES + 1).sum(axis=2), margins)


def test_linear_trees_have_no_shapley_values(load):
    forest = trained("lightgbm", "regression", linear_tree=True)
    with pytest.raises(ShoalError, match="or for linear trees"):
        load(forest, more='output { name: "treeshap_output" }')


def test_the_configuration_is_completed(load):
    with load(saved(trained("lightgbm", "multi-class"))[1], predict_proba="true") as model:
        config = model.config
    tensors = [(each["name"], each["dims"]) for each in config["input"] + config["output"]]
    assert tensors == [("input__0", [FEATURES]), ("output__0", [3])]
    assert config["max_batch_size"] == 32768
    assert "dynamic_batching" in config


@pytest.mark.parametrize(
    ("model_type", "name", "form"),
    [
        ("xgboost_ubj", "xgboost.ubj", "ubj"),
        ("xgboost", "xgboost.model", "ubj"),
        ("xgboost", "own.bst", "json"),
    ],
)
def test_xgboosts_files_are_told_apart_by_content(load, model_type, name, form):
    forest = trained("xgboost", "regression")
    files = {f"1/{name}": bytes(forest.get_booster().save_raw(form))}
    more = f'default_model_filename: "{name}"' if name == "own.bst" else ""
    model = load(files, [1], more, model_type=model_type)
    assert_close(predict(model), forest.predict(ROWS))


def test_xgboosts_old_binary_format_loads(load):
    """Written here, since XGBoost no longer can: one tree, 0.5 + (x[0] < 1 ? 10 : 20)."""
    content = struct.pack("<fIiiiIII104x", 0.5, FEATURES, 0, 0, 0, 1, 7, 1)
    for name in (b"reg:squarederror", b"gbtree"):
        content += struct.pack("<Q", len(name)) + name
    content += struct.pack("<iiiiqii128x", 1, 1, FEATURES, 0, 0, 1, 0)
    content += struct.pack("<6i124x", 1, 3, 0, 1, FEATURES, 0)
    for node in ((-1, 1, 2, 0, 1), (-(2**31), -1, -1, 0, 10), (0, -1, -1, 0, 20)):
        content += struct.pack("<iiiIf", *node)
    content += struct.pack("<fffi", 0, 1, 0, 0) * 3 + struct.pack("<i", 0)
    rows = np.float32([[0] * FEATURES, [2] * FEATURES])
    model = load({"1/xgboost.model": content}, [1], model_type="xgboost")
    assert predict(model, rows).tolist() == [10.5, 20.5]


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_file_that_windows_saved_loads(load, library, encoding):
    forest = trained(library, "regression")
    ((name, text),) = saved(forest)[1].items()
    if library == "xgboost":
        text = json.dumps(json.loads(text), indent="\t")
    model = load({name: text.replace("\n", "\r\n").encode(encoding)})
    assert_close(predict(model), forest.predict(ROWS))


@LIBRARIES
def test_half_a_file_is_refused_by_name(load, library):
    ((name, content),) = saved(trained(library, "binary"))[1].items()
    with pytest.raises(ShoalError, match=f"cannot load {name}: .") as raised:
        load({name: content[: len(content) // 2]})
    assert "Stack trace" not in raised.value.message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_type": "catboost"}, "use one of xgboost, xgboost_json, "),
        (
            {"model_type": "lightgbm"},
            'checkpoint.tl is there, for model_type "treelite_checkpoint"',
        ),
        ({"threshold": "nan"}, "threshold cannot be 'nan'"),
        ({"output_class": "maybe"}, "output_class cannot be 'maybe'"),
        ({"dims": [1], "predict_proba": "true"}, "write dims: [3], or change output_class"),
        ({"more": 'input { name: "input__0" dims: [5] }'}, "the model fixes it at 6"),
        ({"more": 'input { name: "input__0" data_type: TYPE_FP64 }'}, "data_type: TYPE_FP32"),
        ({"more": 'output { name: "treeshap_output" }'}, "cannot be computed by Treelite"),
    ],
)
def test_a_mistake_names_its_hint(load, fields, words):
    with pytest.raises(ShoalError) as raised:
        load(trained("sklearn", "multi-class"), **fields)
    assert words in raised.value.message


@pytest.mark.parametrize("more", ["", 'default_model_filename: "model.pkl"'])
def test_a_pickle_is_refused_with_the_way_to_convert_it(load, more):
    with pytest.raises(ShoalError, match=r"treelite\.sklearn\.import_model"):
        load({"1/model.pkl": b"\x80\x04N."}, more=more)


def test_parameters_that_only_tune_speed_get_a_warning(load, caplog):
    forest = trained("xgboost", "binary")
    model = load(forest, [1], output_class="true", algo="ALGO_AUTO", cpu_nthread="1", tpyo="1")
    assert (predict(model) == LABELS["binary"]).mean() > 0.8
    assert [record.args[0] for record in caplog.records] == ["algo", "tpyo"]


@LIBRARIES
def test_without_a_batch_dimension_a_request_may_have_no_rows(load, library):
    more = """input { name: "input__0" data_type: TYPE_FP32 dims: [-1, 6] }
        output { name: "output__0" data_type: TYPE_FP32 dims: [-1] }"""
    forest = trained(library, "regression")
    assert predict(load(forest, more=more), ROWS[:0]).shape == (0,)
    assert_close(predict(load(forest, more=more)), forest.predict(ROWS))


def test_axes_of_size_1_are_dropped_as_in_triton_but_never_that_of_the_rows(load):
    forest = trained("xgboost", "regression")
    assert predict(load(forest, [1]), ROWS[:1]).shape == (1,)
    assert predict(load(forest, [1, 1])).shape == (len(ROWS),)
    assert predict(load(forest, "[1, 1] reshape { shape: [1] }")).shape == (len(ROWS), 1, 1)


@pytest.mark.parametrize("older", ["true", "false"])
def test_output_class_comes_before_is_classifier_as_in_triton(load, older):
    forest, newer = trained("xgboost", "binary"), str(older == "false")
    expected = forest.predict(ROWS) if older == "true" else forest.predict_proba(ROWS)[:, 1]
    assert_close(predict(load(forest, [1], output_class=older, is_classifier=newer)), expected)


def test_a_written_zero_keeps_batching_off(load):
    forest = trained("xgboost", "regression")
    model = load(forest, more="max_batch_size: 0")
    assert model.config["max_batch_size"] == 0
    assert_close(predict(model), forest.predict(ROWS))


def test_a_score_beyond_fp32_is_an_error(load):
    _, files = saved(trained("lightgbm", "regression"))
    huge = re.sub(
        r"(?m)^leaf_value=.*",
        lambda line: re.sub(r"[-0-9.][-0-9.e]*(?= |$)", "1e300", line[0]),
        files["1/model.txt"],
    )
    with pytest.raises(ShoalError, match=r"'output__0' has the value .*, which FP32 cannot hold"):
        predict(load({"1/model.txt": huge}))
