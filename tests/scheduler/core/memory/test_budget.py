"""How much shared memory the server may use, and how the core shares it out."""

import pytest

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.messages.memory import ForgetSegment, OpenSegment, RetireSegment, TrimArena
from shoal.ipc.shm.blocks import OFFSET_BITS
from shoal.scheduler.core.events import CloseSegment, MemoryCalled, Send
from shoal.scheduler.shell.core_config import shm_budget_bytes
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import source

MIB = 1 << 20
GIB = 1 << 30
WORKER = 1


def budget(asked_bytes, free_bytes, ram_bytes=16 * GIB):
    return shm_budget_bytes(Settings(shm_budget=asked_bytes), free_bytes, ram_bytes)


@pytest.mark.parametrize(
    ("asked_bytes", "free_bytes", "budget_bytes", "warning"),
    [
        (0, 64 * MIB, 53_687_091, "more than 25.6 MiB of tensors will be refused"),
        (0, 64 * MIB, 53_687_091, "--shm-size"),
        (64 * MIB, 64 * MIB, 64 * MIB, "raise --shm-budget"),
        (0, 5 * GIB // 4, GIB, ""),
        (0, 100 * GIB, 4 * GIB, ""),
    ],
)
def test_the_budget_fits_dev_shm_and_warns_if_a_permitted_request_would_not(
    asked_bytes, free_bytes, budget_bytes, warning, caplog
):
    assert budget(asked_bytes, free_bytes) == budget_bytes
    assert warning in caplog.text
    assert bool(caplog.text) == bool(warning)


@pytest.mark.parametrize(
    ("asked_bytes", "free_bytes", "advice"),
    [
        (GIB, 64 * MIB, "is 1024.0 MiB, but /dev/shm has only 64.0 MiB free.*--shm-size"),
        (0, MIB, "needs 1.0 MiB.*--shm-size"),
        (4096, 64 * MIB, "needs 1.0 MiB.*raise --shm-budget"),
    ],
)
def test_a_budget_that_cannot_work_says_what_to_change(asked_bytes, free_bytes, advice):
    with pytest.raises(ShoalError, match=advice):
        budget(asked_bytes, free_bytes)


def test_inputs_may_take_half_of_the_budget_and_outputs_the_rest():
    rig = Rig(source(), shm_budget_bytes=8 * MIB)
    assert not rig.reserve(FRONTEND, 4 * MIB - 4096).refusal
    assert "half of --shm-budget" in rig.reserve(FRONTEND, 4096).refusal
    assert not rig.reserve(WORKER, 4 * MIB).refusal
    assert f"--shm-budget is {8 * MIB} bytes" in rig.reserve(WORKER, 4096).refusal


def test_a_refusal_asks_for_idle_segments_and_a_retired_one_makes_room():
    rig = Rig(source(), shm_budget_bytes=8 * MIB)
    idle = rig.reserve(WORKER, 7 * MIB).segment
    assert rig.reserve(FRONTEND, 2 * MIB).refusal
    assert rig.done(Send) == [Send(WORKER, Frame([TrimArena(urgent=True)], []))]
    rig.handle(MemoryCalled(WORKER, RetireSegment(idle)))
    assert not rig.reserve(FRONTEND, 2 * MIB).refusal


def test_a_segment_outlives_its_writer_until_its_last_block_is_acknowledged():
    rig = Rig(source())
    rig.send()
    segment = rig.reserve(WORKER, MIB).segment
    block = segment << OFFSET_BITS
    rig.finish(outputs=[TensorRef(name, "UINT8", (1, 1), block, 0, 1) for name in "yz"])
    rig.exit(WORKER)
    rig.handle(MemoryCalled(FRONTEND, OpenSegment(segment)))
    rig.tell(FRONTEND, released=[block])
    assert rig.done(CloseSegment) == []
    rig.tell(FRONTEND, released=[block])
    assert rig.done(CloseSegment) == [CloseSegment(segment)]
    assert rig.done(Send) == [Send(FRONTEND, Frame([ForgetSegment(segment)], []))]
