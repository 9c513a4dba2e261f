"""Break an inference server in ten ways and judge it from outside, through Triton's protocol."""

import argparse
import asyncio
import fcntl
import resource
import shlex
import shutil
import signal
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from time import monotonic

from bench.faults.cases import FAULTS
from bench.faults.subject import STOP_LIMIT_S, Subject, until
from bench.faults.trial import Trial
from bench.faults.wire import HUNG, RIGHT, WRONG
from bench.server import BenchmarkError, free_ports

START_LIMIT_S = 10


async def wait_until_serving(trial: Trial) -> None:
    end = monotonic() + START_LIMIT_S
    while not await trial.ready():
        if trial.server.exited() or monotonic() > end:
            log = trial.server.log.read_text(errors="replace")[-3000:]
            raise BenchmarkError(f"the server did not become ready; its log ends:\n{log}")
        await asyncio.sleep(0.05)
    if not (first := await trial.infer()).right:
        raise BenchmarkError(f"the first request's outcome was {first.outcome} {first.error}")
    trial.calls.clear()


async def stop_and_inspect(trial: Trial) -> tuple[int, int]:
    """Stop the server and return the numbers of /dev/shm files and processes it left."""
    server = trial.server
    trial.close_idle()
    server.survey()
    server.signal_unless_exited(signal.SIGTERM)
    if not await until(server.exited, STOP_LIMIT_S):
        trial.misses.append(f"still running {STOP_LIMIT_S} s after SIGTERM, so it was killed")
        server.signal_unless_exited(signal.SIGKILL)
    await until(lambda: not server.living(), 2)
    return sum(path.exists() for path in server.shm), len(server.living())


def report(name: str, trial: Trial, leaked: int, orphans: int, seconds: float) -> bool:
    outcomes = Counter(call.outcome for call in trial.calls)
    right, wrong, hung = (outcomes.pop(key, 0) for key in (RIGHT, WRONG, HUNG))
    trial.expect(not wrong, f"{wrong} wrong answers")
    trial.expect(not hung, f"{hung} requests hung")
    trial.expect(not leaked and not orphans, "files or processes were left behind")
    failed = " ".join(f"{status}:{n}" for status, n in sorted(outcomes.items())) or "0"
    errors = Counter(call.error for call in trial.calls if call.error)

    print(f"{'FAIL' if trial.misses else 'PASS'} {name} ({seconds:.0f} s)")
    print(f"  ideal:  {FAULTS[name][0].__doc__}")
    print(f"  counts: sent {len(trial.calls)}, right {right}, failed {failed}, ", end="")
    print(f"wrong {wrong}, hung {hung}")
    print(f"  after:  recovery {trial.recovery}, /dev/shm files {leaked}, orphans {orphans}")
    for error, _ in errors.most_common(1):
        print(f"  error:  {error[:200]}")
    for note in trial.notes:
        print(f"  note:   {note}")
    for miss in trial.misses:
        print(f"  missed: {miss}")
    print(flush=True)
    return not trial.misses


async def run_fault(name: str, command: str, first_port: int, folder: Path) -> bool:
    fault, model = FAULTS[name]
    start = monotonic()
    server = Subject(command, model, free_ports(first_port), folder)
    trial = Trial(server, model)
    watcher = asyncio.create_task(server.watch())
    try:
        try:
            await wait_until_serving(trial)
            await fault(trial)
        except (BenchmarkError, OSError) as error:
            trial.misses.append(f"could not be staged: {str(error) or 'timed out'}")
        leaked, orphans = await stop_and_inspect(trial)
    finally:
        watcher.cancel()
        server.remove_leftovers()
    return report(name, trial, leaked, orphans, monotonic() - start)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.faults", description=__doc__)
    add = parser.add_argument
    add("--server", required=True, metavar="COMMAND", help="a command that takes Triton's flags")
    add("--fault", nargs="+", choices=FAULTS, default=list(FAULTS), help="default: all")
    add("--first-port", type=int, default=19200, help="default: 19200")
    add("--lock", type=Path, metavar="FILE", help="hold flock(2) on FILE during each fault")
    add("--logs", type=Path, metavar="FOLDER", help="keep the server's logs here")
    options = parser.parse_args()
    if not shutil.which(next(iter(shlex.split(options.server)), "")):
        parser.error(f"command not found: {options.server}")

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(8192, hard)), hard))
    passed = 0
    for name in options.fault:
        with ExitStack() as stack:
            if options.lock:
                fcntl.flock(stack.enter_context(options.lock.open("a")), fcntl.LOCK_EX)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="faults-")))
            passed += asyncio.run(run_fault(name, options.server, options.first_port, folder))
            if options.logs:
                options.logs.mkdir(parents=True, exist_ok=True)
                shutil.copy(folder / "server.log", options.logs / f"{name}.log")
    print(f"{passed} passed, {len(options.fault) - passed} failed")
    return int(passed < len(options.fault))


if __name__ == "__main__":
    sys.exit(main())
