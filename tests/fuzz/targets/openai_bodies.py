"""A body on each of OpenAI's routes, for each kind of model, as far as its input tensors."""

import json

from shoal.config.datatypes import BYTES
from shoal.config.model import TensorSpec
from shoal.frontend.client_shm.regions import Regions
from shoal.frontend.openai.completions import completion_request
from shoal.frontend.openai.embeddings import DecodeTextBatch, ReadEmbedding
from shoal.frontend.openai.fields import read_chat, read_completion
from tests.fuzz.json_words import JSON_WORDS
from tests.fuzz.models import assert_fit_for_a_worker, attempt, elements_of, target


def tensors(optional=False, **datatypes):
    return [TensorSpec(name, kind, (-1,), optional=optional) for name, kind in datatypes.items()]


_PROMPT, _TEXT = tensors(text_input=BYTES), tensors(text_output=BYTES)
_SETTINGS = tensors(True, max_tokens="INT32", top_p="FP32", stop_words=BYTES, random_seed="UINT64")
RELAY = target("relay", tensors(openai_request=BYTES), tensors(openai_response=BYTES))
MODELS = [
    RELAY,
    target("plain", _PROMPT + _SETTINGS, _TEXT, 4),
    target("sampling", _PROMPT + tensors(True, sampling_parameters=BYTES, stream="BOOL"), _TEXT),
    target("embedder", tensors(text=BYTES), tensors(vector="FP32"), 2),
]
SEEDS = [
    b'{"model":"m","prompt":"a","max_tokens":5,"top_p":0.5,"stop":["b"],"seed":1,"n":1}',
    b'{"model":"m","prompt":["a"],"stream":true,"stream_options":{"include_usage":false},"k":2}',
    b'{"model":"m","prompt":[[1,2]],"logit_bias":{"5":-1.5},"temperature":1,"user":null}',
    b'{"model":"m","messages":[{"role":"user","content":[{"text":"a"}]},{"role":"assistant"}]}',
    b'{"model":"m","input":["a","b","c"],"encoding_format":"base64","dimensions":3}',
]
WORDS = [*JSON_WORDS, b'"stop_words":"a",', b'"text_input":1,', b'"sampling_parameters":{},']
FOUND = []


def check(data):
    for read in (read_completion, read_chat):
        if fields := attempt(read, data):
            for model in MODELS:
                if request := attempt(completion_request, model, fields):
                    assert_fit_for_a_worker(request, model)
                if request and model is RELAY:
                    assert [json.loads(one) for one in elements_of(request.contents[0])] == [fields]
    if call := attempt(ReadEmbedding(0).run, [data]):
        job = DecodeTextBatch(0, list(map(len, call[1])))
        for model in MODELS:
            if request := attempt(job.decode, b"".join(call[1]), model, Regions()):
                assert_fit_for_a_worker(request, model)
