"""How long a scrape of many models holds the scheduler's loop, and a frontend's, at a time.

    python -m bench.scrape [--models 100] [--metrics-config summary_latencies=true ...]

The real core and the real renderer run in this process, with the real encoding between them, and
each step is timed in CPU time. There are no workers: this process stands in for each in /proc.
"""

import argparse
import asyncio
import gc
import os
import statistics
import time
from types import SimpleNamespace
from unittest.mock import patch

import msgspec

from shoal.config.scheduling import Batching
from shoal.config.server.metrics import metrics_config
from shoal.config.server.settings import Settings
from shoal.frontend.metrics.scraper import Scraper
from shoal.ipc.messages.commands import MetricsReply
from tests.support.core.rig import Rig
from tests.support.core.sources import MS, source, spec

SCRAPES = 30


class TimingLink:
    def __init__(self, rig):
        self.steps_ms = {"scheduler": [], "frontend": []}
        self.session = lambda: SimpleNamespace(catalog=rig.catalog)
        self._rig = rig
        self._decode = msgspec.msgpack.Decoder(MetricsReply).decode
        self._since_ns = time.thread_time_ns()

    def lap(self, whose):
        now_ns = time.thread_time_ns()
        self.steps_ms[whose].append((now_ns - self._since_ns) / 1e6)
        self._since_ns = now_ns

    async def yield_to_loop(self, delay_s):
        """Stands in for the `asyncio.sleep(0)` with which the scraper ends a step."""
        self.lap("frontend")

    async def ask(self, command):
        self.lap("frontend")
        answer = self._rig.ask(command)
        for version in answer.page.versions:
            for instance in version.instances:
                instance.pid = os.getpid()
        frame = msgspec.msgpack.encode(answer)
        self._rig.answers.clear()
        self._rig.effects.clear()
        self.lap("scheduler")
        return self._decode(frame)


async def measure(models, entries):
    sources = [source(f"model_{n}", declares=spec(Batching((8,)))) for n in range(models)]
    rig = Rig(*sources, metrics=metrics_config(entries))
    for one in sources:
        for rows in range(1, 9):
            rig.send(rows=rows, model=one.name)
            rig.wait(rows * MS)
            rig.finish(infer_ns=rows * MS)
    gc.collect()
    gc.freeze()  # As both processes do after start-up.
    link = TimingLink(rig)
    scraper = Scraper(Settings(metrics_config=entries), link)
    began_s = time.process_time()
    with patch("asyncio.sleep", link.yield_to_loop):
        for _ in range(SCRAPES):
            text = await scraper.text()
            link.lap("frontend")
    each_ms = (time.process_time() - began_s) / SCRAPES * 1000
    print(f"{len(text.splitlines())} lines, {len(text)} bytes, {each_ms:.0f} ms of CPU a scrape")
    for whose, steps_ms in link.steps_ms.items():
        median, p99 = statistics.median(steps_ms), statistics.quantiles(steps_ms, n=100)[-1]
        times = f"median {median:.2f} ms, p99 {p99:.2f} ms, longest {max(steps_ms):.2f} ms"
        print(f"{whose}: {len(steps_ms) // SCRAPES} steps a scrape, {times}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=int, default=100)
    parser.add_argument("--metrics-config", action="append", default=[])
    options = parser.parse_args()
    asyncio.run(measure(options.models, tuple(options.metrics_config)))
