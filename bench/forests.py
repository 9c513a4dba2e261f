"""Times Treelite against each library's own prediction, on one thread.

Run it with `.venv-backends/bin/python -m bench.forests`.
"""

import timeit
from functools import partial

import lightgbm
import numpy as np
import treelite
import xgboost
from sklearn.ensemble import RandomForestClassifier

FEATURES, TREES, DEPTH = 32, 200, 8
BATCHES = (1, 64, 1024)
ROUNDS = 7


def contenders(rows, labels):
    """For each library: its name, its own prediction, and its model in Treelite."""
    settings = {"objective": "binary:logistic", "max_depth": DEPTH, "nthread": 1}
    booster = xgboost.train(settings, xgboost.DMatrix(rows, labels), TREES)
    predict = partial(booster.inplace_predict, validate_features=False)
    yield "XGBoost", predict, treelite.frontend.from_xgboost(booster)

    settings = {"objective": "binary", "max_depth": DEPTH, "num_leaves": 127, "verbose": -1}
    booster = lightgbm.train(settings | {"num_threads": 1}, lightgbm.Dataset(rows, labels), TREES)
    predict = partial(booster.predict, num_threads=1)
    yield "LightGBM", predict, treelite.frontend.from_lightgbm(booster)

    forest = RandomForestClassifier(TREES, max_depth=DEPTH, random_state=0).fit(rows, labels)
    yield "scikit-learn", forest.predict_proba, treelite.sklearn.import_model(forest)


def best_us(functions, rows):
    """They take turns, so that a busy machine slows them alike."""
    calls = max(2, 64 // len(rows))
    rounds = [
        [timeit.timeit(partial(function, rows), number=calls) for function in functions]
        for _ in range(ROUNDS)
    ]
    return np.min(rounds, axis=0) / calls * 1e6


def main():
    random = np.random.default_rng(0)
    rows = random.normal(size=(5000, FEATURES)).astype(np.float32)
    labels = rows[:, 0] * rows[:, 1] + rows[:, 2:8].sum(axis=1) > random.normal(size=len(rows))
    print("| Model | Rows | Its library, µs | Treelite, µs | Ratio |\n|---|---|---|---|---|")
    for name, predict, model in contenders(rows, labels):

        def through_treelite(batch, model=model):
            return treelite.gtil.predict(model, batch.astype(model.input_type), nthread=1)

        for size in BATCHES:
            own, other = best_us([predict, through_treelite], rows[:size])
            print(f"| {name} | {size} | {own:.0f} | {other:.0f} | {own / other:.2f} |")


if __name__ == "__main__":
    main()
