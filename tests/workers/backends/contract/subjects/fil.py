from functools import cache, partial

import numpy as np
import pytest

from tests.support.configs import parameter
from tests.support.model_files.tree_models import saved
from tests.workers.backends.contract.blueprints import STEPS, Ability, Subject


@cache
def build(model_type, blueprint):
    """One tree, with a leaf for each step."""
    from lightgbm import LGBMRegressor
    from sklearn.ensemble import RandomForestRegressor
    from xgboost import XGBRegressor

    exact = {"n_estimators": 1, "learning_rate": 1, "reg_lambda": 0, "n_jobs": 1}
    small = {"min_child_samples": 1, "min_data_in_bin": 1, "num_leaves": STEPS, "verbose": -1}
    estimator = {
        "xgboost_json": XGBRegressor(base_score=0, max_depth=8, **exact),
        "lightgbm": LGBMRegressor(boost_from_average=False, **small, **exact),
        "treelite_checkpoint": RandomForestRegressor(1, bootstrap=False),
    }[model_type]
    rows = np.zeros((STEPS, blueprint.inputs[0].shape[1]), np.float32)
    rows[:, 0] = range(STEPS)
    return saved(estimator.fit(rows, rows[:, 0]))[1]


SUBJECTS = tuple(
    Subject(
        f"fil-{model_type}",
        'backend: "fil"' + parameter("model_type", model_type),
        partial(build, model_type),
        datatypes=("FP32",),
        lacks=dict.fromkeys((Ability.ECHOES, Ability.COMPUTES), "a forest only scores rows"),
        marks=(pytest.mark.backends,),
    )
    for model_type in ("xgboost_json", "lightgbm", "treelite_checkpoint")
)
