"""Tied models switch together, and a request keeps the releases that it began with."""

import json
from collections import Counter

import pytest

from tests.support.configs import parameter
from tests.support.server import in_thread, tensor, wait_for
from tests.system.releases.deployments import (
    STOP_FIRST,
    canary,
    changes,
    command,
    ensemble,
    every_mode,
    model,
    pair,
    serving,
    traffic,
    values,
    write,
)

pytestmark = pytest.mark.slow

either_way = pytest.mark.parametrize("config", ["", STOP_FIRST], ids=["start_first", "stop_first"])
DECOUPLED = "model_transaction_policy { decoupled: true }"


def reached(gate):
    """Wait until a model is waiting at this gate."""
    wait_for(gate.with_suffix(".reached").exists, "a model to reach its gate")


@every_mode
@either_way
@pytest.mark.parametrize("broken", [False, True])
def test_steps_switch_together_or_not_at_all(tmp_path, mode, config, broken):
    def release(key, init="pass"):
        pinned = ensemble("pinned", "encode", "decode", version=key)
        return pair(key, init, config, version=key) | pinned

    root, gate = write(tmp_path / "r1", release(1)), tmp_path / "gate"
    write(write(tmp_path / "r2", release(1)), release(2, f"wait_at('{gate}'); assert not {broken}"))
    (link := tmp_path / "models").symlink_to(root)
    with serving(link, mode) as server, traffic(server, "chain", "pinned", "caller") as answers:
        (tmp_path / "next").symlink_to(tmp_path / "r2")
        (tmp_path / "next").rename(link)
        reload = in_thread(changes, server, "reload", status=int(broken))
        reached(gate)
        if not config:
            assert values(server, "encode", 0) == [100]
        gate.touch()
        outcome = "failed" if broken else "updated"
        expected = dict.fromkeys(["decode", "encode", "pinned"], outcome)
        assert reload.result() == expected or (mode == "poll" and not broken)  # A poll may win.
        assert values(server, "encode", 0) == [100 if broken else 200]
    assert {answer for _, answer in answers} == {7}


def test_a_model_that_is_not_tied_neither_waits_for_another_nor_fails_with_it(tmp_path):
    shared = model("shared") | ensemble("a", "slow", "shared") | ensemble("b", "quick", "shared")
    root = write(tmp_path / "models", model("slow") | model("quick") | shared)
    with serving(root) as server:
        write(
            root,
            model("slow", init=f"wait_at('{tmp_path}/gate'); 1 / 0") | model("quick", "x = -x"),
        )
        reload = in_thread(changes, server, "reload", status=1)
        wait_for(lambda: values(server, "b", 1) == [-1], "the quick model")
        (tmp_path / "gate").touch()
        assert reload.result() == {"quick": "updated", "slow": "failed"}


@pytest.mark.parametrize("name", ['"decode"', '"de" + "code"[:]'])
def test_the_later_calls_of_a_request_go_to_the_releases_that_it_began_with(tmp_path, name):
    gate = tmp_path / "gate"
    body = f'x = call("encode", x); wait_at("{gate}"); x = call({name}, x)'
    root = write(tmp_path / "models", pair(1) | model("caller", body))
    with serving(root) as server:
        request = in_thread(values, server, "caller", 7)
        reached(gate)
        write(root, {path: text for path, text in pair(2).items() if "code/" in path})
        changes(server, "reload")
        assert values(server, "decode", 0) == [-200]
        gate.touch()
        assert request.result() == [7]
        wait_for(lambda: len(server.workers()) == 3, "the old workers to exit")


STREAMER = """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(4)
def stream(sender, x):
    encoded = call("encode", x)
    wait_at(f"{{GATES}}/{{x.item()}}")
    sender.send(pb.InferenceResponse([pb.Tensor("y", call("decode", encoded))]), flags=1)
def execute(self, requests):
    for one in requests:
        args = one.get_response_sender(), pb.get_input_tensor_by_name(one, "x").as_numpy()
        {start}
TritonPythonModel.execute = execute
"""


@pytest.mark.parametrize(
    "start", ["threading.Thread(target=stream, args=args).start()", "pool.submit(stream, *args)"]
)
def test_streams_of_one_worker_each_keep_their_own_releases(tmp_path, start):
    files = pair(1) | model("caller", "call('encode', x)", config=DECOUPLED)
    files["caller/1/model.py"] += f"GATES = '{tmp_path}'" + STREAMER.format(start=start)
    root = write(tmp_path / "models", files)

    def streamed(x):
        body = server.post("/v2/models/caller/generate_stream", {"x": x}).body
        return json.loads(body.removeprefix(b"data:"))["y"]

    with serving(root) as server:
        old = in_thread(streamed, 1)
        reached(tmp_path / "1")
        write(root, {path: text for path, text in pair(2).items() if "code/" in path})
        changes(server, "reload")
        new = in_thread(streamed, 2)
        reached(tmp_path / "2")
        (tmp_path / "1").touch()
        assert old.result() == 1
        (tmp_path / "2").touch()
        assert new.result() == 2


@pytest.mark.parametrize(
    "wait",
    ["pass", "pb.load_model('fresh')", "while not pb.is_model_ready('fresh'): time.sleep(0.01)"],
)
def test_a_model_that_calls_while_it_loads_gets_the_release_that_it_will_serve_with(tmp_path, wait):
    def caller(*callees, wait="pass"):
        init = f"{wait}\nself.k = sum(call(name, 0) for name in {callees})"
        return model("caller", "x = self.k", init)

    root = write(tmp_path, model("callee", "x = x + 1"))
    with serving(root, "explicit") as server:
        write(root, caller("callee"))
        changes(server, "load", "caller")
        write(root, model("callee", "x = x + 2", "time.sleep(0.5)") | model("fresh", "x = x + 10"))
        write(root, caller("callee", "fresh", wait=wait))
        changes(server, "load", "caller", "callee", "fresh")
        assert values(server, "caller", 0) == [12]


def test_one_reply_has_one_version_of_each_canary_and_tied_canaries_agree(tmp_path):
    shares, split = canary("1=75,2=25"), parameter("shoal.split_oversized", "true")
    files = pair(1, config=shares) | pair(2, config=shares, version=2)
    files |= ensemble("pieces", "encode", config=split, rows=2)
    with serving(write(tmp_path, files)) as server:
        firsts = Counter(tuple(values(server, "pieces", *[0] * 8)) for _ in range(8))
        assert firsts == {(100,) * 8: 6, (200,) * 8: 2}
        with traffic(server, "chain", "caller", "encode") as answers:
            wait_for(lambda: len(answers) > 100, "more answers")
        assert {answer for name, answer in answers if name != "encode"} == {7}


def test_a_stream_keeps_a_replaced_generation_only_so_long(tmp_path):
    config = DECOUPLED + parameter("shoal.stream_drain_ms", "200")
    files = model("m", config=config)
    files["m/1/model.py"] += f"""
def execute(self, requests):
    self.kept = requests[0].get_response_sender()
    open('{tmp_path}/gate.reached', 'w').close()
TritonPythonModel.execute = execute
"""
    root = write(tmp_path / "models", files)
    with serving(root) as server:
        stream = in_thread(server.post, "/v2/models/m/generate_stream", {"x": 1})
        reached(tmp_path / "gate")
        write(root, model("m", config=config))
        changes(server, "reload")
        assert b"shoal.stream_drain_ms" in stream.result().body
        wait_for(lambda: len(server.workers()) == 1, "the old worker to exit")


@pytest.mark.parametrize("change", ["reload", "rollout"])
def test_a_sequence_keeps_its_releases_through_an_ensemble_and_a_caller(tmp_path, change):
    def files(key):
        idle = "sequence_batching { max_sequence_idle_microseconds: 60000000 oldest {} }"
        passing_on = """
            x = pb.get_output_tensor_by_name(pb.InferenceRequest(
                model_name="encode", inputs=[pb.Tensor("x", x)], requested_output_names=["y"],
                correlation_id=request.correlation_id(), flags=request.flags()).exec(), "y")
            x = call("decode", x.as_numpy())"""
        return (
            pair(key)
            | model("encode", f"x = x + {key}00", config=idle)
            | model("caller", passing_on)
        )

    def say(**flags):
        x = tensor("x", "INT32", [1, 1], [7])
        return [
            server.infer(name, x, parameters={"sequence_id": number, **flags}).outputs["y"]
            for number, name in enumerate(("chain", "caller"), 1)
        ]

    with serving(write(tmp_path, files(1))) as server:
        assert say(sequence_start=True) == [[7], [7]]
        write(tmp_path, files(2))
        options = ("encode", "--steps=100", "--detach") if change == "rollout" else ()
        command(server, change, *options)
        wait_for(lambda: values(server, "decode", 0) == [-200])
        assert say() == say(sequence_end=True) == [[7], [7]]
        assert say(sequence_start=True) == [[7], [7]]
