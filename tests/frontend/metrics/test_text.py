"""The text of /metrics, which scripts written for Triton match."""

import asyncio
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from shoal.config.server.metrics import MetricsConfig
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.buffers import DEFAULT_BYTES
from shoal.frontend.inference.uploads import Uploads
from shoal.frontend.metrics import scraper
from shoal.frontend.metrics.models import add_version
from shoal.frontend.metrics.server import add_cache
from shoal.frontend.metrics.text import STEP_SAMPLES, Exposition, MetricSpec, samples
from shoal.ipc.messages.commands import MetricsReply
from shoal.ipc.reports.metrics import Family, MetricKind, Series
from shoal.ipc.reports.models import CacheUsage, ComputeTimes, FailureCause, Statistics
from shoal.ipc.reports.scrapes import MetricsPage, VersionMetrics

EXPECTED = """\
# HELP nv_inference_request_success Requests that succeeded
# TYPE nv_inference_request_success counter
nv_inference_request_success{model="m",version="2"} 3
# HELP nv_inference_count Rows in the requests that succeeded
# TYPE nv_inference_count counter
nv_inference_count{model="m",version="2"} 12
# HELP nv_inference_exec_count Batches executed
# TYPE nv_inference_exec_count counter
nv_inference_exec_count{model="m",version="2"} 2
# HELP nv_inference_request_duration_us Time from queueing to reply
# TYPE nv_inference_request_duration_us counter
nv_inference_request_duration_us{model="m",version="2"} 123456789012345
# HELP nv_inference_queue_duration_us Time in the queue
# TYPE nv_inference_queue_duration_us counter
nv_inference_queue_duration_us{model="m",version="2"} 0
# HELP nv_inference_compute_input_duration_us Time reading inputs
# TYPE nv_inference_compute_input_duration_us counter
nv_inference_compute_input_duration_us{model="m",version="2"} 4
# HELP nv_inference_compute_infer_duration_us Time in the model
# TYPE nv_inference_compute_infer_duration_us counter
nv_inference_compute_infer_duration_us{model="m",version="2"} 5
# HELP nv_inference_compute_output_duration_us Time writing outputs
# TYPE nv_inference_compute_output_duration_us counter
nv_inference_compute_output_duration_us{model="m",version="2"} 6
# HELP nv_cache_num_hits_per_model Requests answered from the cache
# TYPE nv_cache_num_hits_per_model counter
nv_cache_num_hits_per_model{model="m",version="2"} 0
# HELP nv_cache_num_misses_per_model Requests not found in the cache
# TYPE nv_cache_num_misses_per_model counter
nv_cache_num_misses_per_model{model="m",version="2"} 9
# HELP nv_cache_hit_duration_per_model Microseconds hashing hits
# TYPE nv_cache_hit_duration_per_model counter
nv_cache_hit_duration_per_model{model="m",version="2"} 0
# HELP nv_cache_miss_duration_per_model Microseconds hashing misses
# TYPE nv_cache_miss_duration_per_model counter
nv_cache_miss_duration_per_model{model="m",version="2"} 10
# HELP shoal_batching_given_positions_total Length of rows before padding
# TYPE shoal_batching_given_positions_total counter
shoal_batching_given_positions_total{model="m",version="2"} 11
# HELP shoal_batching_padding_positions_total Length added by padding
# TYPE shoal_batching_padding_positions_total counter
shoal_batching_padding_positions_total{model="m",version="2"} 13
# HELP shoal_batching_kept_apart_total Requests left out of a batch for their shape
# TYPE shoal_batching_kept_apart_total counter
shoal_batching_kept_apart_total{model="m",version="2"} 14
# HELP nv_inference_pending_request_count Requests waiting
# TYPE nv_inference_pending_request_count gauge
nv_inference_pending_request_count{model="m",version="2"} 7
# HELP nv_inference_request_failure Requests that failed
# TYPE nv_inference_request_failure counter
nv_inference_request_failure{model="m",reason="REJECTED",version="2"} 0
nv_inference_request_failure{model="m",reason="CANCELED",version="2"} 8
nv_inference_request_failure{model="m",reason="BACKEND",version="2"} 0
nv_inference_request_failure{model="m",reason="OTHER",version="2"} 0
"""


def render(versions, cache=None, tags=()):
    exposition = Exposition()
    for statistics in versions:
        add_version(exposition, VersionMetrics(statistics, tags), MetricsConfig())
        exposition.render_step()
    add_cache(exposition, cache)
    return exposition.text()


def test_counters_have_tritons_names_label_order_and_whole_numbers():
    statistics = Statistics(
        "m",
        2,
        rows=12,
        request_ns=123456789012345678,
        successes=ComputeTimes(3, 4000, 5000, 6999),
        batches={4: ComputeTimes(1), 8: ComputeTimes(1)},
        pending=7,
        cache_misses=9,
        cache_miss_ns=10_000,
        given_positions=11,
        padding_positions=13,
        kept_apart=14,
    )
    statistics.failures[FailureCause.CANCELED] = 8
    assert render([statistics]).decode().partition("# HELP nv_model_load")[0] == EXPECTED


def test_the_whole_cache_has_gauges_if_there_is_one():
    assert b"nv_cache_util" not in render([])
    lines = render([], CacheUsage(400, 100, 2, 3, 4, 5)).decode().splitlines()
    assert [line for line in lines if line[0] != "#"] == [
        "nv_cache_util 0.25",
        "nv_cache_num_entries 2",
        "nv_cache_num_lookups 7",
        "nv_cache_num_hits 3",
        "nv_cache_num_misses 4",
        "nv_cache_num_evictions 5",
    ]


def test_a_models_name_cannot_break_a_line():
    lines = render([Statistics('a "b"\\\n', 1)]).decode().splitlines()
    assert r'nv_inference_count{model="a \"b\"\\\n",version="1"} 0' in lines


def test_names_and_tags_come_back_from_a_parser_as_they_were_written():
    text = 'x"} 1\nforged{a="\\'
    rendered = render([Statistics(text, 1), Statistics(text, 2)], tags=(("_team", text),)).decode()
    families = list(text_string_to_metric_families(rendered))
    assert len({family.name for family in families}) == len(families) == rendered.count("# TYPE")
    samples = [sample for family in families for sample in family.samples]
    assert {(one.labels["model"], one.labels["_team"]) for one in samples} == {(text, text)}


def lines_of(*families):
    exposition = Exposition()
    exposition.add_families(families)
    return exposition.text().decode().splitlines()


@pytest.mark.parametrize("name", ["a", "a_total", "a_total_total", "_total", "a:b"])
def test_a_counter_keeps_its_name_and_its_description(name):
    description = f"{name}_total is not 1.0"
    series = Series((("of", f"{name}_total"),), value=1)
    assert lines_of(Family(name, MetricKind.COUNTER, description, [series])) == [
        f"# HELP {name} {description}",
        f"# TYPE {name} counter",
        f'{name}{{of="{name}_total"}} 1',
    ]


@pytest.mark.parametrize(
    "text", ["0", "10", "10000000", "85899345920", "12345678.25", "-10000000", "1e-07", "1e+16"]
)
def test_a_number_has_no_needless_fraction_or_exponent(text):
    series = Series((("like", " 1e+07\n1.0\n"),), value=float(text))
    line = lines_of(Family("g", MetricKind.GAUGE, "", [series]))[-1]
    assert line == rf'g{{like=" 1e+07\n1.0\n"}} {text}'


def test_a_bucket_label_comes_last_and_a_negative_bound_keeps_the_count_and_sum():
    labels = (("a", "x,le="), ("quantile", "1"), ("z", '{le="1",}'))
    family = Family("h", MetricKind.HISTOGRAM, "", [Series(labels, (-1.0, math.inf), -3.0, [1, 2])])
    own = r'a="x,le=",quantile="1",z="{le=\"1\",}"'
    assert list(samples(family)) == [
        (f"h_count{{{own}}}", 3),
        (f"h_sum{{{own}}}", -3),
        (f'h_bucket{{{own},le="-1"}}', 1),
        (f'h_bucket{{{own},le="+Inf"}}', 3),
    ]


def test_a_summarys_quantile_label_comes_last():
    exposition = Exposition()
    exposition.add_summary(MetricSpec("s", "summary", ""), {"version": "1"}, {1.0: 7}, 2, 9)
    assert exposition.text().decode().splitlines() == [
        "# TYPE s summary",
        's_count{version="1"} 2',
        's_sum{version="1"} 9',
        's{version="1",quantile="1"} 7',
    ]


def test_a_large_metric_is_rendered_in_steps_and_stays_under_one_header():
    exposition, count = Exposition(), 3 * STEP_SAMPLES
    for number in range(count):
        for name in ("a", "b"):
            exposition.add(MetricSpec(name, "gauge", ""), {"n": str(number)}, number)
    assert [exposition.render_step() for _ in range(6)] == [True] * 5 + [False]
    assert exposition.text().decode().splitlines() == [
        line
        for name in ("a", "b")
        for line in (f"# TYPE {name} gauge", *(f'{name}{{n="{n}"}} {n}' for n in range(count)))
    ]


def test_the_librarys_default_registry_and_multiprocess_mode_change_nothing(tmp_path):
    code = (
        "from shoal.frontend.metrics.text import Exposition, MetricSpec; e = Exposition(); "
        "e.add(MetricSpec('c', 'counter', ''), {}, 1); print(e.text().decode(), end='')"
    )
    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env) == b"# TYPE c counter\nc 1\n"
    )
    assert not list(tmp_path.iterdir())


class SlowLink:
    """A link to a scheduler that answers when told to, with one more row counted each time."""

    def __init__(self):
        self.asked = 0
        self.answering = asyncio.Event()
        self.session = lambda: SimpleNamespace(catalog=SimpleNamespace(ready=True))

    async def ask(self, command):
        self.asked += 1
        page = MetricsPage(None, [VersionMetrics(Statistics("m", 1, rows=self.asked))])
        await self.answering.wait()
        return MetricsReply(page)


def test_scrapes_that_come_during_one_share_the_next_even_if_one_hangs_up():
    async def scrape():
        link = SlowLink()
        subject = scraper.Scraper(Settings(), link)
        first = asyncio.create_task(subject.text())
        while not link.asked:
            await asyncio.sleep(0)
        quitter, *others = (asyncio.create_task(subject.text()) for _ in range(20))
        await asyncio.sleep(0)
        quitter.cancel()
        link.answering.set()
        return await asyncio.gather(first, *others)

    first, *others = asyncio.run(scrape())
    assert b'nv_inference_count{model="m",version="1"} 1\n' in first
    (shared,) = set(others)
    assert b'nv_inference_count{model="m",version="1"} 2\n' in shared


def test_the_event_loop_gets_a_turn_before_each_step_of_rendering(monkeypatch):
    turns_at_steps, turns = [], 0
    render_step = Exposition.render_step

    def recorded_step(exposition):
        turns_at_steps.append(turns)
        return render_step(exposition)

    async def ask(command):
        return MetricsReply(
            MetricsPage(None, [VersionMetrics(Statistics("m", n)) for n in range(9)])
        )

    async def scrape():
        nonlocal turns
        text = asyncio.create_task(scraper.Scraper(Settings(), SimpleNamespace(ask=ask)).text())
        while not text.done():
            turns += 1
            await asyncio.sleep(0)
        return text.result()

    monkeypatch.setattr(Exposition, "render_step", recorded_step)
    lines = asyncio.run(scrape()).count(b"\n")
    assert len(set(turns_at_steps)) >= lines / (2 * STEP_SAMPLES) > 4


def test_a_scrape_gives_up_on_a_silent_scheduler_and_the_next_one_works(monkeypatch):
    async def scrape():
        link = SlowLink()
        subject = scraper.Scraper(Settings(allow_cpu_metrics=False), link)
        with monkeypatch.context() as patch, pytest.raises(ShoalError, match="did not give"):
            patch.setattr(scraper, "LIMIT_S", 0.01)
            await subject.text()
        link.answering.set()
        return await subject.text()

    text = asyncio.run(scrape())
    assert b"nv_inference_count" in text
    assert b"nv_cpu" not in text


def test_an_upload_without_room_is_counted():
    counted = []
    uploads = Uploads(Settings(), counted.append)
    uploads.charge(DEFAULT_BYTES)
    with pytest.raises(ShoalError, match="too many large requests"):
        uploads.charge(1)
    assert counted == ["uploads"]
