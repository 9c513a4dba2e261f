"""Scores a batch's rows with a forest, and turns the scores into what the configuration asks."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from shoal.config.model import ANY_SIZE, Config, ModelSpec, Shape
from shoal.config.shapes import squeezed
from shoal.errors import Code, ConfigError
from shoal.ipc.shm.tensors import DTYPES, Array
from shoal.workers.backends.casts import checked_cast
from shoal.workers.backends.fil.files import open_forest
from shoal.workers.backends.fil.options import read_options
from shoal.workers.backends.interface import Context
from shoal.workers.backends.joined import JoinedBackend
from shoal.workers.backends.joining import Tensors
from shoal.workers.backends.options import OptionReader
from shoal.workers.backends.signatures.completion import complete_config
from shoal.workers.backends.signatures.configured_shapes import configured_shape
from shoal.workers.backends.signatures.model_signature import ModelSignature, ModelTensor
from shoal.workers.backends.signatures.verification import verify_spec

_log: Final = logging.getLogger(__name__)

_INPUT: Final = "input__0"
_OUTPUT: Final = "output__0"
_SHAPLEY: Final = "treeshap_output"
_DEFAULT_MAX_BATCH_SIZE: Final = 32768  # A row is small and quick to score, and clients send many.


class FilBackend(JoinedBackend):
    """Serves a forest under FIL's fixed tensor names."""

    inspectable = True
    repeatable = True
    squeezes_outputs = True  # As in Triton, an output with `dims: [1]` has the shape [rows].

    def __init__(self, context: Context, config: Config) -> None:
        super().__init__(context, config)
        self._options = read_options(context, config)
        self._forest = forest = open_forest(context, config, self._options)
        if context.instance.devices:
            _log.warning("a forest runs on the CPU, and leaves its GPU idle; use kind: KIND_CPU")
        scores = forest.targets * forest.classes
        dims: list[Shape] = [(forest.targets if self._options.gives_classes else scores,)]
        if self._options.gives_probabilities and scores == 1:
            dims.append((2,))
        elif self._options.gives_probabilities and (forest.targets, forest.classes) == (1, 2):
            dims.append((1,))
        self._dims = {_OUTPUT: _choose_dims(config, _OUTPUT, dims)}
        self._compute: dict[str, Callable[[Array], Array]] = {_OUTPUT: self._predict}
        for index, output in enumerate(config["output"]):
            if output["name"] != _SHAPLEY:
                continue
            if forest.explain is None:
                message = f"{_SHAPLEY} cannot be computed by Treelite, or for linear trees"
                hint = "remove that output, or use XGBoost's JSON or LightGBM's text"
                raise ConfigError(message, ("output", index, "name"), hint)
            self._compute[_SHAPLEY] = forest.explain
            width = forest.features + 1
            dims = [(scores, width)] if scores > 1 else [(width,)]
            self._dims[_SHAPLEY] = _choose_dims(config, _SHAPLEY, dims)
        self._signature = ModelSignature(
            {_INPUT: ModelTensor(_INPUT, "FP32", (ANY_SIZE, forest.features))},
            {name: ModelTensor(name, "FP32", (ANY_SIZE, *d)) for name, d in self._dims.items()},
        )

    def complete(self, config: Config) -> Config:
        rows = OptionReader(self.context, config).default_max_batch_size(_DEFAULT_MAX_BATCH_SIZE)
        return complete_config(config, self._signature, rows)

    def verify(self, spec: ModelSpec) -> None:
        try:
            verify_spec(spec, self._signature)
        except ConfigError as error:
            if error.field[::2] == ("output", "dims") and _OUTPUT in error.message:
                error.hint += ", or change output_class and predict_proba"
            raise

    def initialize(self, spec: ModelSpec) -> None:
        super().initialize(spec)
        for output in spec.outputs:
            if output.reshape is None:
                self._dims[output.name] = squeezed(self._dims[output.name])

    def run(self, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        rows = inputs[_INPUT]
        outputs = {}
        for name in wanted:
            values = self._compute[name](rows) if len(rows) else rows
            shape = (len(rows), *self._dims[name])
            values = checked_cast(values, DTYPES["FP32"], f"output {name!r}", Code.INTERNAL)
            outputs[name] = values.reshape(shape)
        return outputs

    def _predict(self, rows: Array) -> Array:
        """Compute `output__0`: classes, probabilities or raw scores, as the parameters ask."""
        forest = self._forest
        scores = forest.score(rows).reshape(len(rows), forest.targets, forest.classes)
        if self._options.gives_classes:
            if forest.classes == 1:
                return scores > self._options.threshold
            if forest.classes == 2 and self._options.threshold != 0.5:
                return scores[:, :, 1] > self._options.threshold
            return np.asarray(scores.argmax(axis=2))
        # A binary classifier gives both probabilities or only that of class 1, as the output's dims
        # ask.
        columns = math.prod(self._dims[_OUTPUT])
        if columns > scores[0].size:
            return np.concatenate([1 - scores, scores], axis=2)
        return scores[:, :, -columns:]


def _choose_dims(config: Config, name: str, choices: list[Shape]) -> Shape:
    """Return the shape of one row of an output.

    The configured shape is used if it has as many values as one of `choices`. Otherwise the first
    choice is, and `verify_spec` explains any difference.
    """
    written = configured_shape(config, "output", name)
    if written and ANY_SIZE not in written[1:]:
        sizes = map(math.prod, choices)
        if math.prod(written[1:]) in sizes and (config["max_batch_size"] or written[0] == ANY_SIZE):
            return written[1:]
    return choices[0]
