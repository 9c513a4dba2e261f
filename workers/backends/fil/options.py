"""Reads the parameters of Triton's FIL backend."""

from typing import Final

from msgspec import Struct

from shoal.config.model import Config
from shoal.workers.backends.interface import Context
from shoal.workers.backends.options import (
    OptionReader,
    boolean,
    finite_number,
    one_of,
    thread_count,
)

FILENAMES: Final = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}
_IGNORED_TUNING_PARAMETERS: Final = (
    "algo",
    "blocks_per_sm",
    "chunk_size",
    "layout",
    "storage_type",
    "threads_per_tree",
    "transfer_threshold",
    "use_experimental_optimizations",
)


class FilOptions(Struct, frozen=True):
    """What a forest's parameters ask for. The default is raw scores."""

    model_type: str | None
    gives_classes: bool
    gives_probabilities: bool
    threshold: float  # A binary classifier answers 1 for a score above this.
    threads: int


def read_options(context: Context, config: Config) -> FilOptions:
    reader = OptionReader(context, config)
    older, newer = (reader.parameter(key, boolean) for key in ("output_class", "is_classifier"))
    if {older, newer} == {True, False}:
        reader.ignore("is_classifier", "as in Triton, its older name output_class comes first")
    is_classifier = newer if older is None else older
    gives_probabilities = bool(reader.parameter("predict_proba", boolean))
    threshold = reader.parameter("threshold", finite_number)
    options = FilOptions(
        model_type=reader.parameter("model_type", one_of(*FILENAMES)),
        gives_classes=bool(is_classifier) and not gives_probabilities,
        gives_probabilities=gives_probabilities,
        threshold=0.5 if threshold is None else threshold,
        threads=reader.parameter("cpu_nthread", thread_count) or context.cores,
    )
    if options.threshold != 0.5 and not options.gives_classes:
        reader.ignore("threshold", "it needs output_class true and predict_proba false")
    reader.parameter("xgboost_allow_unknown_field", boolean)  # Unknown fields are always allowed.
    for key in _IGNORED_TUNING_PARAMETERS:
        reader.ignore(key, "it tunes the speed of NVIDIA's library, which Shoal does not use")
    reader.ignore_unread()
    return options
