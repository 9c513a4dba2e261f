"""Fuzz each target under atheris, one at a time, and then a real server over its socket."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

from tests.fuzz.targets import NAMES

LIVE_SERVER = "live_server"
RESULTS = Path("build/fuzz")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"some of: {', '.join([*NAMES, LIVE_SERVER])}")
    parser.add_argument("--seconds", type=int, default=90, help="for each target")
    options = parser.parse_args()
    names = options.targets or [*NAMES, LIVE_SERVER]
    if unknown := set(names) - {*NAMES, LIVE_SERVER}:
        parser.error(f"there is no target {', '.join(sorted(unknown))}; see --help")
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    if names == [LIVE_SERVER]:
        importlib.import_module("tests.fuzz.live_server").fuzz_for(options.seconds)
    elif len(names) == 1:
        fuzz(names[0], options.seconds)
    else:  # libFuzzer ends its process.
        command = [sys.executable, "-m", "tests.fuzz", f"--seconds={options.seconds}"]
        if failed := [name for name in names if subprocess.run([*command, name]).returncode]:
            sys.exit(f"failed: {', '.join(failed)}")


def fuzz(name, seconds):
    import atheris

    with atheris.instrument_imports(include=["shoal"]):
        target = importlib.import_module(f"tests.fuzz.targets.{name}")
    corpus, words = RESULTS / name, RESULTS / f"{name}.dict"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate([*target.SEEDS, *target.FOUND]):
        (corpus / f"seed-{index}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS)
    words.write_text("".join(f'"{word}"\n' for word in escaped))
    flags = {
        "artifact_prefix": f"{RESULTS / name}-",
        "dict": words,
        "max_len": 1500,
        "max_total_time": seconds,
        "print_final_stats": 1,
        "timeout": 10,
        "verbosity": 0,
    }
    print(f"== {name}", flush=True)
    atheris.Setup([name, *(f"-{k}={v}" for k, v in flags.items()), str(corpus)], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
