"""The faults. Each one's docstring states the ideal, and is printed with the result."""

import asyncio
import itertools
import shutil
import signal
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from bench.faults.subject import EXIT_TIMEOUT_S, STOP_LIMIT_S, until
from bench.faults.trial import PATIENCE_S, RECOVERY_LIMIT_S, Trial
from bench.faults.wire import Call, http_request

CRASH, HANG = -1, -2  # Request ids that make the model misbehave.

# These mirror the models' config.pbtxt.
PROBE_BATCH = 8
SLOW_BATCH = 4
DEADLINE_CAPACITY = 4 / (0.005 + 4 * 0.0005)  # Requests a second in full batches.


async def worker_kill(trial: Trial) -> None:
    """When the model's process is killed, at most one batch fails and service is back in 5 s."""
    async with trial.load():
        pid = (await trial.infer()).pid
        start = monotonic()
        trial.server.send_signal(pid, signal.SIGKILL)
        await asyncio.sleep(PATIENCE_S)
    trial.expect_failures(at_most=PROBE_BATCH)
    await trial.expect_recovery(start)


async def misbehave(trial: Trial, id: int, error_within_s: float) -> None:
    async with trial.load():
        culprit, _ = await asyncio.gather(trial.infer(id), asyncio.sleep(PATIENCE_S))
    trial.notes.append(f"the culprit's outcome: {culprit.outcome} after {culprit.seconds:.2f} s")
    told = culprit.outcome.isdigit() and culprit.seconds <= error_within_s
    trial.expect(told, f"the culprit got no error status within {error_within_s} s")
    await trial.expect_recovery(culprit.sent)


async def poison(trial: Trial) -> None:
    """A request that crashes the model gets an error, no other fails, service is back in 5 s."""
    await misbehave(trial, CRASH, error_within_s=RECOVERY_LIMIT_S)
    trial.expect_failures(at_most=0)


async def hang(trial: Trial) -> None:
    """A hung batch gets an error in 3 s (timeout: 2 s), no other fails, service is back in 5 s."""
    await misbehave(trial, HANG, error_within_s=3)
    trial.expect_failures(at_most=PROBE_BATCH - 1)


async def reload(trial: Trial) -> None:
    """A new version loads under traffic with no failure and answers once the load returns."""
    folder = trial.server.repository / trial.model
    async with trial.load():
        shutil.copytree(folder / "1", folder / "2")
        start = monotonic()
        status = await trial.reload()
        loaded = monotonic()
        await asyncio.sleep(2)
    stale = sum(call.right and call.sent > loaded and call.version != 2 for call in trial.calls)
    slowest = max(call.seconds for call in trial.calls)
    trial.notes.append(f"load: {status} in {loaded - start:.2f} s; slowest reply {slowest:.3f} s")
    trial.expect(status == "200", f"the load answered {status}")
    trial.expect(not stale, f"the old version answered {stale} requests sent after the load")
    trial.expect_failures(at_most=0)


async def bad_reload(trial: Trial) -> None:
    """Loading a broken new version is refused, and the old one stays ready and keeps serving."""
    folder = trial.server.repository / trial.model / "2"
    async with trial.load():
        folder.mkdir()
        (folder / "model.py").write_text(
            "class TritonPythonModel:\n"
            "    def initialize(self, args): raise RuntimeError('broken on purpose')\n"
            "    def execute(self, requests): raise RuntimeError('broken on purpose')\n"
        )
        status = await trial.reload()
        await asyncio.sleep(2)
    trial.notes.append(f"load: {status}")
    trial.expect(status.isdigit() and status != "200", f"the load answered {status}")
    trial.expect(await trial.ready(), "the model is no longer ready")
    trial.expect_failures(at_most=0)


async def sigterm(trial: Trial) -> None:
    """On SIGTERM under load, every accepted request is answered; exit status 0 within 4 s."""
    server = trial.server
    async with trial.load(clients=32):  # 0.8 s of queued work.
        start = monotonic()
        server.send_signal(server.main.pid, signal.SIGTERM)
        await until(server.exited, STOP_LIMIT_S)
        seconds = monotonic() - start
    # A request sent in the last 50 ms may still have been unread, and so not accepted.
    accepted = [call for call in trial.calls if call.sent < start - 0.05]
    pending = sum(call.ended > start for call in accepted)
    lost = sum(not call.right for call in accepted)
    late = sum(call.right and call.sent > start for call in trial.calls)
    status = server.main.returncode
    trial.notes.append(f"{pending} accepted and pending, {lost} lost, {late} later ones served")
    trial.notes.append(f"exit status {status} after {seconds:.1f} s")
    trial.expect(not lost, f"{lost} accepted requests were lost")
    trial.expect(status == 0 and seconds < EXIT_TIMEOUT_S, "no clean exit in time")
    server.signal_unless_exited(signal.SIGKILL)  # It has had its time to stop.


async def sigkill(trial: Trial) -> None:
    """Within 5 s of a SIGKILL to the main process, no process or /dev/shm file is left."""
    async with trial.load():
        start = monotonic()
        trial.server.send_signal(trial.server.main.pid, signal.SIGKILL)
    if await until(lambda: not trial.server.living(), RECOVERY_LIMIT_S):
        trial.notes.append(f"the last process was gone after {monotonic() - start:.1f} s")


async def overload(trial: Trial) -> None:
    """At 3x capacity, right answers within 100 ms reach 75% of capacity; growth under 50 MiB."""
    seconds, rate, in_flight_limit = 6, 3 * DEADLINE_CAPACITY, 4000
    async with trial.load():
        await asyncio.sleep(1)
    plain = sum(call.right for call in trial.calls) / (monotonic() - trial.calls[0].sent)
    trial.expect_failures(at_most=0)
    trial.calls.clear()

    memory = trial.server.pss_mib()
    in_flight: set[asyncio.Task[Call]] = set()
    start = monotonic()
    for index in range(int(seconds * rate)):  # Open loop: replies do not slow the arrivals.
        if (early := start + index / rate - monotonic()) > 0:
            await asyncio.sleep(early)
        if len(in_flight) < in_flight_limit:
            task = asyncio.create_task(trial.infer(timeout_us=100_000))
            in_flight.add(task)
            task.add_done_callback(in_flight.discard)
    end = monotonic()
    growth = trial.server.pss_mib() - memory
    await asyncio.gather(*in_flight)

    # The first second is left out: the queue is still filling, which flatters any server.
    served = sorted(call.seconds for call in trial.calls if call.right and call.sent > start + 1)
    capacity = DEADLINE_CAPACITY * (end - start - 1)
    share = sum(latency <= 0.1 for latency in served) / capacity
    median_ms = served[len(served) // 2] * 1000 if served else float("nan")
    trial.notes += [
        f"capacity {DEADLINE_CAPACITY:.0f}/s in theory, {plain:.0f}/s measured without overload; "
        f"offered {len(trial.calls) / (end - start):.0f}/s",
        f"goodput {share:.1%} of capacity; served at any latency {len(served) / capacity:.1%}, "
        f"median {median_ms:.0f} ms; memory {growth:+.0f} MiB",
    ]
    trial.expect(share >= 0.75, f"goodput is {share:.1%} of capacity")
    trial.expect(growth < 50, f"memory grew by {growth:.0f} MiB")
    after = await trial.infer(timeout_us=100_000)
    trial.recovery = f"{after.ended - end:.2f} s" if after.right else "no"
    trial.expect(after.right, "a request after the overload failed")


async def disconnect(trial: Trial) -> None:
    """Queued requests whose clients hung up are dropped: at most two more batches run."""
    count = 100  # 2.5 s of work.
    writers = [(await trial.connect())[1] for _ in range(count)]
    before = await trial.infer()
    start = monotonic()
    for writer in writers:
        writer.write(trial.infer_request(next(trial.ids)))
    await asyncio.sleep(0.25)
    for writer in writers:
        writer.close()
    begun = (int((monotonic() - start) / 0.1) + 1) * SLOW_BATCH  # At most, before the hang-up.
    live, _ = await asyncio.gather(trial.infer(), asyncio.sleep(3))
    after = await trial.infer()
    executed = after.executed - before.executed - 2
    trial.recovery = f"{live.seconds:.2f} s"
    trial.notes.append(
        f"{count} more requests were abandoned: {executed} were executed, "
        f"of which at most {begun} had begun before the hang-up"
    )
    trial.expect(after.pid == before.pid, "the model's process changed")
    trial.expect(executed <= begun + 2 * SLOW_BATCH, "abandoned work was executed")
    trial.expect_failures(at_most=0)


async def slow_clients(trial: Trial) -> None:
    """Beside 500 idle or trickling connections, new clients keep 80% of their throughput."""

    async def throughput() -> float:
        trial.close_idle()  # Connecting is part of the test.
        start = monotonic()
        async with trial.load():
            await asyncio.sleep(3)
        return sum(c.right and c.sent >= start for c in trial.calls) / (monotonic() - start)

    async def trickle(writers: list[asyncio.StreamWriter]) -> None:
        while True:
            await asyncio.sleep(0.5)
            for writer in writers:
                if not writer.is_closing():
                    writer.write(b" ")

    alone = await throughput()
    head = http_request("POST", f"/v2/models/{trial.model}/infer", b" " * 1000)[:-1000]
    openings = (b"", head[:-2] + b"X-Slow: a", head)  # Silent; mid-header; mid-body.
    async with asyncio.timeout(PATIENCE_S):
        streams = await asyncio.gather(*(trial.connect() for _ in range(500)))
    trickling = []
    for (_, writer), opening in zip(streams, itertools.cycle(openings)):
        if opening:
            writer.write(opening)
            trickling.append(writer)
    task = asyncio.create_task(trickle(trickling))
    crowded = await throughput()
    task.cancel()
    dropped = sum(reader.at_eof() or writer.is_closing() for reader, writer in streams)
    trial.idle += streams
    trial.close_idle()
    trial.notes.append(f"{alone:.0f}/s alone, {crowded:.0f}/s beside them; {dropped} were dropped")
    trial.expect(crowded >= 0.8 * alone, "throughput fell")
    trial.expect_failures(at_most=0)


Fault = Callable[[Trial], Coroutine[Any, Any, None]]
FAULTS: dict[str, tuple[Fault, str]] = {  # name: (fault, model)
    "worker-kill": (worker_kill, "probe"),
    "poison": (poison, "probe"),
    "hang": (hang, "probe"),
    "reload": (reload, "probe"),
    "bad-reload": (bad_reload, "probe"),
    "sigterm": (sigterm, "slow"),
    "sigkill": (sigkill, "probe"),
    "overload": (overload, "deadline"),
    "disconnect": (disconnect, "slow"),
    "slow-clients": (slow_clients, "probe"),
}
