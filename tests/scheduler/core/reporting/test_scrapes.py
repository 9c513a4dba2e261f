"""What a scrape shows, from the core's counters to the frontend's text."""

import asyncio
import math
import re
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from shoal.config.scheduling import Batching, QueuePolicy
from shoal.config.sections.metrics import FIRST_RESPONSE
from shoal.config.server.metrics import MetricsConfig
from shoal.config.server.settings import Settings
from shoal.frontend.metrics.scraper import Scraper
from shoal.ipc.messages.batches import StreamedReply
from shoal.ipc.messages.commands import GetStatus, MetricsReply
from shoal.ipc.messages.inference import Cancel, Infer, Refused, Reply, RequestDetails
from shoal.ipc.messages.workers import DeclareMetric
from shoal.ipc.reports.metrics import Family, MetricKind, Series
from shoal.ipc.reports.models import Refusal
from shoal.scheduler.core import events
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, source, spec

M = 'model="m",version="1"'
SECOND = 1000 * MS


def scrape(rig, *metrics_config, pages=None):
    """Return the value of each series, by its name and labels."""

    async def ask(command):
        answer = msgspec.msgpack.decode(msgspec.msgpack.encode(rig.ask(command)), type=MetricsReply)
        if pages is not None:
            pages.append(answer.page)
        return answer

    async def text():
        link = SimpleNamespace(ask=ask, session=lambda: rig)
        return await Scraper(Settings(metrics_config=metrics_config), link).text()

    lines = asyncio.run(text()).decode().splitlines()
    assert len(set(lines)) == len(lines)
    samples = [line.rsplit(" ", 1) for line in lines if line[0] != "#"]
    return {series: float(value) for series, value in samples}


def refusals(rig):
    found = scrape(rig).items()
    counts = {key.split('"')[1]: n for key, n in found if key.startswith("shoal_refusals") and n}
    assert sum(counts.values()) == rig.statistics()[0].failures["REJECTED"]
    return counts


def queued(policy=None, **traits):
    return source(declares=spec(Batching((8,), policy=policy or QueuePolicy(), **traits)))


def configured(model, **config):
    return replace(model, config=model.config | config)


def test_times_and_batch_sizes_fall_in_their_buckets_with_inclusive_bounds():
    rig = Rig(queued())
    rig.send(rows=1)
    rig.send(3, rows=2)
    rig.wait(5 * MS)
    rig.finish()
    rig.wait(MS)
    rig.finish()
    found = scrape(rig)

    def buckets(name, *bounds):
        return [found[f'shoal_{name}_bucket{{{M},le="{bound}"}}'] for bound in bounds]

    assert buckets("request_duration_seconds", 0.0025, 0.005, 0.01, "+Inf") == [0, 1, 4, 4]
    assert buckets("queue_duration_seconds", 0.0001, 0.0025, 0.005) == [1, 1, 4]
    assert buckets("batch_size", 1, 4, 8, "+Inf") == [1, 1, 2, 2]
    assert found[f"shoal_request_duration_seconds_sum{{{M}}}"] == 0.023
    assert found[f"shoal_batch_size_sum{{{M}}}"] == 7


def test_a_full_queue_a_timeout_and_full_memory_count_as_refusals_but_a_cancel_does_not():
    rig = Rig(queued(QueuePolicy(3, timeout_ns=10 * MS)))
    rig.send()
    rig.send(4)
    rig.tell(FRONTEND, Cancel(2), Refused(rig.request().generation))
    rig.wait(10 * MS)
    assert refusals(rig) == {"queue_full": 1, "queue_timeout": 2, "memory": 1}


def test_a_missed_deadline_counts_as_a_refusal():
    rig = Rig(source(latency_target_ns=10 * MS))
    rig.send(2)
    rig.wait(10 * MS)
    assert refusals(rig) == {"deadline": 1}


def test_a_request_that_a_higher_priority_displaces_counts_as_a_refusal():
    rig = Rig(queued(levels=2, default_level=2), queue_requests=1)
    rig.send()
    rig.send()
    rig.send(details=RequestDetails(priority=1))
    assert refusals(rig) == {"priority": 1}


def test_a_model_whose_workers_keep_failing_shows_in_the_metrics_and_the_status():
    rig = Rig(source())
    rig.holding.add("loads")
    for _ in range(4):
        rig.exit(how="was killed by SIGSEGV")
        rig.wait(SECOND)
    rig.send()
    found = scrape(rig)
    assert refusals(rig) == {"unavailable": 1}
    names = "model_ready", "instances_working", "instances_wanted", "worker_restarts_total"
    assert [found[f"shoal_{name}{{{M}}}"] for name in names] == [0, 0, 1, 3]
    assert found["shoal_ready"] == 0
    (instance,) = rig.ask(GetStatus()).instances
    assert (instance.name, instance.state, instance.worker) == ("m_0", "benched", 0)


def test_refusals_that_concern_no_loaded_model_are_the_servers():
    rig = Rig(source())
    rig.tell(FRONTEND, Refused(0, Refusal.UPLOADS), Infer(9, 99, 1, 1, []))
    found = scrape(rig)
    causes = "uploads", "unavailable", "connections"
    assert [found[f'shoal_server_refusals_total{{cause="{one}"}}'] for one in causes] == [1, 1, 0]


@pytest.mark.parametrize(
    ("batching", "limit"),
    [
        (None, 1000),
        (Batching((8,), policy=QueuePolicy(5)), 5),
        (Batching((8,), policy=QueuePolicy(5), levels=3, level_policies={1: QueuePolicy(2)}), 12),
        (Batching((8,), levels=2, level_policies={1: QueuePolicy(2)}), 1000),
    ],
)
def test_the_queues_limit_is_the_most_that_can_wait(batching, limit):
    found = scrape(Rig(source(declares=spec(batching))))
    assert found[f"shoal_queue_limit_requests{{{M}}}"] == limit


def test_restarts_and_work_outlast_a_reload_which_is_counted_by_its_outcome():
    rig = Rig(source())
    rig.send(rows=3)
    rig.finish()
    rig.handle(events.Exited(rig.workers.pop(1).peer, "exited", 2 * SECOND))
    rig.holding.add("loads")
    rig.reload(source(versions={1: "broken"}))
    rig.load(failure="no")
    rig.reload(source(versions={1: "fixed"}))
    rig.wait(250 * MS)
    rig.load()
    rig.handle(events.FrontendJoined(-3), events.Exited(-3))
    found = scrape(rig)
    for outcome in ("succeeded", "failed"):
        assert found[f'shoal_reloads_total{{outcome="{outcome}"}}'] == 1
        assert found[f'shoal_model_reloads_total{{model="m",outcome="{outcome}"}}'] == 1
    assert found[f"shoal_worker_restarts_total{{{M}}}"] == 1
    assert found[f"nv_model_load_duration_secs{{{M}}}"] == 0.25
    assert (found["shoal_frontend_restarts_total"], found["shoal_frontends"]) == (1, 1)
    (instance,) = rig.ask(GetStatus()).instances
    assert (instance.state, instance.restarts, instance.batches, instance.rows) == ("idle", 1, 1, 3)
    assert rig.statistics()[0].instance_counts["m_0"].ended_cpu_ns == 2 * SECOND


def test_pages_hold_every_version_and_custom_series_once():
    versions = dict.fromkeys((0, 1, 2, 10, 11), "first")
    rig = Rig(*(source(f"m{number}", versions) for number in range(6)))
    for name in ("a", "b"):
        series = [Series((("n", str(number)),)) for number in range(300)]
        rig.tell(1, DeclareMetric(1, Family(name, MetricKind.GAUGE, "", series)))
    pages = []
    names = [series.partition("{")[0] for series in scrape(rig, pages=pages)]
    counted = "nv_inference_count", "shoal_model_reloads_total", "a", "b"
    assert [names.count(name) for name in counted] == [30, 12, 300, 300]
    assert max(len(page.versions) for page in pages) < 10
    assert max(len(family.series) for page in pages for family in page.families) < 300


def test_only_the_latencies_that_are_asked_for_appear():
    def latencies(found):
        return [series for series in found if re.match(r"\w+_(us|ms)(_count)?\{", series)]

    assert len(latencies(scrape(Rig(source())))) == 5
    assert not latencies(scrape(Rig(source()), "counter_latencies=false"))


def test_summaries_forget_old_requests_and_keep_their_counts():
    rig = Rig(source(), metrics=MetricsConfig(summary_latencies=True))
    name = "nv_inference_compute_infer_summary_us"

    def summary():
        found = scrape(rig, "summary_quantiles=0.5:0,1:0")
        quantiles = [found[f'{name}{{{M},quantile="{one}"}}'] for one in (0.5, 1)]
        return [found[f"{name}_count{{{M}}}"], found[f"{name}_sum{{{M}}}"], *quantiles]

    for infer_ms in (1, 1, 4, 100):
        rig.send()
        rig.finish(infer_ns=infer_ms * MS)
    rig.wait(59 * SECOND)
    assert summary() == [4, 106_000, 1000, 100_000]
    rig.wait(SECOND)
    assert summary() == pytest.approx([4, 106_000, math.nan, math.nan], nan_ok=True)


def test_a_stream_counts_its_first_response_once_in_the_models_own_buckets_and_tags():
    control = {"metric_identifier": {"family": FIRST_RESPONSE}}
    control["histogram_options"] = {"buckets": [2.5, 50]}
    model = source(declares=replace(spec(), decoupled=True))
    model = configured(model, model_metrics={"metric_control": [control]}, metric_tags={"a": "b"})
    rig = Rig(model, metrics=MetricsConfig(histogram_latencies=True))
    rig.send()
    (infer,) = rig.workers[1].batch
    for final in (False, False, True):
        rig.wait(2 * MS)
        rig.tell(1, StreamedReply(infer.ticket, Reply(infer.id, [], final=final)))
        assert rig.replies.pop(infer.id).final is final
    found = {key: value for key, value in scrape(rig).items() if key.startswith(FIRST_RESPONSE)}
    assert found == {
        f'{FIRST_RESPONSE}_count{{_a="b",{M}}}': 1,
        f'{FIRST_RESPONSE}_sum{{_a="b",{M}}}': 2,
        **{f'{FIRST_RESPONSE}_bucket{{_a="b",{M},le="{le}"}}': 1 for le in (2.5, 50, "+Inf")},
    }
