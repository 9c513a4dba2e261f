"""The response cache: its key, what it keeps, and when it lets go."""

import tracemalloc

import msgspec
import pytest
from msgspec.structs import replace

from shoal.config.model import BrokenModel
from shoal.ipc.messages.commands import LoadModel, UnloadModel
from shoal.ipc.messages.inference import Reply, TensorRef
from shoal.ipc.reports.models import FailureCause
from shoal.ipc.shm.blocks import OFFSET_BITS
from shoal.scheduler.core.events import Exited
from shoal.scheduler.core.limits import ControlPolicy
from shoal.scheduler.core.memory.cache import ENTRY_BYTES, PART_BYTES
from tests.support.core.gate_rig import CACHED, GateRig, changed, digest, ensemble_with, model
from tests.support.core.rig import FRONTEND
from tests.support.core.sources import ensemble, source, spec, step, tensor

MIB = 1 << 20
RECORD_BYTES = ENTRY_BYTES + PART_BYTES
EXPLICIT = ControlPolicy(mode="explicit", startup_models=("*",))
M = model(cached=True)
TWO_STEPS = step("a", y="p"), step("b", "p")


def cached_rig(*sources, cache_bytes=MIB, **settings):
    return GateRig(*sources or [M], cache_bytes=cache_bytes, **settings)


def store(rig, content, name="m", **traits):
    number = rig.post(content, name)
    rig.work_off(**traits)
    return number


X, Z = {"name": "x"}, {"name": "z", "shape": (1, 2)}


@pytest.mark.parametrize(
    ("first", "second", "hits"),
    [
        ({}, {}, True),
        ({}, {"content": "b"}, False),
        ({"inputs": [{"shape": (1, 2)}]}, {"inputs": [{"shape": (2, 1)}]}, False),
        ({}, {"inputs": [{"datatype": "INT8"}]}, False),
        ({}, {"inputs": [{"name": "z"}]}, False),
        ({}, {"inputs": [X, Z]}, False),
        ({"inputs": [X, Z]}, {"inputs": [Z, X]}, True),
        ({"outputs": ["y"]}, {"outputs": ["w"]}, False),
        ({"outputs": ["y"]}, {}, False),
        ({}, {"outputs": ["w", "y"]}, True),
        ({}, {"parameters": {"p": 1}}, False),
        ({}, {"parameters": {}}, True),
        ({"parameters": {"p": 1}}, {"parameters": {"p": True}}, False),
        ({"parameters": {"p": 1}}, {"parameters": {"p": 1.0}}, False),
        ({"parameters": {"p": 1}}, {"parameters": {"p": "1"}}, False),
        ({"parameters": {"p": 1, "q": 2}}, {"parameters": {"q": 2, "p": 1}}, True),
        ({"id": "one"}, {"id": "two", "priority": 2, "timeout_us": 9}, True),
        ({}, {"correlation_id": 7}, False),
        ({"correlation_id": "s"}, {}, False),
        ({"correlation_id": 7}, {"correlation_id": 7}, False),
    ],
)
def test_which_differences_between_requests_change_the_key(first, second, hits):
    declares = replace(spec(), outputs=(tensor("y"), tensor("w")), cached=True)
    rig = cached_rig(source(declares=declares))
    assert (rig.ran(**first), rig.ran(**second)) == ("m", "" if hits else "m")


def test_a_hit_has_its_own_id_and_the_models_order_of_outputs_and_parameters():
    rig = cached_rig()
    rig.post(outputs=["y", "w"])
    rig.work(parameters={"p": 1})
    rig.post(outputs=["w", "y"])
    assert rig.replies[2] == replace(rig.replies[1], id=2)  # A frontend puts them as listed.
    assert rig.wait_for_frees() == [1, 2]


def test_versions_and_models_share_no_entries():
    rig = cached_rig(model(cached=True, versions={1: "a", 2: "b"}), model("n", cached=True))
    earlier = replace(rig.made(), generation=rig.models["m"].versions[0].generation)
    rig.tell(FRONTEND, earlier)
    assert (rig.work_off(), rig.ran(), rig.ran(model="n"), rig.ran()) == ("m", "m", "n", "")


@pytest.mark.parametrize(("found", "cache_bytes"), [(model(), MIB), (M, 0)])
def test_nothing_is_hashed_or_kept_unless_both_the_server_and_the_model_ask(found, cache_bytes):
    rig = cached_rig(found, cache_bytes=cache_bytes)
    assert (rig.ran(), rig.ran(), rig.held_blocks) == ("m", "m", 0)
    assert not rig.models["m"].versions[0].hashed


@pytest.mark.parametrize("sources", [[M], [ensemble_with(CACHED, "m", step("a")), model("a")]])
@pytest.mark.parametrize("mishap", ["error", "cancel", "crash"])
def test_errors_and_cancelled_requests_are_not_kept(sources, mishap):
    rig = cached_rig(*sources)
    rig.post()
    if mishap == "cancel":
        rig.cancel(1)
    if mishap == "crash":
        rig.crash()
    rig.work_off(failure=("no",) if mishap == "error" else None)
    assert (len(rig.replies), rig.cache.used_bytes, rig.held_blocks) == (1, 0, 0)


def test_equal_requests_in_flight_together_leave_one_entry():
    rig = cached_rig()
    rig.post()
    assert (rig.ran(), rig.ran(), rig.held_blocks) == ("mm", "", 1)


@pytest.mark.parametrize("slots", [0, 2])
@pytest.mark.parametrize(
    ("cached", "again"), [("", "ab"), ("a", "b"), ("b", "a"), ("ab", ""), ("n", ""), ("m", "")]
)
def test_any_part_of_a_nested_ensemble_can_be_cached(cached, again, slots):
    def fields(name):
        return CACHED if name in cached else {}

    rig = cached_rig(
        ensemble_with(fields("m"), "m", step("n")),
        ensemble_with(fields("n"), "n", *TWO_STEPS, max_inflight_requests=slots),
        *[model(name, cached=name in cached) for name in "ab"],
    )
    assert (rig.ran(), rig.ran(), rig.held_blocks) == ("ab", again, len(cached))


def test_an_entry_without_digests_is_made_again_for_a_cached_step_that_reads_it():
    rig = cached_rig(ensemble("m", *TWO_STEPS), model("a", cached=True), model("b", cached=True))
    assert [rig.ran(model=name) for name in "amma"] == ["a", "ab", "", ""]


def test_a_step_that_becomes_cached_gets_digests_from_then_on():
    rig = cached_rig(ensemble("m", step("n")), ensemble("n", step("a")), model("a"))
    rig.reload(changed(model("a", cached=True)))
    assert (rig.ran(), rig.ran()) == ("a", "")


def test_calls_share_entries_with_clients():
    rig = cached_rig(M, model("c"))
    rig.ran()
    rig.post(model="c")
    call = rig.call_with("c", "m")
    assert rig.returned[call].outputs == rig.replies[1].outputs
    assert (rig.work_off(), rig.held_blocks) == ("c", 1)


def test_the_entry_that_was_used_longest_ago_goes_first():
    rig = cached_rig(cache_bytes=3 * (RECORD_BYTES + 1))
    assert [rig.ran(content) for content in "abcad"] == ["m", "m", "m", "", "m"]
    assert [rig.ran(content) for content in "cadb"] == ["", "", "", "m"]
    assert (rig.held_blocks, rig.cache.usage().evictions) == (3, 2)


@pytest.mark.parametrize(("block_bytes", "entries"), [(1000, 2), (1001, 1), (9000, 0)])
def test_an_entry_counts_the_whole_of_its_block(block_bytes, entries):
    rig = cached_rig(cache_bytes=2 * (RECORD_BYTES + 1000))
    for content in "ab":
        store(rig, content, block_bytes=block_bytes)
    assert (rig.cache.usage().entries, rig.held_blocks) == (entries, entries)


@pytest.mark.parametrize(("outputs", "parameters"), [(0, 0), (1, 0), (8, 0), (1, 1), (1, 20)])
def test_an_entry_counts_at_least_what_the_schedulers_records_take(outputs, parameters):
    rig = cached_rig(cache_bytes=1 << 30)
    segment, section = rig.grow(1, MIB), rig.cache.open_section("m")
    frames = []
    for number in range(1400):  # The tables have just grown, and are at their emptiest.
        block = segment << OFFSET_BITS | number
        tensors = [TensorRef("logits", "FP32", (1, 999), block, 999, 0, 0, digest(0))] * outputs
        given = {f"name{index}": f"value{index}" for index in range(parameters)} or None
        frames.append(msgspec.msgpack.encode(Reply(999, tensors, 1, None, given)))
    decoder = msgspec.msgpack.Decoder(Reply)
    tracemalloc.start()
    try:
        for frame in frames:
            section.put(digest((frame, len(section.entries))), decoder.decode(frame))
        taken_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert taken_bytes <= rig.cache.used_bytes <= 3 * taken_bytes


DEPENDENT_MODELS = {
    "m": ensemble_with(CACHED, "m", step("n")),
    "n": ensemble("n", step("a")),
    "a": model("a"),
    "c": model("c", cached=True),  # It calls n.
    "o": model("o", cached=True),
}


def begin_all(rig):
    """Return the models whose requests missed."""
    missed = "".join(name for name in "cmo" if rig.post(model=name) not in rig.replies)
    if "c" in missed:
        rig.call_with("c", "n")
    return missed


@pytest.mark.parametrize("in_flight", [False, True])
@pytest.mark.parametrize(
    ("reloaded", "stale"), [("m", "m"), ("n", "cm"), ("a", "cm"), ("c", "c"), ("o", "o"), ("", "")]
)
def test_a_reload_invalidates_what_was_made_from_the_model_and_no_more(reloaded, stale, in_flight):
    rig = cached_rig(*DEPENDENT_MODELS.values())
    begin_all(rig)
    if not in_flight:
        rig.work_off()
    rig.reload(*[changed(DEPENDENT_MODELS[name]) for name in reloaded])
    rig.work_off()
    assert rig.held_blocks == 3 - len(stale)
    assert begin_all(rig) == stale
    rig.work_off()
    assert begin_all(rig) == ""


def test_a_failed_reload_keeps_the_entries_and_an_unload_frees_them():
    rig = cached_rig(policy=EXPLICIT)
    rig.ran()
    rig.reload(BrokenModel("m", "line 3"))
    assert rig.ran() == ""
    rig.ask(UnloadModel("m"))
    assert (rig.cache.used_bytes, rig.held_blocks) == (0, 0)


def test_an_answer_that_was_made_without_a_model_goes_when_that_model_comes():
    rig = cached_rig(policy=EXPLICIT)
    rig.post()
    assert rig.returned[rig.call_with("m", "late")].failure
    assert (rig.work_off(), rig.ran()) == ("m", "")
    rig.repository["late"] = model("late")
    rig.ask(LoadModel("late"))
    assert rig.ran() == "m"


def fill_segments(rig, name, contents):
    """One new segment of a MiB for each group of contents."""
    segments = []
    for group in contents:
        segments.append(rig.grow(rig.worker(name).peer, MIB))
        for content in group:
            store(rig, content, name)
    return segments


def test_when_memory_is_full_the_cache_empties_its_sparsest_segments():
    rig = cached_rig(cache_bytes=2 * MIB, shm_budget_bytes=5 * MIB)
    segments = fill_segments(rig, "m", ["abc", "d", "efg", "hi"])
    assert rig.reserve(1, MIB).refusal
    assert rig.segments_in_use() == segments[::2]


@pytest.mark.parametrize(("peer", "size_bytes"), [(FRONTEND, 5 * MIB), (1, 9 * MIB)])
def test_the_cache_frees_nothing_for_a_segment_that_could_never_fit(peer, size_bytes):
    rig = cached_rig(cache_bytes=2 * MIB, shm_budget_bytes=8 * MIB)
    segments = fill_segments(rig, "m", "abcd")
    assert rig.reserve(peer, size_bytes).refusal
    assert rig.segments_in_use() == segments


def test_a_few_entries_do_not_keep_every_workers_arena():
    rig = cached_rig(*[model(name, cached=True) for name in "mno"])
    for name in "mno":
        fill_segments(rig, name, "abcdef")
    assert len(rig.segments_in_use()) <= 2 + 3 + 1  # Twice its size, each newest, and the latest.
    assert [rig.ran("f", name) for name in "mno"] == [""] * 3


def test_a_workers_exit_takes_its_entries_and_closes_its_segments():
    rig = cached_rig(M, model("n", cached=True))
    gone, kept = (rig.segment_of(store(rig, "a", name)) for name in "mn")
    rig.exit(rig.worker("m").peer)
    assert (gone in rig.core.parts.segments.records, rig.segments_in_use()) == (False, [kept])


def test_an_output_that_has_outlived_its_worker_is_not_kept():
    outputs = [tensor("p"), tensor("y")]
    found = ensemble_with(CACHED, "m", *TWO_STEPS, outputs=outputs)
    rig = cached_rig(found, model("a"), model("b"))
    rig.post()
    rig.work()
    rig.exit(rig.worker("a").peer)
    rig.work()
    assert (rig.results, rig.held_blocks) == ({1: "ok"}, 0)


def test_a_frontends_exit_leaves_only_the_entries():
    rig = cached_rig()
    segment = rig.segment_of(store(rig, "a"))
    rig.post("b")
    rig.post("c")
    rig.handle(Exited(FRONTEND, "was killed"))
    rig.work_off()
    assert (rig.held_blocks, rig.segments_in_use()) == (1, [segment])


@pytest.mark.parametrize(
    ("cached", "outer", "inner"),
    [  # Successes, rows, executions, hits and misses, as Triton counts them.
        ("m", (4, 4, 2, 2, 2), (2, 4, 2, 0, 0)),
        ("a", (4, 8, 4, 0, 0), (4, 4, 2, 2, 2)),
    ],
)
def test_a_hit_is_a_success_without_rows_or_an_execution(cached, outer, inner):
    found = ensemble_with(CACHED if cached == "m" else {}, "m", step("a"))
    rig = cached_rig(found, model("a", cached=cached == "a"))
    for content in "aaab":
        rig.ran(content, rows=2)
    for name, expected in {"m": outer, "a": inner}.items():
        s = rig.counts(name)
        assert (s.succeeded, s.rows, s.executions, s.cache_hits, s.cache_misses) == expected
        assert s.failures == dict.fromkeys(FailureCause, 0)


def test_a_load_request_empties_a_models_cache_though_nothing_has_changed():
    rig = cached_rig(policy=EXPLICIT)
    store(rig, "a")
    rig.ask(LoadModel("m"))
    store(rig, "a")
    assert (rig.batches, len(rig.workers)) == ([[1], [2]], 1)
