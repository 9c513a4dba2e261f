"""The pool, with real helper processes and no server."""

import asyncio
import random
import socket

import psutil
import pytest
import uvloop
from msgspec import structs

from shoal.errors import Code, ShoalError
from shoal.frontend.offload.pool import HelperLimits, Helpers
from tests.frontend.offload.sample_jobs import ERRORS, Allocate, Block, Crash, Raise, Reverse
from tests.support.paths import ROOT
from tests.support.server import LIMIT_S

GIB = 1 << 30
LIMITS = HelperLimits(helpers=2, memory_bytes=GIB)


@pytest.fixture
def run(monkeypatch):
    """Run a scenario with a pool. Afterwards no helper or descriptor may be left."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(scenario, loop=uvloop, **limits):
        async def main():
            await asyncio.wait_for(scenario(Helpers(structs.replace(LIMITS, **limits))), LIMIT_S)

        children = set(psutil.Process().children())
        loop.run(main())
        assert set(psutil.Process().children()) <= children

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def blocked(helpers, path, **options):
    """Start a job that runs until `path` is removed. Return its task and its helper's pid."""
    task = asyncio.create_task(helpers.run(Block(str(path)), [], **options))
    await until(path.exists)
    return task, int(path.read_text())


async def pid_of_next(helpers):
    return (await helpers.run(Reverse(), [])).result.pid


async def error_of(awaitable):
    with pytest.raises(Exception) as caught:
        await awaitable
    return caught.value


def test_a_helper_gives_parts_and_errors_and_goes_on(run):
    async def scenario(helpers):
        inputs = [b"abc", b"", memoryview(random.Random(0).randbytes(5 << 20))]
        output = await helpers.run(Reverse(), inputs)
        assert output.parts() == [bytes(one)[::-1] for one in inputs]
        for kind in ("plain", "status", "field"):
            error = await error_of(helpers.run(Raise(kind), inputs))
            assert (type(error), vars(error)) == (type(ERRORS[kind]), vars(ERRORS[kind]))
        bug = await error_of(helpers.run(Raise("bug"), []))
        assert not isinstance(bug, ShoalError)
        assert "KeyError: 'a bug'" in str(bug)
        assert await pid_of_next(helpers) == output.result.pid

    run(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [uvloop, asyncio], ids=["uvloop", "asyncio"])
def test_a_helper_that_dies_fails_only_its_job(run, tmp_path, loop):
    async def scenario(helpers):
        other, _ = await blocked(helpers, tmp_path / "other")
        crash, behind = helpers.run(Crash(), []), helpers.run(Reverse(), [b"ab"])
        error, output = await asyncio.gather(crash, behind, return_exceptions=True)
        assert error.code is Code.INTERNAL
        assert "its codec helper died (Killed)" in error.message
        assert output.data == b"ba"
        (tmp_path / "other").unlink()
        await other

    run(scenario, loop)


@pytest.mark.slow
def test_a_helper_that_dies_while_idle_fails_nothing(run):
    async def scenario(helpers):
        psutil.Process(pid := await pid_of_next(helpers)).kill()
        await until(lambda: not psutil.pid_exists(pid))
        assert await pid_of_next(helpers) != pid

    run(scenario)


@pytest.mark.slow
def test_a_job_that_overruns_fails_once_its_helper_has_exited(run, tmp_path):
    async def scenario(helpers):
        task, pid = await blocked(helpers, tmp_path / "stuck")
        assert "took over 3 s" in (await error_of(task)).message
        assert not psutil.pid_exists(pid)
        assert await pid_of_next(helpers) != pid

    run(scenario, job_s=3)


@pytest.mark.slow
def test_a_job_may_not_take_more_memory_than_the_cap(run):
    async def scenario(helpers):
        error = await error_of(helpers.run(Allocate(GIB), []))
        assert f"needs over {GIB} bytes of memory" in error.message
        await helpers.run(Allocate(GIB // 2), [])

    run(scenario)


@pytest.mark.slow
def test_a_cancelled_job_is_called_back_once_and_only_when_its_helper_is_gone(run, tmp_path):
    async def scenario(helpers):
        path, ended = tmp_path / "running", []

        def note(outcome):
            ended.append((outcome.code, psutil.pid_exists(int(path.read_text()))))

        running = helpers.submit(Block(str(path)), [], note)
        waiting = helpers.submit(Crash(), [], note)
        await until(path.exists)
        for queued in (waiting, running, running):
            queued.cancel()
        await pid_of_next(helpers)
        assert ended == [(Code.CANCELLED, True), (Code.CANCELLED, False)]

    run(scenario, helpers=1)


@pytest.mark.slow
def test_a_cancelled_task_ends_only_when_its_job_has_and_a_quick_job_keeps_its_helper(
    run, tmp_path
):
    async def scenario(helpers):
        task, pid = await blocked(helpers, tmp_path / "job")
        for _ in range(10):
            task.cancel()
            await asyncio.sleep(0)
        assert not task.done()
        (tmp_path / "job").unlink()
        await asyncio.wait([task])
        assert task.cancelled()
        assert await pid_of_next(helpers) == pid

    run(scenario, cancelled_job_s=LIMIT_S)


@pytest.mark.slow
def test_long_jobs_leave_a_helper_for_the_others_and_the_queue_has_a_limit(run, tmp_path):
    async def scenario(helpers):
        first, _ = await blocked(helpers, tmp_path / "first", is_long=True)
        second = asyncio.create_task(helpers.run(Reverse(), [bytes(17 << 20)]))
        await pid_of_next(helpers)
        third = asyncio.create_task(helpers.run(Reverse(), [], is_long=True))
        await asyncio.sleep(0)
        refusal = await error_of(helpers.run(Reverse(), []))
        assert (refusal.code, second.done(), third.done()) == (Code.UNAVAILABLE, False, False)
        assert refusal.message.startswith("2 large bodies are already waiting")
        (tmp_path / "first").unlink()
        await asyncio.gather(first, second, third)

    run(scenario, queued_jobs=2)


@pytest.mark.slow
def test_a_helper_exits_when_idle_and_leaves_no_descriptor(run):
    async def scenario(helpers):
        descriptors = psutil.Process().num_fds()
        for _ in range(2):
            pid = await pid_of_next(helpers)
            await until(lambda pid=pid: not psutil.pid_exists(pid))
        assert psutil.Process().num_fds() == descriptors

    run(scenario, idle_s=0.05)


@pytest.mark.slow
def test_a_helper_inherits_no_socket_and_no_variable_of_the_server(run, monkeypatch):
    async def scenario(helpers):
        with socket.socket() as sock:
            sock.bind(("127.0.0.1", 0))
            sock.listen()
            sock.set_inheritable(True)
            report = (await helpers.run(Reverse(), [])).result
            assert psutil.Process(report.pid).net_connections("inet") == []
        assert "SHOAL_HTTP_RESTRICTED_API" not in report.variables

    monkeypatch.setenv("SHOAL_HTTP_RESTRICTED_API", "inference:key=secret")
    run(scenario)


@pytest.mark.slow
def test_the_loop_can_be_shut_down_in_the_middle_of_jobs(run, tmp_path):
    tasks = []

    async def scenario(helpers):
        tasks.append((await blocked(helpers, tmp_path / "job"))[0])
        tasks.append(asyncio.create_task(helpers.run(Crash(), [])))
        await asyncio.sleep(0)

    run(scenario, helpers=1)
    assert [task.cancelled() for task in tasks] == [True, True]
