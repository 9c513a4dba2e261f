"""The parameters of requests and responses: given as a dict, and read back as JSON."""

import json

from shoal.workers.backends.interface import Parameter
from shoal.workers.backends.python.pb_utils.errors import TritonModelException, wrong_type

Parameters = dict[str, Parameter]


def checked_parameters(parameters: Parameters) -> Parameters:
    """A copy of `parameters` in which every key and value is of a plain built-in type."""
    if not isinstance(parameters, dict):
        raise wrong_type("parameters", "a dict", parameters)
    for key, value in parameters.items():
        if not isinstance(key, str):
            raise TritonModelException(f"the name of a parameter must be a str, not {key!r}")
        if not isinstance(value, Parameter):
            raise TritonModelException(
                f"parameter {key!r} must be a bool, int, float or str, not {type(value).__name__}"
            )
    plain: Parameters = json.loads(json.dumps(parameters))
    return plain


def parameters_json(parameters: Parameters | None) -> str:
    return json.dumps(parameters, ensure_ascii=False, separators=(",", ":")) if parameters else "{}"
