"""The counters of a model version."""

from shoal.config.scheduling import Batching, QueuePolicy
from shoal.ipc.messages.commands import LoadModel, UnloadModel
from shoal.ipc.messages.inference import Cancel, Refused
from shoal.ipc.reports.histograms import BOUNDS_NS
from shoal.ipc.reports.models import ComputeTimes, FailureCause
from shoal.scheduler.core.limits import ControlPolicy
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, source, spec


def observed(histogram):
    return {BOUNDS_NS[index]: count for index, count in enumerate(histogram) if count}


def test_requests_rows_batches_and_times_are_counted_as_triton_counts_them():
    rig = Rig(source(declares=spec(Batching((8,), 10 * MS))))
    rig.send(rows=2)
    rig.wait(4 * MS)
    rig.send(rows=3)
    rig.send(rows=1)
    assert rig.statistics()[0].pending == 3
    rig.wait(26 * MS)
    rig.finish(failing={3}, input_ns=1, infer_ns=20, output_ns=300)
    (counted,) = rig.statistics()
    assert (counted.rows, counted.executions, counted.pending) == (5, 1, 0)
    assert counted.successes == ComputeTimes(2, 2, 40, 600)
    assert counted.batches == {6: ComputeTimes(1, 1, 20, 300)}
    assert (counted.queue_ns, counted.request_ns) == ((10 + 6) * MS, (30 + 26) * MS)
    assert (counted.failures[FailureCause.BACKEND], counted.failure_ns) == (1, 26 * MS)
    assert counted.last_request_ns == 4 * MS


def test_each_success_of_a_batch_is_counted_with_its_own_times_whatever_lies_between():
    rig = Rig(source(declares=spec(Batching((8,), 100 * MS))))
    for count, gap_ms in [(3, 10), (1, 10), (2, 20), (2, 10)]:
        rig.send(count)
        rig.wait(gap_ms * MS)
    rig.finish(failing={2, 4, 8}, input_ns=1, infer_ns=20, output_ns=300)
    (counted,) = rig.statistics()
    assert rig.batches == [[1, 2, 3, 4, 5, 6, 7, 8]]
    assert (counted.rows, counted.successes) == (5, ComputeTimes(5, 5, 100, 1500))
    assert (counted.queue_ns, counted.request_ns) == (120 * MS, 170 * MS)
    assert observed(counted.queue_times) == {BOUNDS_NS[0]: 1, 20 * MS: 2, 40 * MS: 2}
    assert observed(counted.request_times) == {10 * MS: 1, 30 * MS: 2, 50 * MS: 2}
    assert (counted.failures[FailureCause.BACKEND], counted.failure_ns) == (3, (50 + 40 + 10) * MS)
    assert rig.wait_for_frees() == [1, 2, 3, 4, 5, 6, 7, 8]


def test_each_failure_is_counted_once_under_its_cause():
    rig = Rig(source(declares=spec(Batching((8,), policy=QueuePolicy(2))), retry=True))
    rig.send(2)
    rig.send(3)
    rig.tell(FRONTEND, Cancel(3), Cancel(4), Refused(rig.request().generation))
    rig.crash()
    rig.crash()
    rig.finish()
    (counted,) = rig.statistics()
    assert counted.successes.count == 1
    assert counted.failures == {"REJECTED": 2, "CANCELED": 2, "BACKEND": 1, "OTHER": 0}


def test_counters_outlast_a_reload_and_restart_after_an_unload():
    rig = Rig(source(), policy=ControlPolicy(mode="explicit", startup_models=("m",)))
    rig.send(2)
    rig.reload(source(versions={1: "edited"}))
    rig.send(2)
    assert rig.statistics()[0].pending == 2
    rig.finish_all()
    assert rig.statistics()[0].successes.count == 4
    rig.ask(UnloadModel("m"))
    assert rig.statistics() == []
    rig.ask(LoadModel("m"))
    assert rig.statistics()[0].successes.count == 0
