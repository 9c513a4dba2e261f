"""One interface over the three libraries. docs/forests.md has the measurements that chose them.

A file that a library refuses is a `ValueError`.
"""

import json
import re
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from shoal.errors import ShoalError
from shoal.ipc.shm.tensors import Array
from shoal.workers.backends.extras import import_extra


class Forest(ABC):
    explains = True
    features: int
    targets: int
    classes: int  # 1 for a regressor, and for a binary classifier that scores only one class.

    @abstractmethod
    def score(self, rows: Array) -> Array:
        """For each row, `targets * classes` values or probabilities, in any shape."""

    def explain(self, rows: Array) -> Array:
        """For each score, a Shapley value for each feature, and then the bias."""
        raise NotImplementedError


class XgboostForest(Forest):
    def __init__(self, content: bytes, threads: int) -> None:
        self._xgboost = import_extra("xgboost", "fil")
        self._threads = threads
        self._booster = self._xgboost.Booster(model_file=bytearray(content))
        self._booster.set_param({"nthread": threads, "device": "cpu"})
        learner = json.loads(self._booster.save_config())["learner"]
        if learner["gradient_booster"]["name"] == "gblinear":
            raise ValueError("it is a linear model, and has no trees")
        self.features = self._booster.num_features()
        self.targets = int(learner["learner_model_param"]["num_target"])
        self.classes = max(int(learner["learner_model_param"]["num_class"]), 1)
        # This objective predicts only the winning class.
        self._needs_softmax = learner["objective"]["name"] == "multi:softmax"
        if self.classes == 1:  # A model of several quantiles does not always count them.
            self.targets = self.score(np.zeros((1, self.features), np.float32)).size

    def score(self, rows: Array) -> Array:
        kind = "margin" if self._needs_softmax else "value"
        scores: Array = self._booster.inplace_predict(
            rows, predict_type=kind, validate_features=False
        )
        if self._needs_softmax:
            scores = np.exp(scores - scores.max(axis=1, keepdims=True))
            scores /= scores.sum(axis=1, keepdims=True)
        return scores

    def explain(self, rows: Array) -> Array:
        if np.isinf(rows).any():
            raise ShoalError("XGBoost cannot explain a row that has an infinite value")
        matrix = self._xgboost.DMatrix(rows, nthread=self._threads)
        values: Array = self._booster.predict(matrix, pred_contribs=True, validate_features=False)
        return values


class LightGbmForest(Forest):
    def __init__(self, text: str, threads: int) -> None:
        lightgbm = import_extra("lightgbm", "fil")
        self._threads = threads
        # Given the trees' sizes, LightGBM reads them in parallel, and aborts at any fault.
        text, has_sizes = re.subn(r"(?m)^tree_sizes=.*\n", "", text, count=1)
        if has_sizes and "\nend of trees" not in text:
            raise ValueError("it ends before its last tree")
        try:
            self._booster = lightgbm.Booster(model_str=text)
        except lightgbm.basic.LightGBMError as error:
            raise ValueError(error) from None
        self.explains = "\nis_linear=1" not in text
        self.features = self._booster.num_feature()
        self.targets = 1
        self.classes = self._booster.num_model_per_iteration()

    def score(self, rows: Array) -> Array:
        scores: Array = self._booster.predict(rows, num_threads=self._threads)
        return scores

    def explain(self, rows: Array) -> Array:
        values: Array = self._booster.predict(rows, pred_contrib=True, num_threads=self._threads)
        return values


class TreeliteForest(Forest):
    explains = False

    def __init__(self, path: Path, threads: int, is_old_xgboost: bool = False) -> None:
        treelite = import_extra("treelite", "fil")
        self._predict = treelite.gtil.predict
        self._threads = threads
        try:
            if is_old_xgboost:  # XGBoost itself stopped reading this format in 3.1.
                self._model = treelite.frontend.load_xgboost_model_legacy_binary(path)
            else:
                self._model = treelite.Model.deserialize(path)
        except treelite.TreeliteError as error:
            problem = f"it is damaged, or too old or new for Treelite {treelite.__version__}"
            raise ValueError(f"{problem}: {cause_of(error)}") from None
        self.features = self._model.num_feature
        _, self.targets, self.classes = self.score(np.zeros((1, self.features))).shape

    def score(self, rows: Array) -> Array:
        rows = np.ascontiguousarray(rows, self._model.input_type)
        scores: Array = self._predict(self._model, rows, nthread=self._threads)
        return scores


def cause_of(error: Exception) -> str:
    """Without the time, the place in the library's source and the stack."""
    line = str(error).strip().partition("\n")[0]
    return re.sub(r"^\[[0-9:]+\] \S+ ", "", line)
