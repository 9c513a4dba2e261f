"""Which of OpenAI's routes a model can answer. Only its tensors decide, never its backend."""

from typing import Final

from msgspec import Struct

from shoal.config.datatypes import BYTES
from shoal.config.model import ANY_SIZE, ModelSpec, TensorSpec
from shoal.errors import Code, ShoalError
from shoal.frontend.scheduler_client.catalog import FrontendCatalog

OPENAI_REQUEST: Final = "openai_request"
OPENAI_RESPONSE: Final = "openai_response"
TEXT_INPUT: Final = "text_input"
TEXT_OUTPUT: Final = "text_output"
INPUT_TOKENS: Final = "num_input_tokens"
OUTPUT_TOKENS: Final = "num_output_tokens"

_FLOATS: Final = ("FP16", "BF16", "FP32", "FP64")


class Embedder(Struct, frozen=True):
    """The input and the output through which a model embeds text."""

    text: TensorSpec
    vector: TensorSpec


def speaks_openai(spec: ModelSpec) -> bool:
    """Whether the model takes OpenAI's request, and gives its response, as JSON."""
    return _has_text(spec.inputs, OPENAI_REQUEST) and _has_text(spec.outputs, OPENAI_RESPONSE)


def continues_text(spec: ModelSpec) -> bool:
    """Whether the model takes a plain prompt, and gives plain text."""
    return _has_text(spec.inputs, TEXT_INPUT) and _has_text(spec.outputs, TEXT_OUTPUT)


def embedder_of(spec: ModelSpec) -> Embedder | None:
    """Return the tensors by which the model embeds text, or None if it does not.

    It must need exactly one input, a string, and give one vector of floats. If it has several
    outputs, a vector could be anything, such as scores, so its name must then contain "embed".
    """
    needed = [one for one in spec.inputs if not one.optional] or spec.inputs
    results = [one for one in spec.outputs if one.name != INPUT_TOKENS]
    if len(results) > 1:
        results = [one for one in results if "embed" in one.name.lower()]
    vectors = [one for one in results if _is_vector(one, spec)]
    if len(needed) == len(vectors) == 1 and _is_text(needed[0]):
        return Embedder(needed[0], vectors[0])
    return None


def counts_tokens(spec: ModelSpec, output: str) -> bool:
    """Whether the model has an integer output of this name."""
    return any(one.name == output and "INT" in one.datatype for one in spec.outputs)


def list_models(catalog: FrontendCatalog, created_s: int) -> dict[str, object]:
    """Return the body of /v1/models, which lists only the models that some /v1 route can use."""
    names = [name for name in sorted(catalog.names()) if _has_route(catalog.find(name, "").spec)]
    return {"object": "list", "data": [_model_object(name, created_s) for name in names]}


def describe_model(catalog: FrontendCatalog, name: str, created_s: int) -> dict[str, object]:
    if not _has_route(catalog.find(name, "").spec):
        message = f"model {name!r} neither generates nor embeds text; see /v2/models/{name}"
        raise ShoalError(message, Code.NOT_FOUND)
    return _model_object(name, created_s)


def _model_object(name: str, created_s: int) -> dict[str, object]:
    return {"id": name, "object": "model", "created": created_s, "owned_by": "shoal"}


def _has_route(spec: ModelSpec) -> bool:
    return speaks_openai(spec) or continues_text(spec) or embedder_of(spec) is not None


def _has_text(tensors: tuple[TensorSpec, ...], name: str) -> bool:
    return any(one.name == name and _is_text(one) for one in tensors)


def _is_text(tensor: TensorSpec) -> bool:
    return tensor.datatype == BYTES and set(tensor.dims) <= {1, ANY_SIZE}


def _is_vector(tensor: TensorSpec, spec: ModelSpec) -> bool:
    """Whether the tensor is one vector of floats for each text.

    A model that does not batch may declare a first dimension of its own for the texts.
    """
    *outer, length = tensor.dims
    if not spec.max_batch_size and outer[:1] == [ANY_SIZE]:
        del outer[0]
    return tensor.datatype in _FLOATS and length != 1 and set(outer) <= {1}
