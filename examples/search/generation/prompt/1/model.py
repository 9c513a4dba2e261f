"""Writes the language model's prompt, from a question and the passages that may answer it."""

import numpy as np
import triton_python_backend_utils as pb_utils

# SmolLM2's chat format. Another model needs its own.
TEMPLATE = """<|im_start|>user
{facts}

Using the text above, answer in one sentence: {question}<|im_end|>
<|im_start|>assistant
"""


def as_text(data):
    """A client's text must not be read as one of the format's markers."""
    return data.decode(errors="replace").replace("<|", "< |")


def write_prompt(request):
    (question,) = pb_utils.get_input_tensor_by_name(request, "question").as_numpy()
    passages = pb_utils.get_input_tensor_by_name(request, "passages").as_numpy()
    facts = "\n".join(map(as_text, passages))
    prompt = TEMPLATE.format(facts=facts, question=as_text(question))
    outputs = {"prompt": np.array([prompt], object), "yes": np.array([True])}
    return pb_utils.InferenceResponse(
        [pb_utils.Tensor(name, array) for name, array in outputs.items()]
    )


class TritonPythonModel:
    def execute(self, requests):
        return [write_prompt(request) for request in requests]
