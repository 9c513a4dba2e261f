"""A model that makes as many metrics as it may, or writes without end."""

import re
import time

import pytest

from shoal.scheduler.core.custom_metrics import (
    MAX_BUCKETS,
    MAX_FAMILIES,
    MAX_NAME_CHARACTERS,
    MAX_SAMPLES,
    MAX_TEXT_BYTES,
)
from shoal.scheduler.shell.processes.output import (
    BURST_LINES,
    LAST_LINES,
    LINES_A_SECOND,
    MAX_LINE_BYTES,
)
from tests.support.server import wait_for
from tests.support.servers.action_models import load, unload
from tests.system.limits.capped_server import FULL_SIZE, MIB, capped_server, evaluate, within

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with capped_server(tmp_path_factory.mktemp("models"), evaluators=["evaluator"]) as server:
        yield server


@pytest.fixture
def fresh(server):
    """The server, whose model is reloaded after the test so that its metrics are gone."""
    yield server
    unload(server, "evaluator")
    wait_for(lambda: len(server.workers()) == 1 and not samples(server), "its metrics to go")
    assert load(server, "evaluator").status == 200


def samples(server):
    return sum(name.startswith("spent") for name in server.metrics())


def test_a_model_may_have_as_many_families_as_its_limit(fresh):
    action = f"families({MAX_FAMILIES + 1}, {MAX_NAME_CHARACTERS}, {MAX_TEXT_BYTES})"
    with within(fresh, 0):
        assert f"may have {MAX_FAMILIES} families" in evaluate(fresh, "evaluator", action).error
        assert evaluate(fresh, "evaluator", "len(kept)").outputs["text_output"] == [
            f"{MAX_FAMILIES}"
        ]


@pytest.mark.parametrize("buckets", [0 if FULL_SIZE else 7, MAX_BUCKETS])
def test_a_model_may_have_as_many_samples_as_its_limit_each_with_the_longest_labels(fresh, buckets):
    each = buckets + 3 if buckets else 1
    action = f"series({MAX_SAMPLES // each + 1}, {MAX_TEXT_BYTES}, {buckets})"
    with within(fresh, 6 * MAX_SAMPLES * MAX_TEXT_BYTES):
        assert f"may have {MAX_SAMPLES} samples" in evaluate(fresh, "evaluator", action).error
        assert samples(fresh) == MAX_SAMPLES // each * each


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (f"families(1, {MAX_NAME_CHARACTERS + 1}, 0)", f"up to {MAX_NAME_CHARACTERS} letters"),
        (f"families(1, 0, {MAX_TEXT_BYTES + 1})", f"more than {MAX_TEXT_BYTES} bytes"),
        (f"series(1, {MAX_TEXT_BYTES + 1})", f"more than {MAX_TEXT_BYTES} bytes"),
        (f"series(1, 2, {MAX_BUCKETS + 1})", f"more than {MAX_BUCKETS} buckets"),
    ],
)
def test_a_metric_that_is_too_large_is_told_why(server, action, words):
    with within(server, 0):
        assert words in evaluate(server, "evaluator", action).error


def logged_by(server, action, last):
    before = len(server.log)
    with within(server, 0):
        assert evaluate(server, "evaluator", action).status == 200
        wait_for(lambda: last in server.log[before:], "the last line")
    return server.log[before:]


def test_a_line_is_cut_at_its_limit(server):
    action = f"write(b'<' * {MAX_LINE_BYTES} + b'\\n' + b'>' * {MAX_LINE_BYTES + 1} + b'\\n')"
    log = logged_by(server, action, "[cut]")
    assert re.findall(r"<+.*|>+.*", log) == ["<" * MAX_LINE_BYTES, ">" * MAX_LINE_BYTES + " [cut]"]


def test_a_line_without_end_is_not_kept(server):
    count = 1024 if FULL_SIZE else 64
    log = logged_by(server, f"write(b'>' * 65536, {count}), write(b'\\nthe end\\n')", "the end")
    assert max(map(len, re.findall(">+", log))) == MAX_LINE_BYTES
    assert len(log) < count * MAX_LINE_BYTES


def test_a_flood_of_lines_is_counted_and_left_out(server):
    count, started_s = 100_000, time.monotonic()
    log = logged_by(server, f"write(b'>\\n' * {count}), write(b'the end\\n')", "the end")
    seconds = time.monotonic() - started_s + 1
    left_out = sum(map(int, re.findall(r"\[(\d+) lines left out", log)))
    assert log.count(">\n") + left_out == count
    assert log.count(">\n") <= BURST_LINES + (LINES_A_SECOND + LAST_LINES) * seconds


def test_printed_lines_are_cut_and_counted_too(server):
    count, started_s = 5 * BURST_LINES, time.monotonic()
    action = f"shout('>' * {MIB}, 1), shout('<', {count}), print('the end')"
    log = logged_by(server, action, "the end")
    seconds = time.monotonic() - started_s
    assert max(map(len, re.findall(">+", log))) == MAX_LINE_BYTES
    left_out = sum(map(int, re.findall(r"\[(\d+) lines left out", log)))
    written = log.count("] <\n") + log.count("] the end\n")
    assert written + left_out == count + 1
    assert written <= BURST_LINES + LINES_A_SECOND * seconds
