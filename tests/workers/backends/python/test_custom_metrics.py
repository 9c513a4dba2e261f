"""Custom metrics, from a model's calls to the text of a scrape."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import triton_python_backend_utils as pb
from prometheus_client.parser import text_string_to_metric_families

from shoal.frontend.metrics.text import Exposition
from shoal.scheduler.core import custom_metrics
from shoal.testing.host import LocalHost
from shoal.testing.sandbox import ModuleSandbox
from shoal.workers.backends.python.pb_utils.runtime import runtime

COUNTER, GAUGE, HISTOGRAM = pb.MetricKind


@pytest.fixture(autouse=True)
def host(monkeypatch):
    monkeypatch.setattr(runtime, "host", LocalHost({}, ModuleSandbox()))
    return runtime.host


def scrape():
    runtime.host.meters.flush()
    exposition = Exposition()
    exposition.add_families(runtime.host.metrics.registry.snapshot())
    return exposition.text().decode()


def metric(kind, name="m", labels=None, buckets=None, description=""):
    return pb.MetricFamily(name=name, description=description, kind=kind).Metric(labels, buckets)


def test_each_kind_is_printed_as_triton_prints_it():
    metric(COUNTER, "a_total", {"z": "1", "b": "2"}, description="Things").increment(np.int64(3))
    metric(COUNTER, "big").increment(1e16)
    metric(GAUGE, "g").set(0.1)
    metric(GAUGE, "g").increment(-2)
    pb.MetricFamily("unused", "Has no series", GAUGE)
    for value in (1, 3, 7):
        metric(HISTOGRAM, "h", {"z": "1"}, [0.1, 1, 2.5]).observe(value)
    assert scrape().splitlines() == [
        "# HELP a_total Things",
        "# TYPE a_total counter",
        'a_total{b="2",z="1"} 3',
        "# TYPE big counter",
        "big 1e+16",
        "# TYPE g gauge",
        "g -1.9",
        "# TYPE h histogram",
        'h_count{z="1"} 3',
        'h_sum{z="1"} 11',
        'h_bucket{z="1",le="0.1"} 0',
        'h_bucket{z="1",le="1"} 1',
        'h_bucket{z="1",le="2.5"} 1',
        'h_bucket{z="1",le="+Inf"} 3',
    ]


@pytest.mark.parametrize("buckets", [[], [math.inf]])
def test_a_histogram_has_exactly_one_infinite_bucket(buckets):
    metric(HISTOGRAM, buckets=buckets).observe(2)
    assert scrape().splitlines()[1:] == ["m_count 1", "m_sum 2", 'm_bucket{le="+Inf"} 1']


@pytest.mark.parametrize(("value", "text"), [(math.nan, "NaN"), (-math.inf, "-Inf")])
def test_a_gauge_need_not_be_finite(value, text):
    metric(GAUGE).set(value)
    assert scrape().endswith(f"m {text}\n")


def test_no_label_or_description_can_break_the_text():
    awkward = 'é"} 1\nother{a="\\'
    metric(GAUGE, labels={"a": awkward}, description=awkward).set(5)
    (family,) = text_string_to_metric_families(scrape())
    assert family.documentation == awkward
    assert [(one.labels, one.value) for one in family.samples] == [({"a": awkward}, 5)]


def test_an_empty_label_is_an_absent_one():
    metric(COUNTER, labels={"a": ""}).increment(1)
    assert metric(COUNTER).value() == 1


def test_updates_apply_in_order():
    gauge = metric(GAUGE)
    gauge.increment(5)
    assert gauge.value() == 5
    gauge.increment(1)
    gauge.set(10)
    gauge.increment(2)
    assert gauge.value() == 12


def test_threads_lose_no_update():
    counter = metric(COUNTER)

    def count(_):
        for step in range(2000):
            counter.increment(1)
            if step % 100 == 0:
                counter.value()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert counter.value() == 8000


def test_a_series_keeps_its_first_buckets_and_says_so(caplog):
    metric(HISTOGRAM, buckets=[1])
    metric(HISTOGRAM, buckets=[0.1, 0.2, 5]).observe(3)
    assert scrape().splitlines()[-2:] == ['m_bucket{le="1"} 0', 'm_bucket{le="+Inf"} 1']
    assert caplog.messages == ["metric 'm' keeps the buckets that it was first given"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metric(COUNTER).set(1), r"is a counter, which has no set\(\)"),
        (lambda: metric(GAUGE).observe(1), "is a gauge, which has no observe"),
        (lambda: metric(HISTOGRAM, buckets=[1]).increment(1), "has no increment"),
        (lambda: metric(HISTOGRAM, buckets=[1]).value(), "has no value"),
        (lambda: metric(HISTOGRAM, buckets=[1]).observe(math.nan), "no bucket for NaN"),
        (lambda: metric(COUNTER).increment(-1), "cannot be incremented by -1"),
        (lambda: metric(COUNTER).increment(math.nan), "cannot be incremented by nan"),
        (lambda: metric(GAUGE, "1st"), "bad name"),
        (lambda: metric(GAUGE, "m\n"), "bad name"),
        (lambda: metric(GAUGE, "m" * 201), "bad name"),
        (lambda: metric(GAUGE, description="d" * 1025), "description of more than 1024"),
        (lambda: metric(GAUGE, labels=[("a", "b")]), "must be a dict"),
        (lambda: metric(GAUGE, labels={"version": 1}), "must be strings"),
        (lambda: metric(GAUGE, labels={"a-b": "c"}), "bad label 'a-b'"),
        (lambda: metric(GAUGE, labels={"__name__": "c"}), "bad label"),
        (lambda: metric(GAUGE, labels={"a": "é" * 512}), "labels of more than 1024"),
        (lambda: metric(HISTOGRAM, labels={"le": "1"}, buckets=[1]), "the label 'le'"),
        (lambda: metric(GAUGE, buckets=[1]), "only a histogram has buckets"),
        (lambda: metric(HISTOGRAM), "needs buckets"),
        (lambda: metric(HISTOGRAM, buckets=["1"]), "a list of numbers"),
        (lambda: metric(HISTOGRAM, buckets=[1, 1]), "rise strictly"),
        (lambda: metric(HISTOGRAM, buckets=[math.nan]), "rise strictly"),
        (lambda: metric(HISTOGRAM, buckets=range(257)), "more than 256 buckets"),
        (lambda: (metric(GAUGE), metric(COUNTER)), "is already a gauge"),
        (lambda: metric(COUNTER, "nv_inference_count"), "server's own"),
        (lambda: metric(HISTOGRAM, "nv_inference", buckets=[1]), "server's own"),
        (lambda: (metric(GAUGE, "m_sum"), metric(HISTOGRAM)), "with the gauge 'm_sum'"),
        (lambda: (metric(HISTOGRAM, buckets=[]), metric(GAUGE, "m_count")), "the histogram 'm'"),
    ],
)
def test_a_mistake_is_an_exception_that_names_it(call, message):
    with pytest.raises(pb.TritonModelException, match=message):
        call()


def test_a_value_must_be_a_number():
    with pytest.raises(TypeError, match="must be a number, not str"):
        metric(GAUGE).set("1")


def test_a_model_at_its_limits_keeps_what_it_has(monkeypatch):
    monkeypatch.setattr(custom_metrics, "MAX_FAMILIES", 2)
    monkeypatch.setattr(custom_metrics, "MAX_SAMPLES", 5)
    metric(HISTOGRAM, "h", buckets=[1])
    counter = metric(COUNTER)
    with pytest.raises(pb.TritonModelException, match="may have 5 samples"):
        metric(COUNTER, labels={"user": "another"})
    with pytest.raises(pb.TritonModelException, match="may have 2 families"):
        metric(COUNTER, "third")
    counter.increment(1)
    assert counter.value() == 1
