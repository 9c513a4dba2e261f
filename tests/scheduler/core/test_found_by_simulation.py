"""The smallest case of each fault that the simulator found where two policies meet."""

import pytest
from msgspec.structs import replace

from shoal.config.scheduling import Batching, Sequences
from shoal.ipc.messages.inference import SEQUENCE_START, Cancel, RequestDetails
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, SECOND, source, spec

SEQUENCES = replace(spec(Batching((1,))), sequences=Sequences(True, 1, SECOND))


def waking(declares, holding):
    """A model whose idle worker has just been told to stop. The next is held while it loads."""
    rig = Rig(source(declares=declares, idle_unload_ns=SECOND, latency_target_ns=5 * MS))
    rig.holding = {"loads", *holding}
    rig.wait(SECOND)
    return rig


@pytest.mark.parametrize("holding", [(), ("exits",)], ids=["stopped", "stopping"])
@pytest.mark.parametrize("declares", [spec(), SEQUENCES], ids=["queue", "sequences"])
def test_a_latency_target_does_not_refuse_the_request_that_wakes_a_model(declares, holding):
    rig = waking(declares, holding)
    rig.send(details=RequestDetails(correlation_id=1, flags=SEQUENCE_START))
    rig.wait(100 * MS)
    rig.load()
    rig.finish_all()
    assert rig.results == {1: "ok"}


def test_a_requests_timeout_still_limits_a_sequence_that_waits_for_a_model_to_wake():
    rig = waking(SEQUENCES, ())
    rig.send(details=RequestDetails(correlation_id=1, flags=SEQUENCE_START, timeout_us=50_000))
    rig.wait(50 * MS - 1)
    assert rig.results == {}
    rig.wait(1)
    assert rig.results == {1: "UNAVAILABLE"}


def test_a_reload_does_not_reopen_a_sequence_that_has_lost_a_request():
    rig = Rig(source(declares=SEQUENCES))
    # The first sequence takes the only slot.
    rig.send(details=RequestDetails(correlation_id=1, flags=SEQUENCE_START))
    rig.send(details=RequestDetails(correlation_id=2, flags=SEQUENCE_START))
    lost = rig.send(details=RequestDetails(correlation_id=2))
    rig.tell(FRONTEND, Cancel(lost))
    rig.reload(source(versions={1: "second"}, declares=SEQUENCES))
    later = rig.send(details=RequestDetails(correlation_id=2))
    rig.finish_all()
    rig.wait(SECOND)
    rig.finish_all()
    assert rig.results == {1: "ok", 2: "ok", lost: "CANCELLED", later: "INVALID_ARG"}
    assert "did not run" in rig.replies[later].failure.message
