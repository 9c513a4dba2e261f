"""A /generate body. What a model echoes can be sent again, and means the same."""

import json

from shoal.frontend.inference.codec.generate import decode_generate, encode_generate
from shoal.ipc.messages.inference import Reply, TensorRef
from tests.fuzz.json_words import JSON_WORDS
from tests.fuzz.models import MODELS, assert_fit_for_a_worker, attempt

SEEDS = [
    b'{"BYTES":"a","INT8":[1,[2]],"FP16":0.5,"BOOL":true,"id":"7","parameters":{"UINT64":3,"a":1}}',
    b'{"x":[[1,2],[3,4]],"s":"text","priority":1,"sequence_id":2,"sequence_start":true}',
    b'{"x":[1,2,3,4],"own":0.5}',
    b'{"s":["text"],"parameters":{"timeout":5,"id":"x"}}',
]
WORDS = [*JSON_WORDS, b'"parameters":{},', b'"id":"",', b'"FP64":[],', b'"BF16":1,', b"triton_"]
FOUND = []


def check(data):
    for model in MODELS:
        if request := attempt(decode_generate, data, {}, model.spec, model.checker):
            assert_fit_for_a_worker(request, model)
            again = decode_generate(echo(request), {}, model.spec, model.checker)
            assert list(map(bytes, again.contents)) == list(map(bytes, request.contents))
            assert again.details.id == request.details.id


def echo(request):
    outputs = [
        TensorRef(one.name, one.datatype, one.shape, index, 0, 0)
        for index, one in enumerate(request.inputs)
    ]
    reply = Reply(1, outputs)
    text = encode_generate("m", request.details.id, reply, lambda one: request.contents[one.block])
    assert json.loads(text)["model_name"] == "m"
    return text
