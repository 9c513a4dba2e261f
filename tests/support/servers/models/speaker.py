"""A language model that takes OpenAI's requests whole, as an engine does.

Its text is the request that it got. The prompts that `speak` names make it misbehave instead.
"""

import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


def document(body, text, finish_reason):
    choice = {"index": 0, "finish_reason": finish_reason}
    if "prompt" in body:
        kind, choice["text"] = "text_completion", text
    elif body.get("stream"):
        kind, choice["delta"] = "chat.completion.chunk", {"content": text}
    else:
        kind, choice["message"] = "chat.completion", {"role": "assistant", "content": text}
    head = {"id": "one", "object": kind, "created": 1, "model": body["model"]}
    return json.dumps(head | {"choices": [choice]}, indent=1)  # On several lines.


def speak(request):
    text = pb_utils.get_input_tensor_by_name(request, "openai_request").as_numpy()[0].decode()
    body, sender = json.loads(text), request.get_response_sender()
    prompt = body.get("prompt")

    def say(text):
        output = pb_utils.Tensor("openai_response", np.array([text], object))
        sender.send(pb_utils.InferenceResponse([output]))

    if body.get("stream") and prompt != "refuse":
        say(document(body, "", None))
    if prompt in ("refuse", "fail"):
        code = (
            pb_utils.TritonError.INVALID_ARG
            if prompt == "refuse"
            else pb_utils.TritonError.INTERNAL
        )
        sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("no such luck", code)))
    elif prompt == "linger":
        Path(os.environ["NOTES_DIR"], "began").touch()
        while not request.is_cancelled():
            time.sleep(0.002)
        Path(os.environ["NOTES_DIR"], "cancelled").touch()
    elif prompt == "babble":
        say("not JSON")
    elif prompt == "parameters":
        say(document(body, request.parameters(), "stop"))
    elif prompt != "be silent":
        say(document(body, text, "stop"))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=speak, args=[request]).start()
