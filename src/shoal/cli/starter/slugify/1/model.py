"""Turns "Crème Brûlée, Explained!" into "creme-brulee-explained"."""

import json
import re
import unicodedata

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        """Called once, before any request. Load weights and read settings here."""
        config = json.loads(args["model_config"])
        self.separator = config["parameters"]["separator"]["string_value"]

    def execute(self, requests):
        """Called for each batch. Returns one response for each request, in the same order."""
        return [self.respond(request) for request in requests]

    def respond(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        try:
            slugs = [[self.slugify(text.decode())] for (text,) in texts]
        except UnicodeDecodeError:
            # An error that is returned fails this request, and not the rest of its batch.
            error = pb_utils.TritonError("text must be UTF-8", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor("slug", np.array(slugs, dtype=object))])

    def slugify(self, text):
        characters = unicodedata.normalize("NFKD", text)
        unaccented = "".join(each for each in characters if not unicodedata.combining(each))
        return self.separator.join(re.findall(r"\w+", unaccented.lower()))
