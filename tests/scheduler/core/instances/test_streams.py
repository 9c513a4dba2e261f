"""Requests that are answered outside their batch: streamed, or rescheduled."""

import pytest

from shoal.config.scheduling import Batching
from shoal.ipc.credit import WINDOW_BYTES
from shoal.ipc.messages.inference import Cancel, StreamCredit
from shoal.scheduler.core.events import Kill
from shoal.scheduler.core.instances.streams import MAX_STREAMS
from tests.support.core.pipeline_rig import PipelineRig, decoupled
from tests.support.core.rig import FRONTEND
from tests.support.core.sources import SECOND


def one_stream():
    rig = PipelineRig(decoupled(execution_timeout_ns=SECOND))
    rig.send()
    return rig, rig.defer()[0]


def test_a_silent_stream_fails_at_the_limit_and_its_worker_is_replaced_at_twice_that():
    rig, infer = one_stream()
    rig.wait(SECOND - 1)
    rig.respond(infer)
    rig.wait(SECOND - 1)
    assert rig.results == {}
    rig.wait(1)
    assert "sent no response for 1000 ms" in rig.replies[1].failure.message
    assert (rig.told(Cancel), rig.done(Kill)) == ([Cancel(infer.ticket)], [])
    rig.wait(SECOND)
    assert rig.done(Kill) == [Kill(1, dump_stack=True)]


def test_waiting_for_a_reader_is_not_silence_until_the_reader_has_gone():
    rig, infer = one_stream()
    rig.respond(infer, size_bytes=WINDOW_BYTES)
    rig.wait(10 * SECOND)
    assert rig.results == {}
    rig.tell(FRONTEND, Cancel(1))
    rig.wait(2 * SECOND)
    assert (rig.results, rig.done(Kill)) == ({1: "INTERNAL"}, [Kill(1, dump_stack=True)])


def test_an_instance_with_too_many_streams_takes_no_batch_until_one_ends():
    rig = PipelineRig(decoupled(), queue_requests=2 * MAX_STREAMS)
    rig.send(MAX_STREAMS + 1)
    streams = [rig.defer()[0] for _ in range(MAX_STREAMS)]
    assert rig.running == []
    rig.respond(streams[0], final=True)
    assert rig.batches[-1] == [MAX_STREAMS + 1]


@pytest.mark.parametrize("fail", [PipelineRig.crash, lambda rig: rig.finish(raised=True)])
def test_a_request_that_has_had_a_response_is_not_run_again(fail):
    rig = PipelineRig(decoupled(batching=Batching((8,)), retry=True))
    rig.send(2)
    rig.respond(rig.worker("m").batch[0])
    fail(rig)
    assert (rig.batches, rig.results) == ([[1, 2], [2]], {1: "INTERNAL"})


def test_a_replaced_worker_stays_until_its_streams_have_ended():
    rig, infer = one_stream()
    rig.reload(decoupled(versions={1: "new"}))
    assert list(rig.workers) == [1, 2]
    rig.respond(infer, final=True)
    assert (rig.results, list(rig.workers)) == ({1: "ok"}, [2])


def test_rescheduled_requests_and_new_ones_take_turns():
    rig = PipelineRig(decoupled())
    rig.send(3)
    for _ in range(4):
        rig.defer(rescheduled=True)
    assert (rig.batches, rig.wait_for_frees()) == ([[1], [1], [2], [1], [3]], [])


def test_rescheduled_requests_share_a_batch_only_if_their_shapes_agree():
    rig = PipelineRig(decoupled(batching=Batching((8,))))
    rig.tell(FRONTEND, rig.request(x=5), rig.request(x=7), rig.request(x=5))
    for _ in range(4):
        rig.defer(rescheduled=True)
    assert rig.batches == [[1, 3], [1, 3], [2], [1, 3], [2]]


def waiting_for_its_reader():
    rig = PipelineRig(decoupled(execution_timeout_ns=SECOND), unread_limit_ns=5 * SECOND)
    rig.send()
    rig.respond(rig.worker("m").batch[0], size_bytes=WINDOW_BYTES)
    rig.defer(rescheduled=True)
    rig.wait(5 * SECOND - 1)
    assert (rig.batches, rig.results) == ([[1]], {})
    return rig


def test_a_rescheduled_request_runs_again_when_its_reader_has_room():
    rig = waiting_for_its_reader()
    rig.tell(FRONTEND, StreamCredit(1, WINDOW_BYTES))
    rig.wait(SECOND - 1)
    assert (rig.batches, rig.results) == ([[1], [1]], {})


def test_a_rescheduled_request_that_nobody_reads_is_ended():
    rig = waiting_for_its_reader()
    rig.wait(1)
    assert (rig.results, rig.wait_for_frees(), rig.done(Kill)) == ({1: "CANCELLED"}, [1], [])
