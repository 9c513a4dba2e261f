"""Small trained tree models, as the files that the `fil` backend reads."""

from functools import cache

import numpy as np

FEATURES = 6
ROWS = np.random.default_rng(0).normal(size=(300, FEATURES)).astype(np.float32)
LABELS = {
    "regression": 3 * ROWS[:, 0] + ROWS[:, 1],
    "binary": (ROWS[:, 0] + ROWS[:, 1] * ROWS[:, 2] > 0).astype(int),
    "multi-class": ROWS[:, :3].argmax(axis=1),
}
ROWS[::7, 0] = ROWS[::11, 1] = np.nan


@cache
def trained(library, task, **settings):
    """Return an estimator with scikit-learn's interface, fitted to ROWS."""
    if library == "xgboost":
        from xgboost import XGBClassifier as Classifier
        from xgboost import XGBRegressor as Regressor
    elif library == "lightgbm":
        from lightgbm import LGBMClassifier as Classifier
        from lightgbm import LGBMRegressor as Regressor

        settings["verbose"] = -1
    else:
        from sklearn.ensemble import RandomForestClassifier as Classifier
        from sklearn.ensemble import RandomForestRegressor as Regressor
    kind = Regressor if task == "regression" else Classifier
    estimator = kind(n_estimators=9, max_depth=4, n_jobs=1, random_state=0, **settings)
    return estimator.fit(ROWS, LABELS[task])


def saved(estimator):
    """Return the estimator's `model_type`, and its files in the form that `write_model` takes."""
    if hasattr(estimator, "get_booster"):
        return "xgboost_json", {"1/xgboost.json": bytes(estimator.get_booster().save_raw("json"))}
    if hasattr(estimator, "booster_"):
        return "lightgbm", {"1/model.txt": estimator.booster_.model_to_string()}
    import treelite

    checkpoint = treelite.sklearn.import_model(estimator).serialize_bytes()
    return "treelite_checkpoint", {"1/checkpoint.tl": checkpoint}
