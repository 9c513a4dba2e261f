"""A call, from the scheduler's reply to the client's answer."""

import weakref
from types import SimpleNamespace

import numpy as np

from shoal.config.model import ModelSpec
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import OutputForm
from shoal.frontend.inference.http_call import HttpInferCall
from shoal.ipc.messages.inference import Reply, TensorRef


def test_the_error_of_an_unwritable_reply_keeps_none_of_its_outputs_alive():
    unread = [np.array([1, 0, 0, 0, 0xFF], np.uint8)]
    output = weakref.ref(unread[0])
    session = SimpleNamespace(memory=SimpleNamespace(read=lambda tensor: unread.pop().data))
    plan = ReplyPlan(ModelSpec("m", "python", 0, (), ()), "", None, OutputForm())
    results = []
    call = HttpInferCall(b"", None, {}, results.append, None, "m").on_submitted(1, session, plan)
    call.on_reply(Reply(1, [TensorRef("y", "BYTES", (1,), 0, 0, 5)]))
    (error,) = results
    assert error.message.startswith("output 'y' is not UTF-8")
    assert output() is None


def test_a_tracer_hears_of_a_reply_that_cannot_be_encoded():
    session = SimpleNamespace(memory=SimpleNamespace(read=lambda tensor: b"\1\0\0\0\xff"))
    plan = ReplyPlan(ModelSpec("m", "python", 0, (), ()), "", None, OutputForm())
    results, noted = [], []
    call = HttpInferCall(b"", None, {}, results.append, None, "m").on_submitted(1, session, plan)
    call.report_errors_to(noted.append)
    call.on_reply(Reply(1, [TensorRef("y", "BYTES", (1,), 0, 0, 5)]))
    assert noted == results
    assert noted[0].message.startswith("output 'y' is not UTF-8")
