"""Send checksummed tensors while processes are killed and models reload, then look for leaks.

Meanwhile the repository's files are overwritten, deleted and swapped, and releases are deployed,
rolled back and rolled out.

It fails on a wrong answer, on an answer from a release that should not be serving, on a hang, on a
failed request that no kill explains, if the server at rest holds more than it did before the first
kill, or if a clean stop leaves anything. The seed fixes what each thread chooses, but not how the
threads interleave.
"""

import argparse
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from http.client import HTTPException
from pathlib import Path
from random import Random

from bench.soak.answers import RefusedError
from bench.soak.over_grpc import GrpcClient
from bench.soak.over_http import HttpClient
from bench.soak.releases import store
from bench.soak.releases.commands import Commands
from bench.soak.releases.deployer import Deployer
from bench.soak.releases.oracle import Oracle
from bench.soak.releases.repository import Repository
from bench.soak.subject import PATIENCE_S, Footprint, SoakError, Subject, eventually
from bench.soak.upsets import ORIGINALS, Editor, Killer

CLIENTS = [HttpClient] * 4 + [GrpcClient] * 3
MARKED_CLIENTS = [HttpClient, GrpcClient]  # These ask only the models that show their release.
WARM_UP_S = 4
KILLING_SHARE = 0.8  # Nothing is killed at the end, so that a leak in any process has time to show.
KILL_PAUSE_S = (0.2, 4.0)
CHANGE_PAUSE_S = (0.2, 2.0)  # Short, because the editor also waits for the deployer.
DEPLOY_PAUSE_S = (0.2, 4.0)

MIB = 1 << 20
RESTING_ARENA_BYTES = 64 << 10  # The one segment that a frontend or a worker may keep.
# What one process may gain. Those that handle tensors keep a few freed ones in malloc's heap.
MEMORY_SLACK_BYTES = {"frontend": 48 * MIB, "worker": 48 * MIB}
USUAL_SLACK_BYTES = 4 * MIB

Activity = Callable[[Random, threading.Event], Counter[str]]


class Soak:
    def __init__(self, server: Subject, repository: Repository, seed: int) -> None:
        self._server = server
        self._random = Random(seed)
        self._killer = Killer(server)
        self._repository = repository
        self._editor = Editor(server, repository.link)
        self._oracle = Oracle()
        self._deployer = Deployer(repository, Commands(server), self._oracle, self._killer)
        # The editor's SIGHUP rescans every model, so it must not come while files are damaged.
        self._repository_lock = threading.Lock()

    def run(self, seconds: float) -> None:
        server = self._server
        clients = [partial(self._client, kind, kind.KINDS) for kind in CLIENTS]
        # A server at rest is measured with an empty cache, whose entries would keep segments.
        warmers = [partial(self._client, kind, kind.KINDS | {"cached": 0}) for kind in CLIENTS]
        marked = [partial(self._client, kind, {"marked": 1}) for kind in MARKED_CLIENTS]
        clients, warmers = clients + marked, warmers + marked
        editing = partial(_repeat, "reloads", self._edit, CHANGE_PAUSE_S)
        killing = partial(_repeat, "kills", self._killer.strike, KILL_PAUSE_S)
        deploying, deploying_and_killing = (
            partial(_repeat, "releases", partial(self._deploy, may_kill), DEPLOY_PAUSE_S)
            for may_kill in (False, True)
        )

        server.wait_until_serving()
        self._together(warmers, [], WARM_UP_S)
        server.wait_for_codec_helpers_to_exit()
        eventually(lambda: _excess_shared(*server.measure()))
        before, shared_before = server.measure()

        upsets = [editing, deploying_and_killing, killing]
        counts = self._together(clients, upsets, seconds * KILLING_SHARE)
        counts += self._together(clients, [editing, deploying], seconds * (1 - KILLING_SHARE))
        self._deployer.restore(self._random)
        self._editor.restore()
        counts += self._together(warmers, [], WARM_UP_S)  # The new workers, as the first ones were.
        _print_counts(counts)
        exact, total = self._oracle.counts[1], self._oracle.counts.total()
        print(f"{'marked':<10} {total} answers, of which {exact} could come from only one release")
        server.wait_for_codec_helpers_to_exit()
        eventually(lambda: store.excess_at_rest(server.release_dir, self._repository.models()))
        try:
            eventually(lambda: _excess(before, *server.measure()))
        finally:
            _print_footprints((before, shared_before), server.measure())
        server.stop()
        server.require_no_crash()
        if left := store.left_after_stop(server.release_dir):
            raise SoakError(f"a clean stop left {', '.join(map(str, left))}")

    def _edit(self, random: Random) -> str:
        with self._repository_lock:
            return self._editor.change(random)

    def _deploy(self, may_kill: bool, random: Random) -> str:
        with self._repository_lock:
            return self._deployer.act(random, may_kill)

    def _together(
        self, clients: list[Activity], upsets: list[Activity], seconds: float
    ) -> Counter[str]:
        """The clients stop last, because a rollout that has begun needs their requests to end."""
        clients_over, upsets_over = threading.Event(), threading.Event()
        with ThreadPoolExecutor(len(clients) + len(upsets)) as pool:

            def start(activity: Activity, over: threading.Event) -> Future[Counter[str]]:
                return pool.submit(activity, Random(self._random.random()), over)

            try:
                runs = [start(client, clients_over) for client in clients]
                runs += [start(upset, upsets_over) for upset in upsets]
                failed, _ = wait(runs, seconds, FIRST_EXCEPTION)
                upsets_over.set()
                wait(runs[len(clients) :])
            finally:
                upsets_over.set()
                clients_over.set()
        self._server.require_running()
        for run in failed:
            run.result()  # Raises the first failure, and not one that it went on to cause.
        return sum((run.result() for run in runs), Counter())

    def _client(
        self,
        protocol: type[HttpClient | GrpcClient],
        weights: dict[str, int],
        random: Random,
        over: threading.Event,
    ) -> Counter[str]:
        counts: Counter[str] = Counter()
        with closing(protocol(self._server, self._oracle, random)) as client:
            started_s = time.monotonic()
            while not over.is_set():
                (kind,) = random.choices(list(weights), list(weights.values()))
                name = f"{client.PROTOCOL} {kind}"
                # The connection may have died with its frontend at any time since it was last used.
                previous_s, started_s = started_s, time.monotonic()
                try:
                    getattr(client, kind)()
                    counts[name] += 1
                except TimeoutError:
                    raise SoakError(f"{name}: no answer in {PATIENCE_S} s") from None
                except (RefusedError, OSError, HTTPException) as error:
                    if not self._killer.may_explain_failure(previous_s):
                        raise SoakError(f"{name} failed with no kill: {error!r}") from None
                    counts[f"{client.PROTOCOL} failed_by_a_kill"] += 1
                    client.close()
        return counts


def _repeat(
    topic: str,
    upset: Callable[[Random], str],
    pause_s: tuple[float, float],
    random: Random,
    over: threading.Event,
) -> Counter[str]:
    counts: Counter[str] = Counter()
    while not over.wait(random.uniform(*pause_s)):
        counts[f"{topic} {upset(random)}"] += 1
    return counts


def _excess(before: dict[str, Footprint], now: dict[str, Footprint], shared_bytes: int) -> str:
    for role in sorted({*before, *now}):
        old, new = before[role], now[role]
        slack_bytes = old.processes * MEMORY_SLACK_BYTES.get(role, USUAL_SLACK_BYTES)
        if (
            new.processes != old.processes
            or new.descriptors > old.descriptors
            or new.memory_bytes > old.memory_bytes + slack_bytes
        ):
            return f"{role} is not back at its baseline: {old} became {new}"
    return _excess_shared(now, shared_bytes)


def _excess_shared(footprints: dict[str, Footprint], shared_bytes: int) -> str:
    arenas = footprints["frontend"].processes + footprints["worker"].processes
    if shared_bytes > arenas * RESTING_ARENA_BYTES:
        return f"{arenas} idle arenas keep {shared_bytes} bytes of /dev/shm"
    return ""


def _print_counts(counts: Counter[str]) -> None:
    for topic in ("HTTP", "gRPC", "kills", "reloads", "releases"):
        parts = [
            f"{count} {name.split()[1].replace('_', ' ')}"
            for name, count in counts.most_common()
            if name.startswith(topic)
        ]
        print(f"{topic:<10} {', '.join(parts) or 'none'}")


def _print_footprints(*measurements: tuple[dict[str, Footprint], int]) -> None:
    (before, shared_before), (after, shared_after) = measurements
    print(f"\n{'at rest':<10} {'processes':>12} {'memory, MiB':>16} {'descriptors':>14}")
    for role, old in sorted(before.items()):
        new = after[role]
        processes = f"{old.processes} -> {new.processes}"
        memory = f"{old.memory_bytes / MIB:.1f} -> {new.memory_bytes / MIB:.1f}"
        descriptors = f"{old.descriptors} -> {new.descriptors}"
        print(f"{role:<10} {processes:>12} {memory:>16} {descriptors:>14}")
    print(f"/dev/shm   {shared_before >> 10} -> {shared_after >> 10} KiB\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--server", required=True, help="the command, such as 'shoal serve'")
    parser.add_argument("--seconds", type=float, default=600, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=Random().randrange(10**6))
    options = parser.parse_args()
    print(f"soaking for {options.seconds:g} s with seed {options.seed}", flush=True)

    scratch = Path(tempfile.mkdtemp(prefix="shoal-soak-"))
    repository = Repository(ORIGINALS, scratch)
    with closing(Subject(options.server, repository.link, scratch)) as server:
        try:
            Soak(server, repository, options.seed).run(options.seconds)
        except SoakError as error:
            print(f"FAILED: {error}\nThe server's log is {server.log}")
            return 1
    shutil.rmtree(scratch)
    print("PASSED: no wrong answer or release, no hang, no leak, and a clean stop")
    return 0


if __name__ == "__main__":
    sys.exit(main())
