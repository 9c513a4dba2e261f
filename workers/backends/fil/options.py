"""Reads Triton's parameters for forests."""

import math
from typing import Final

from msgspec import Struct

from shoal.config.model import Config
from shoal.workers.backends.interface import Context
from shoal.workers.backends.options import Parameters, one_of, thread_count, yes_or_no

FILENAMES: Final = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}
_TUNING: Final = (
    "algo",
    "blocks_per_sm",
    "chunk_size",
    "layout",
    "storage_type",
    "threads_per_tree",
    "transfer_threshold",
    "use_experimental_optimizations",
)


class Options(Struct, frozen=True):
    model_type: str | None
    gives_classes: bool
    gives_probabilities: bool
    threshold: float
    threads: int


def read_options(context: Context, config: Config) -> Options:
    parameters = Parameters(config)
    older, newer = (parameters.take(key, yes_or_no) for key in ("output_class", "is_classifier"))
    if {older, newer} == {True, False}:
        parameters.ignore("is_classifier", "as in Triton, its older name output_class comes first")
    is_classifier = newer if older is None else older
    gives_probabilities = bool(parameters.take("predict_proba", yes_or_no))
    threshold = parameters.take("threshold", _number)
    options = Options(
        model_type=parameters.take("model_type", one_of(*FILENAMES)),
        gives_classes=bool(is_classifier) and not gives_probabilities,
        gives_probabilities=gives_probabilities,
        threshold=0.5 if threshold is None else threshold,
        threads=parameters.take("cpu_nthread", thread_count) or context.cores,
    )
    if options.threshold != 0.5 and not options.gives_classes:
        parameters.ignore("threshold", "it needs output_class true and predict_proba false")
    parameters.take("xgboost_allow_unknown_field", yes_or_no)  # They are always allowed.
    for key in _TUNING:
        parameters.ignore(key, "it tunes the speed of NVIDIA's library, which Shoal does not use")
    parameters.ignore_the_rest()
    return options


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError('write a number, such as "0.5"')
    return number
