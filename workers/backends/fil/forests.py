"""One interface over XGBoost, LightGBM and Treelite.

Each constructor raises `ValueError` for a file that its library refuses.
docs/backends/xgboost-and-lightgbm.md has the measurements behind the choice of libraries.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from shoal.errors import ShoalError
from shoal.ipc.shm.tensors import Array
from shoal.workers.backends.extras import import_extra


class Forest(Protocol):
    """A loaded ensemble of decision trees."""

    features: int
    targets: int
    classes: int  # 1 for a regressor, and for a binary classifier that scores only one class.
    # Gives each score's Shapley values: one for each feature, and then the bias. It is None if the
    # library cannot compute them for this model.
    explain: Callable[[Array], Array] | None

    def score(self, rows: Array) -> Array:
        """Return `targets * classes` values or probabilities for each row, in any shape."""


class XgboostForest:
    """An XGBoost model in JSON or UBJSON."""

    def __init__(self, content: bytes, threads: int) -> None:
        self._xgboost = import_extra("xgboost", "fil")
        self._threads = threads
        self.explain: Callable[[Array], Array] | None = self._explain
        self._booster = self._xgboost.Booster(model_file=bytearray(content))
        self._booster.set_param({"nthread": threads, "device": "cpu"})
        learner = json.loads(self._booster.save_config())["learner"]
        if learner["gradient_booster"]["name"] == "gblinear":
            raise ValueError("it is a linear model, and has no trees")
        self.features = self._booster.num_features()
        self.targets = int(learner["learner_model_param"]["num_target"])
        self.classes = max(int(learner["learner_model_param"]["num_class"]), 1)
        # This objective predicts only the winning class, so `score` derives the probabilities.
        self._needs_softmax = learner["objective"]["name"] == "multi:softmax"
        # `num_target` may not count the outputs of a model that predicts several quantiles.
        if self.classes == 1:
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

    def _explain(self, rows: Array) -> Array:
        if np.isinf(rows).any():
            raise ShoalError("XGBoost cannot explain a row that has an infinite value")
        matrix = self._xgboost.DMatrix(rows, nthread=self._threads)
        values: Array = self._booster.predict(matrix, pred_contribs=True, validate_features=False)
        return values


class LightGbmForest:
    """A LightGBM model in its text format."""

    def __init__(self, text: str, threads: int) -> None:
        lightgbm = import_extra("lightgbm", "fil")
        self._threads = threads
        # If it has the trees' sizes, LightGBM parses the trees in parallel, and then any fault in
        # the file aborts the process. So that line is removed.
        text, has_sizes = re.subn(r"(?m)^tree_sizes=.*\n", "", text, count=1)
        if has_sizes and "\nend of trees" not in text:
            raise ValueError("it ends before its last tree")
        try:
            self._booster = lightgbm.Booster(model_str=text)
        except lightgbm.basic.LightGBMError as error:
            raise ValueError(error) from None
        is_linear = "\nis_linear=1" in text
        self.explain: Callable[[Array], Array] | None = None if is_linear else self._explain
        self.features = self._booster.num_feature()
        self.targets = 1
        self.classes = self._booster.num_model_per_iteration()

    def score(self, rows: Array) -> Array:
        scores: Array = self._booster.predict(rows, num_threads=self._threads)
        return scores

    def _explain(self, rows: Array) -> Array:
        values: Array = self._booster.predict(rows, pred_contrib=True, num_threads=self._threads)
        return values


class TreeliteForest:
    """A Treelite checkpoint, or a model in XGBoost's old binary format."""

    explain: Callable[[Array], Array] | None = None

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
    """Return a library's error without its timestamp, source location and stack trace."""
    line = str(error).strip().partition("\n")[0]
    return re.sub(r"^\[[0-9:]+\] \S+ ", "", line)
