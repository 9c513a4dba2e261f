"""A call, from the scheduler's reply to the client's answer."""

import weakref
from types import SimpleNamespace

import numpy as np

from shoal.config.model import ModelSpec
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import OutputForm
from shoal.frontend.inference.service import Call
from shoal.ipc.messages.inference import Reply, TensorRef


def test_the_error_of_an_unwritable_reply_keeps_none_of_its_outputs_alive():
    unread = [np.array([1, 0, 0, 0, 0xFF], np.uint8)]
    output = weakref.ref(unread[0])
    session = SimpleNamespace(memory=SimpleNamespace(read=lambda tensor: unread.pop().data))
    plan = ReplyPlan(ModelSpec("m", "python", 0, (), ()), "", None, OutputForm())
    results = []
    Call(1, session, plan, results.append).on_reply(
        Reply(1, [TensorRef("y", "BYTES", (1,), 0, 0, 5)])
    )
    (error,) = results
    assert error.message.startswith("output 'y' is not UTF-8")
    assert output() is None
